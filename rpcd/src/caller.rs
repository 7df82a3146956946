//! Who is behind a request or a session, as logs name them.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

/// Every admitted HTTP request has one as an extension.
#[derive(Clone, Debug)]
pub enum Caller {
    Address(SocketAddr),
    /// A user of this machine.
    User(u32),
    /// One whom the kernel does not name.
    Local,
    /// A host that `/connect` dialled: its scheme, name and port.
    Dialled(Arc<str>),
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => {
                SocketAddr::new(address.ip().to_canonical(), address.port()).fmt(f)
            }
            Self::User(uid) => write!(f, "uid:{uid}"),
            Self::Local => f.write_str("local"),
            Self::Dialled(origin) => origin.fmt(f),
        }
    }
}
