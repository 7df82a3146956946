//! Asks the kernel which user is at the other end of a local TCP connection.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// The owner of the socket that is bound to `from` and connected to `to`.
pub fn of_socket(from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
    let protocol = SockProtocol::NetlinkSockDiag;
    match socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol) {
        Ok(kernel) => by_netlink(&kernel, from, to),
        // gVisor has no sock_diag(7).
        Err(Errno::EPROTONOSUPPORT) => by_tables(from, to),
        Err(errno) => Err(errno.into()),
    }
}

/// Reads a line for every socket there is: see proc_net(5).
fn by_tables(from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
    let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let wanted = [Some(canonical(from)), Some(canonical(to))];
    let tables = fs::read_to_string("/proc/net/tcp")?
        + &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let mut owners = tables.lines().filter_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let &[_, local, remote, _, _, _, _, uid, _, inode, ..] = &fields[..] else { return None };
        (inode != "0" && [local, remote].map(parse_address) == wanted).then(|| uid.parse().ok())?
    });
    // gVisor lists the sockets of other network namespaces too.
    let owner = owners.next().filter(|&first| owners.all(|other| other == first));
    owner.ok_or_else(|| io::Error::other("its socket is closed"))
}

/// An address is in hexadecimal, as 32-bit words in the machine's byte order.
fn parse_address(text: &str) -> Option<(IpAddr, u16)> {
    let (ip, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let ip = match ip.len() {
        8 => IpAddr::from(word(0)?),
        _ => <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?.into(),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

fn by_netlink(kernel: &OwnedFd, from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
    let socket_id = SocketId {
        source_address: from.ip().to_canonical(),
        source_port: from.port(),
        destination_address: to.ip().to_canonical(),
        destination_port: to.port(),
        interface_id: 0,
        cookie: ANY_COOKIE,
    };
    let request = InetRequest {
        family: if socket_id.source_address.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id,
    };
    let found = match ask(kernel, SockDiagMessage::InetRequest(request))? {
        NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => found.header,
        NetlinkPayload::Error(error) => return Err(error.to_io()),
        _ => return Err(io::Error::other("the kernel described no socket")),
    };
    // A closed socket has no inode and reads as root's. A missing one can match a listener.
    if found.inode == 0 || found.socket_id.destination_port != to.port() {
        return Err(io::Error::other("its socket is closed"));
    }
    Ok(found.uid)
}

fn ask(kernel: &OwnedFd, question: SockDiagMessage) -> io::Result<NetlinkPayload<SockDiagMessage>> {
    let mut message = NetlinkMessage::from(question);
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = [0; 1024];
    message.serialize(&mut bytes);
    send(kernel.as_raw_fd(), &bytes[..message.buffer_len()], MsgFlags::empty())?;
    // The kernel has answered by the time `send` returns.
    let length = recv(kernel.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT)?;
    Ok(NetlinkMessage::deserialize(&bytes[..length]).map_err(io::Error::other)?.payload)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn finds_the_owner_only_while_the_socket_is_open() {
        // The last takes IPv4 on an IPv6 socket.
        for address in ["127.0.0.1:0", "[::1]:0", "[::ffff:127.0.0.1]:0"] {
            let listener = match TcpListener::bind(address) {
                Err(_) if address.starts_with('[') => continue,
                bound => bound.unwrap(),
            };
            let local = listener.local_addr().unwrap();
            let client = TcpStream::connect(local).unwrap();
            let (_accepted, peer) = listener.accept().unwrap();
            for look_up in [of_socket, by_tables] {
                assert_eq!(look_up(peer, local).unwrap(), nix::unistd::geteuid().as_raw());
            }
            drop(client);
            for look_up in [of_socket, by_tables] {
                assert!(look_up(peer, local).is_err());
                assert!(look_up(local, local).is_err());
            }
        }
    }
}
