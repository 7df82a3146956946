//! Calls from rpcd to execd about the TCP ports that the workspace user listens on.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListPorts {
    pub only: Option<u16>,
    /// The daemon's own, which can have the same user.
    pub except: Vec<u16>,
}

/// Connects on loopback, as the workspace user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectPort {
    pub port: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listener {
    pub address: SocketAddr,
    /// Of a process that holds the socket, if one can be seen.
    pub pid: Option<u32>,
    pub name: Option<String>,
    pub job: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Unreachable {
    /// The workspace user does not listen there on loopback.
    NoListener,
    /// Another user listens on the port too, and might get the connection.
    Shared,
    Failed(String),
}
