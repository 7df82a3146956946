//! Asks the kernel which user is at the other end of a local TCP connection: see sock_diag(7).

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: u32 = 72;

// Offsets in the answer: a `nlmsghdr`, then an `inet_diag_msg` or an error number.
const TYPE_AT: usize = 4;
const ERRNO_AT: usize = 16;
const PORTS_AT: usize = 20;
const UID_AT: usize = 80;
const INODE_AT: usize = 84;

/// The owner of the socket that is bound to `from` and connected to `to`.
pub fn of_socket(from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let (family, from) = family_and_octets(from.ip());
    let request = [
        // nlmsghdr
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // inet_diag_req_v2: any state, any interface, no cookie
        &[family, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        &ports,
        &from,
        &family_and_octets(to.ip()).1,
        &[0; 4],
        &[0xff; 8],
    ]
    .concat();
    let protocol = SockProtocol::NetlinkSockDiag;
    let kernel =
        socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?;
    send(kernel.as_raw_fd(), &request, MsgFlags::empty())?;
    // The kernel has answered by the time `send` returns.
    let mut answer = [0; 256];
    recv(kernel.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT)?;
    let number = |at: usize| u32::from_ne_bytes([0, 1, 2, 3].map(|byte| answer[at + byte]));
    if answer[TYPE_AT..][..2] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::Error::from_raw_os_error(number(ERRNO_AT).wrapping_neg() as i32));
    }
    // A closed socket has no inode and reads as root's. A missing one can match a listener.
    if number(INODE_AT) == 0 || answer[PORTS_AT..][..4] != ports {
        return Err(io::Error::other("its socket is closed"));
    }
    Ok(number(UID_AT))
}

fn family_and_octets(address: IpAddr) -> (u8, [u8; 16]) {
    match address.to_canonical() {
        IpAddr::V4(v4) => (libc::AF_INET as u8, (u128::from(v4.to_bits()) << 96).to_be_bytes()),
        IpAddr::V6(v6) => (libc::AF_INET6 as u8, v6.octets()),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn finds_the_owner_only_while_the_socket_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(of_socket(peer, local).unwrap(), nix::unistd::geteuid().as_raw());
        drop(client);
        assert!(of_socket(peer, local).is_err());
        assert!(of_socket(local, local).is_err());
    }
}
