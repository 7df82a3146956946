//! Threads for what waits for the disk, and can safely be done twice.
//!
//! The serving thread starts none itself: one would inherit the core and the policy that the
//! serving thread has during a burst, and keep them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};

use parking_lot::Mutex;

/// Past this, work waits its turn.
const MAX_THREADS: usize = 64;
const MAX_SPARE_THREADS: usize = 4;

type Work = Box<dyn FnOnce() + Send>;

pub struct Background(Sender<Work>);

/// Each thread holds one reference.
struct Pool {
    queue: Mutex<Receiver<Work>>,
    spare_threads: AtomicUsize,
}

impl Background {
    pub fn start() -> io::Result<Self> {
        let (sender, queue) = mpsc::channel();
        Arc::new(Pool { queue: Mutex::new(queue), spare_threads: 0.into() }).add_thread()?;
        Ok(Self(sender))
    }

    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(work));
    }
}

impl Pool {
    fn add_thread(self: Arc<Self>) -> io::Result<()> {
        std::thread::Builder::new().name("disk".into()).spawn(move || self.work()).map(drop)
    }

    fn work(self: Arc<Self>) {
        let one_more = |spare| (spare < MAX_SPARE_THREADS).then_some(spare + 1);
        while self
            .spare_threads
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more)
            .is_ok()
        {
            let Ok(work) = self.queue.lock().recv() else { break };
            if self.spare_threads.fetch_sub(1, Ordering::Relaxed) == 1
                && Arc::strong_count(&self) < MAX_THREADS
            {
                // If none can be started, what comes next waits its turn.
                let _ = self.clone().add_thread();
            }
            work();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use super::*;

    #[test]
    fn no_work_waits_for_another() {
        let background = Background::start().unwrap();
        for count in [1, 40, 3, 40] {
            let (all_began, (done, results)) = (Arc::new(Barrier::new(count)), mpsc::channel());
            for _ in 0..count {
                let (all_began, done) = (all_began.clone(), done.clone());
                background.run(move || done.send(all_began.wait()).unwrap());
            }
            for _ in 0..count {
                results.recv_timeout(Duration::from_secs(60)).unwrap();
            }
        }
    }

    #[test]
    fn more_work_than_threads_waits_its_turn() {
        let (background, gate) = (Background::start().unwrap(), Arc::new(Mutex::new(())));
        let (closed, (began, beginnings)) = (gate.lock(), mpsc::channel());
        for _ in 0..3 * MAX_THREADS {
            let (gate, began) = (gate.clone(), began.clone());
            background.run(move || drop((began.send(()), gate.lock())));
        }
        assert_eq!(beginnings.iter().take(MAX_THREADS).count(), MAX_THREADS);
        assert!(beginnings.recv_timeout(Duration::from_millis(100)).is_err());
        drop((closed, began));
        assert_eq!(beginnings.iter().count(), 2 * MAX_THREADS);
    }
}
