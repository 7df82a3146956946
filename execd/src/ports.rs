//! The TCP ports that the workspace user listens on.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;
use std::{fs, io};

use ipc::Fd;
use ipc::ports::{ListPorts, Listener, Unreachable};
use ipc::sockets::{self, Socket};
use nix::unistd::{Pid, geteuid};

use crate::registry::Registry;
use crate::strays::Mark;
use crate::{descendants, identity};

/// On loopback, only a listener whose queue is full makes a connection wait.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub fn list(registry: &Registry<'_>, wanted: &ListPorts) -> io::Result<Vec<Listener>> {
    let mut sockets = listening(wanted.only)?;
    sockets.retain(|socket| is_ours(socket) && !wanted.except.contains(&socket.local.port()));
    if sockets.is_empty() {
        return Ok(Vec::new());
    }
    sockets.sort_by_key(|socket| (socket.local.port(), socket.local));
    // With `SO_REUSEPORT`, each worker of a server has a socket.
    sockets.dedup_by_key(|socket| socket.local);
    let holders = identity::as_workspace_user(socket_holders);
    let headers = registry.all()?.flatten().map(|(record, _)| record.header);
    let jobs: HashMap<_, _> = headers.map(|header| (header.mark, header.id)).collect();
    let describe = |socket: Socket| {
        let pid = holders.get(&socket.inode).copied();
        let name = |pid| identity::as_workspace_user(|| descendants::stat(pid));
        Listener {
            address: socket.local,
            pid: pid.map(|pid| pid.as_raw() as u32),
            name: pid.and_then(name).map(|stat| stat.comm),
            job: pid.and_then(Mark::of).and_then(|mark| jobs.get(&mark).cloned()),
        }
    };
    Ok(sockets.into_iter().map(describe).collect())
}

pub fn connect(port: u16) -> Result<Fd, Unreachable> {
    let mut addresses = loopback_addresses(port)?;
    // IPv4 first, as a container may have no `::1`.
    addresses.sort();
    let mut failure = Unreachable::NoListener;
    for address in addresses {
        let connect =
            || TcpStream::connect_timeout(&SocketAddr::new(address, port), CONNECT_TIMEOUT);
        match identity::as_workspace_user(connect) {
            // The port may have changed hands meanwhile.
            Ok(stream) => return loopback_addresses(port).map(|_| Fd::new(stream)),
            Err(error) => failure = Unreachable::Failed(error.to_string()),
        }
    }
    Err(failure)
}

/// Where `port` may be reached. Fails unless all that listens there is the workspace user's.
fn loopback_addresses(port: u16) -> Result<Vec<IpAddr>, Unreachable> {
    let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
    let reach = |socket: &Socket| match socket.local.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => vec![v4],
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => vec![v4, v6],
        address => Vec::from_iter(address.is_loopback().then_some(address)),
    };
    let sockets = listening(Some(port)).map_err(|error| Unreachable::Failed(error.to_string()))?;
    let (ours, others): (Vec<_>, Vec<_>) =
        sockets.into_iter().filter(|socket| !reach(socket).is_empty()).partition(is_ours);
    match (&ours[..], &others[..]) {
        ([], _) => Err(Unreachable::NoListener),
        (_, []) => Ok(ours.iter().flat_map(reach).collect()),
        _ => Err(Unreachable::Shared),
    }
}

fn is_ours(socket: &Socket) -> bool {
    socket.uid == geteuid().as_raw()
}

fn listening(port: Option<u16>) -> io::Result<Vec<Socket>> {
    let mut sockets = sockets::listening()?;
    sockets.retain(|socket| port.is_none_or(|port| port == socket.local.port()));
    Ok(sockets)
}

/// The first process to hold each socket, by its inode.
fn socket_holders() -> HashMap<u64, Pid> {
    let inode = |descriptor: fs::DirEntry| {
        let target = fs::read_link(descriptor.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let mut holders = HashMap::new();
    for pid in descendants::all_pids() {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        for inode in descriptors.filter_map(inode) {
            holders.entry(inode).or_insert(pid);
        }
    }
    holders
}
