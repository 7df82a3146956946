//! Starting a fuser session on a connection that earlier processes may have served.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use fuser::{Filesystem, InitFlags, Session, SessionACL};
use ipc::Fd;
use ipc::config::FuseConnection;
use ipc::link::packet_pair;

/// fuser insists on a handshake, and the kernel makes only one. So fuser gets the saved request
/// over a socket, and the device then takes that socket's place.
pub fn resume<F: Filesystem>(
    requests: F,
    threads: usize,
    connection: &FuseConnection,
) -> io::Result<Session<F>> {
    let (ours, fusers) = packet_pair()?;
    rustix::io::write(&ours, &connection.init_request)?;
    let mut config = fuser::Config::default();
    config.n_threads = Some(threads);
    let session = Session::from_fd(requests, fusers.into_owned()?, SessionACL::All, config)?;
    let mut answer = [0; 256];
    let length = rustix::io::read(&ours, &mut answer)?;
    match rustix::io::write(&connection.device, &answer[..length]) {
        // An earlier mountd has answered.
        Ok(_) | Err(rustix::io::Errno::NOENT) => {}
        Err(errno) => return Err(errno.into()),
    }
    replace_descriptor(session.as_fd().as_raw_fd(), connection.device.as_fd())?;
    Ok(session)
}

/// Whether the kernel can send requests again. That flag is in the second word of flags.
pub fn can_resend(connection: &FuseConnection) -> bool {
    let flags = connection.init_request.get(56..).and_then(<[u8]>::first_chunk);
    let flags = flags.map_or(0, |flags| u64::from(u32::from_ne_bytes(*flags)) << 32);
    flags & InitFlags::FUSE_HAS_RESEND.bits() != 0
}

/// Makes the session's descriptor `number` lead to what `with` does.
#[expect(unsafe_code)]
pub fn replace_descriptor(number: RawFd, with: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: both are open, and the session goes on owning an open descriptor of that number.
    let result = unsafe { libc::dup3(with.as_raw_fd(), number, libc::O_CLOEXEC) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Before Linux 6.9 the kernel cannot send requests again, and they would wait for ever. It
/// numbers them in steps of two, and ignores an answer to one that is not waiting.
pub fn fail_requests(device: &Fd, requests: Range<u64>) {
    for request in requests.step_by(2) {
        let answer =
            [&16u32.to_ne_bytes()[..], &(-libc::EIO).to_ne_bytes(), &request.to_ne_bytes()]
                .concat();
        let _ = rustix::io::write(device, &answer);
    }
}
