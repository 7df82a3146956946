//! What the kernel can say about whether this process is getting on with its work.

use ipc::Fd;
use rustix::event::{PollFd, PollFlags, Timespec};

/// This thread waits for locks that commands hold, which looks like waiting for the disk.
pub const NOTICES_THREAD: &str = "notices";

/// False too once the mount has gone.
pub fn has_request(device: &Fd) -> bool {
    let device = &mut [PollFd::new(device, PollFlags::IN)];
    rustix::event::poll(device, Some(&Timespec::default())) == Ok(1)
        && device[0].revents() == PollFlags::IN
}

/// Whether any thread is in uninterruptible sleep. The others may well be waiting for that one.
pub fn waits_for_disk() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("stat")).ok()).any(
        |stat| stat.split_once(") D ").is_some_and(|(name, _)| !name.ends_with(NOTICES_THREAD)),
    )
}
