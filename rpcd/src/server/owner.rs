//! Asks the kernel which user is at the other end of a local TCP connection: see sock_diag(7).

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// The owner of the socket that is bound to `from` and connected to `to`.
pub fn of_socket(from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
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
    let found = match ask_kernel(SockDiagMessage::InetRequest(request))? {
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

fn ask_kernel(question: SockDiagMessage) -> io::Result<NetlinkPayload<SockDiagMessage>> {
    let mut message = NetlinkMessage::from(question);
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = [0; 1024];
    message.serialize(&mut bytes);
    let protocol = SockProtocol::NetlinkSockDiag;
    let kernel =
        socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?;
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
            assert_eq!(of_socket(peer, local).unwrap(), nix::unistd::geteuid().as_raw());
            drop(client);
            assert!(of_socket(peer, local).is_err());
            assert!(of_socket(local, local).is_err());
        }
    }
}
