//! The TCP socket, which the supervisor holds so that the port stays open while rpcd is replaced.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::FromRawFd;

use anyhow::{Context, ensure};
use rustix::net::sockopt;

use crate::settings::Settings;

/// The socket from systemd, or a new one.
pub fn open(settings: &Settings, has_secret: bool) -> anyhow::Result<TcpListener> {
    let ensure_safe = |address: SocketAddr| {
        ensure!(
            has_secret
                || settings.allow_unauthenticated
                || address.ip().to_canonical().is_loopback(),
            "LISTEN_ADDR={:?}: anyone who reaches {address} could run commands; \
             set RPC_CLIENT_SECRET, listen on 127.0.0.1, or set ALLOW_UNAUTHENTICATED=1",
            address.ip().to_string()
        );
        Ok(())
    };
    if let Some(listener) = activated()? {
        ensure_safe(listener.local_addr()?)?;
        return Ok(listener);
    }
    let default = if has_secret { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
    let address = SocketAddr::new(settings.listen_addr.unwrap_or(default.into()), settings.port);
    ensure_safe(address)?;
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; change PORT or LISTEN_ADDR"))?;
    // The kernel lowers this to `somaxconn`.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

#[allow(unsafe_code)]
fn activated() -> anyhow::Result<Option<TcpListener>> {
    let mut fds = sd_notify::listen_fds().context("LISTEN_FDS")?;
    let Some(fd) = fds.next() else { return Ok(None) };
    // SAFETY: the service manager passed this descriptor, it is open, and only this call takes it.
    let listener = unsafe { TcpListener::from_raw_fd(fd) };
    let is_tcp = listener.local_addr().is_ok() && sockopt::socket_acceptconn(&listener) == Ok(true);
    ensure!(is_tcp && fds.next().is_none(), "LISTEN_FDS: expected one listening TCP socket");
    Ok(Some(listener))
}
