//! The sums over all jobs, in a file, so that they outlast execd.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use ipc::jobs::{Exit, Figures};

use crate::{identity, words};

#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub figures: Figures,
    /// Records on the disk that only wait to expire.
    pub waiting: u64,
    /// The most that a search for room can find: the logs of jobs that ended since one last failed.
    pub discardable_bytes: u64,
}

impl Sums {
    pub fn count(&mut self, exit: &Exit) {
        let (figures, wall) = (&mut self.figures, exit.usage.wall.as_micros() as u64);
        figures.ended[exit.reason() as usize] += 1;
        figures.wall_microseconds += wall;
        for (count, bound) in figures.ended_within.iter_mut().zip(Figures::WALL_BOUNDS_MS) {
            *count += u64::from(wall <= bound * 1000);
        }
    }

    pub fn give_back(&mut self, bytes: u64) {
        self.figures.log_bytes = self.figures.log_bytes.saturating_sub(bytes);
    }

    fn words(&mut self) -> impl Iterator<Item = &mut u64> {
        let Figures { ended, ended_within, wall_microseconds, log_bytes } = &mut self.figures;
        [log_bytes, &mut self.waiting, &mut self.discardable_bytes, wall_microseconds]
            .into_iter()
            .chain(ended)
            .chain(ended_within)
    }
}

/// Every method needs the registry's lock.
#[derive(Default)]
pub struct Ledger(OnceCell<File>);

impl Ledger {
    pub fn read(&self) -> io::Result<Sums> {
        let mut sums = Sums::default();
        words::read(self.file()?, sums.words()).map(|()| sums)
    }

    pub fn update(&self, change: impl FnOnce(&mut Sums)) -> io::Result<()> {
        let mut sums = self.read()?;
        change(&mut sums);
        words::write(self.file()?, sums.words())
    }

    /// Made when it is first needed, since the daemon may start on a full disk.
    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.0.get() {
            return Ok(file);
        }
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = identity::own_file(|| options.open("ledger"))?;
        Ok(self.0.get_or_init(|| file))
    }
}
