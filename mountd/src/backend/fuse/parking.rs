//! Keeps unlinked files open across a crash of mountd.
//!
//! The kernel does not say which files are open, so each stays in use until it is forgotten. Its
//! descriptor waits in the queue of a socket that the supervisor holds: the tree needs no hidden
//! place, and nothing is left behind however the daemon ends.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ipc::Fd;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::thread::sched_getcpu;
use store::tree::Handle;

use super::arena::NodeId;
use super::core_sharing::leave_core;

/// The kernel's limit.
const FDS_PER_MESSAGE: usize = 253;
/// Twice this is what a socket may have by default.
const BUFFER_BYTES: usize = 212_992;
/// Well within that buffer, with room to queue the live descriptors again.
const MAX_MESSAGES: usize = 320;
const SWEEP_AT: usize = 96;
const SWEEP_DELAY: Duration = Duration::from_millis(5);
type ControlSpace = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(FDS_PER_MESSAGE))];

type Files = FxHashMap<NodeId, Arc<Handle>>;

#[derive(Default)]
struct Parked {
    live: Files,
    messages: usize,
    /// How many of the oldest messages hold nothing live that a later one lacks.
    stale: usize,
    has_released: bool,
    /// Where the serving thread was when it last asked for a sweep.
    busy_core: Option<usize>,
}

pub struct Parking {
    entrance: Fd,
    exit: Fd,
    parked: Mutex<Parked>,
    sweep_wanted: Condvar,
    sweeping: Mutex<()>,
}

impl Parking {
    /// Returns what an earlier process parked too, for the nodes that are still `wanted`.
    pub fn open(
        (entrance, exit): (Fd, Fd),
        tree: &Handle,
        wanted: impl Fn(NodeId) -> bool,
    ) -> io::Result<(Self, Files)> {
        net::sockopt::set_socket_send_buffer_size(&entrance, BUFFER_BYTES)?;
        let mut parked = Parked::default();
        // Peeking leaves them queued, should this process die too.
        set_peek_offset(&exit, 0)?;
        while let Some(message) = receive(&exit, RecvFlags::PEEK)? {
            parked.messages += 1;
            let kept = message.into_iter().filter(|(node, _)| wanted(*node));
            parked.live.extend(kept.map(|(node, fd)| (node, Arc::new(tree.adopt(fd)))));
        }
        set_peek_offset(&exit, -1)?;
        parked.has_released = parked.messages > 0;
        let live = parked.live.clone();
        let (sweep_wanted, sweeping) = Default::default();
        Ok((Self { entrance, exit, parked: Mutex::new(parked), sweep_wanted, sweeping }, live))
    }

    pub fn len(&self) -> usize {
        self.parked.lock().live.len()
    }

    pub fn park(&self, node: NodeId, handle: &Arc<Handle>) -> Result<()> {
        let mut parked = self.parked.lock();
        if parked.live.len() >= store::tree::descriptor_share() {
            return Err(Errno::NFILE);
        }
        // Every request waits meanwhile, and a close can wait for the disk. So this closes only
        // what it must, and not all that a sweep would.
        while parked.messages >= MAX_MESSAGES && self.discard_one(&mut parked) {}
        parked.live.insert(node, handle.clone());
        if parked.messages >= MAX_MESSAGES {
            if self.queue_live(&mut parked) {
                parked.has_released = true;
                self.sweep_wanted.notify_one();
                return Ok(());
            }
        } else if self.send(&[(&node, handle)]).is_ok() {
            parked.messages += 1;
            if parked.messages == SWEEP_AT {
                parked.busy_core = Some(sched_getcpu());
                self.sweep_wanted.notify_one();
            }
            return Ok(());
        }
        drop(parked);
        self.sweep();
        Ok(())
    }

    pub fn release(&self, node: NodeId) {
        let mut parked = self.parked.lock();
        parked.live.remove(&node);
        if !std::mem::replace(&mut parked.has_released, true) {
            self.sweep_wanted.notify_one();
        }
    }

    /// Closes the released files, which frees their space. Queues the others anew first.
    pub fn sweep(&self) {
        let _sweeping = self.sweeping.lock();
        let mut parked = self.parked.lock();
        let is_queued = self.queue_live(&mut parked);
        for _ in 0..parked.stale {
            self.discard_one(&mut parked);
        }
        // What even the emptied queue cannot take stays open for as long as this process does.
        if !is_queued && !self.queue_live(&mut parked) {
            tracing::debug!("some unlinked open files would not survive a crash of mountd");
        }
    }

    /// Makes every earlier message stale. Returns whether the new ones all had room.
    fn queue_live(&self, parked: &mut Parked) -> bool {
        let live: Vec<_> = parked.live.iter().collect();
        let messages = live.chunks(FDS_PER_MESSAGE);
        let sent = messages.clone().take_while(|files| self.send(files).is_ok()).count();
        let is_queued = sent == messages.len();
        (parked.stale, parked.has_released) = (parked.messages, false);
        parked.messages += sent;
        is_queued
    }

    /// Returns false if no message is stale. Lets go of the lock while the files are closed.
    fn discard_one(&self, parked: &mut MutexGuard<'_, Parked>) -> bool {
        let Some(stale) = parked.stale.checked_sub(1) else { return false };
        (parked.stale, parked.messages) = (stale, parked.messages - 1);
        // Received without room for them, descriptors are closed.
        let _ = MutexGuard::unlocked(parked, || {
            net::recv(&self.exit, &mut [0; 1], RecvFlags::DONTWAIT)
        });
        true
    }

    /// Sweeps in the background: deleting a file is the slow half of unlinking it.
    pub fn run(&self) -> io::Result<()> {
        loop {
            let mut parked = self.parked.lock();
            self.sweep_wanted.wait_while(&mut parked, |parked| !parked.has_released);
            if parked.messages < SWEEP_AT {
                self.sweep_wanted.wait_for(&mut parked, SWEEP_DELAY);
            }
            let busy_core = parked.busy_core.take();
            drop(parked);
            if busy_core == Some(sched_getcpu()) {
                let _ = leave_core();
            }
            self.sweep();
        }
    }

    fn send(&self, files: &[(&NodeId, &Arc<Handle>)]) -> Result<()> {
        let nodes: Vec<u8> = files.iter().flat_map(|(node, _)| node.0.to_ne_bytes()).collect();
        let fds: Vec<_> = files.iter().map(|(_, handle)| handle.as_fd()).collect();
        let mut space: ControlSpace = [MaybeUninit::uninit(); _];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let sent = net::sendmsg(
            &self.entrance,
            &[IoSlice::new(&nodes)],
            &mut control,
            SendFlags::DONTWAIT,
        );
        sent.map(drop)
    }
}

fn receive(socket: &Fd, flags: RecvFlags) -> Result<Option<Vec<(NodeId, OwnedFd)>>> {
    let mut nodes = [0; FDS_PER_MESSAGE * size_of::<NodeId>()];
    let mut space: ControlSpace = [MaybeUninit::uninit(); _];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    match net::recvmsg(socket, &mut [IoSliceMut::new(&mut nodes)], &mut control, flags) {
        Err(Errno::AGAIN) => return Ok(None),
        other => other?,
    };
    let fds = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    let nodes = nodes.as_chunks().0.iter().map(|node| NodeId(u64::from_ne_bytes(*node)));
    Ok(Some(nodes.zip(fds.flatten()).collect()))
}

/// With an offset, each peek goes on from the last. -1 turns that off.
fn set_peek_offset(socket: &Fd, offset: libc::c_int) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of_val(&offset) as libc::socklen_t);
    #[expect(unsafe_code)]
    // SAFETY: the option is an int, and the pointer and size are those of one.
    let result = unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_PEEK_OFF, (&raw const offset).cast(), size)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::io::PipeReader;

    use super::*;

    /// A file to park, and a pipe that hangs up once the file is closed everywhere.
    fn file() -> (Arc<Handle>, PipeReader) {
        let (reader, writer) = io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&reader, true).unwrap();
        (Arc::new(Handle::root(writer.into()).unwrap()), reader)
    }

    fn is_closed(file: &PipeReader) -> bool {
        rustix::io::read(file, &mut [0]) == Ok(0)
    }

    #[test]
    fn a_full_queue_closes_one_file_at_a_time_and_keeps_the_live_ones() {
        let sockets = ipc::link::packet_pair().unwrap();
        let (tree, _) = file();
        let (parking, _) = Parking::open(sockets.clone(), &tree, |_| true).unwrap();
        let (in_use, in_use_watch) = file();
        parking.park(NodeId(0), &in_use).unwrap();

        let mut released = VecDeque::new();
        for node in (1..4 * MAX_MESSAGES as u64).map(NodeId) {
            let (handle, watch) = file();
            parking.park(node, &handle).unwrap();
            parking.release(node);
            released.push_back(watch);
            let before = released.len();
            released.retain(|watch| !is_closed(watch));
            assert!(before - released.len() <= 2, "parking node {node} closed too many");
            assert!(released.len() <= MAX_MESSAGES + 1);
        }

        drop((parking, in_use));
        let (successor, inherited) =
            Parking::open(sockets, &tree, |node| node == NodeId(0)).unwrap();
        assert_eq!(inherited.into_keys().collect::<Vec<_>>(), [NodeId(0)]);
        successor.sweep();
        assert!(released.iter().all(is_closed) && !is_closed(&in_use_watch));
    }
}
