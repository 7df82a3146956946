//! Asks the kernel about TCP sockets: by sock_diag(7), or under gVisor, which lacks that, by proc_net(5).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

const ANY_COOKIE: [u8; 8] = [0xff; 8];
/// The kernel's largest part of a dump.
const PART_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Socket {
    pub local: SocketAddr,
    remote: SocketAddr,
    state: u8,
    pub uid: u32,
    /// 0 once it is closed. It then reads as root's.
    pub inode: u64,
}

/// The owner of the socket that is bound to `from` and connected to `to`.
pub fn owner(from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
    let found = match open() {
        Ok(kernel) => ask(&kernel, canonical(from), canonical(to), 0)?,
        Err(Errno::EPROTONOSUPPORT) => read_tables()?,
        Err(errno) => return Err(errno.into()),
    };
    owner_among(&found, from, to)
}

/// The tables come last, as reading them takes milliseconds however few sockets there are.
pub fn listening() -> io::Result<Vec<Socket>> {
    let dump = |kernel: OwnedFd| {
        let any = [(Ipv4Addr::UNSPECIFIED.into(), 0), (Ipv6Addr::UNSPECIFIED.into(), 0)];
        let [v4, v6] = any.map(|any| ask(&kernel, any, any, NLM_F_DUMP));
        Ok::<_, io::Error>([v4?, v6?].concat())
    };
    let mut sockets = open().map_err(Into::into).and_then(dump).or_else(|_| read_tables())?;
    sockets.retain(|socket| socket.state == TCP_LISTEN);
    Ok(sockets)
}

fn owner_among(sockets: &[Socket], from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
    // Asked for a missing socket, the kernel may describe a listener.
    let is_it = |it: &&Socket| {
        it.inode != 0 && [it.local, it.remote].map(canonical) == [from, to].map(canonical)
    };
    let mut owners = sockets.iter().filter(is_it).map(|socket| socket.uid);
    // gVisor lists the sockets of other network namespaces too.
    let owner = owners.next().filter(|&first| owners.all(|other| other == first));
    owner.ok_or_else(|| io::Error::other("its socket is closed"))
}

fn canonical(address: SocketAddr) -> (IpAddr, u16) {
    (address.ip().to_canonical(), address.port())
}

fn read_tables() -> io::Result<Vec<Socket>> {
    // A kernel without IPv6 has no table for it.
    let tables = fs::read_to_string("/proc/net/tcp")?
        + &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let &[_, local, remote, state, _, _, _, uid, _, inode, ..] = &fields[..] else {
            return None;
        };
        Some(Socket {
            local: parse_address(local)?,
            remote: parse_address(remote)?,
            state: u8::from_str_radix(state, 16).ok()?,
            uid: uid.parse().ok()?,
            inode: inode.parse().ok()?,
        })
    };
    Ok(tables.lines().filter_map(parse).collect())
}

/// An address is in hexadecimal, as 32-bit words in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let ip = match ip.len() {
        8 => IpAddr::from(word(0)?),
        _ => <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?.into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

fn open() -> nix::Result<OwnedFd> {
    let protocol = SockProtocol::NetlinkSockDiag;
    socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)
}

/// For one socket, or with `NLM_F_DUMP` for the listeners of that family.
fn ask(
    kernel: &OwnedFd,
    from: (IpAddr, u16),
    to: (IpAddr, u16),
    flags: u16,
) -> io::Result<Vec<Socket>> {
    let ((source_address, source_port), (destination_address, destination_port)) = (from, to);
    let request = InetRequest {
        family: if source_address.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: if flags == NLM_F_DUMP { StateFlags::LISTEN } else { StateFlags::all() },
        socket_id: SocketId {
            source_address,
            source_port,
            destination_address,
            destination_port,
            interface_id: 0,
            cookie: ANY_COOKIE,
        },
    };
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let (mut bytes, mut sockets) = ([0; PART_BYTES], Vec::new());
    message.serialize(&mut bytes);
    send(kernel.as_raw_fd(), &bytes[..message.buffer_len()], MsgFlags::empty())?;
    loop {
        // The kernel has each part ready by the time the call before it returns.
        let length = recv(kernel.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT)?;
        let mut rest = &bytes[..length];
        while !rest.is_empty() {
            let answer = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get(answer.header.length as usize..).unwrap_or_default();
            let found = match answer.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => found.header,
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(sockets),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => return Err(io::Error::other("the kernel described no socket")),
            };
            let id = found.socket_id;
            sockets.push(Socket {
                local: SocketAddr::new(id.source_address, id.source_port),
                remote: SocketAddr::new(id.destination_address, id.destination_port),
                state: found.state,
                uid: found.uid,
                inode: found.inode.into(),
            });
        }
        if flags != NLM_F_DUMP {
            return Ok(sockets);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    fn by_tables(from: SocketAddr, to: SocketAddr) -> io::Result<u32> {
        owner_among(&read_tables()?, from, to)
    }

    #[test]
    fn lists_many_listeners_as_the_tables_do() {
        let addresses = ["127.0.0.1:0", "[::1]:0"].repeat(200).into_iter();
        let listeners: Vec<_> = addresses.filter_map(|it| TcpListener::bind(it).ok()).collect();
        let (listed, tables) = (listening().unwrap(), read_tables().unwrap());
        assert!(listeners.len() >= 200);
        for address in listeners.iter().map(|listener| listener.local_addr().unwrap()) {
            let find = |all: &[Socket]| {
                all.iter().find(|it| it.local == address && it.state == TCP_LISTEN).copied()
            };
            assert_eq!(find(&listed).unwrap(), find(&tables).unwrap());
        }
    }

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
            for look_up in [owner, by_tables] {
                assert_eq!(look_up(peer, local).unwrap(), nix::unistd::geteuid().as_raw());
            }
            drop(client);
            for look_up in [owner, by_tables] {
                assert!(look_up(peer, local).is_err());
                assert!(look_up(local, local).is_err());
            }
        }
    }
}
