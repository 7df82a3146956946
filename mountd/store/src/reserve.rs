//! Room that is set aside, so that the host can still push and run `rm` after a command has filled
//! the disk. It is held in files without names, and lent out when little else is left.

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::Result;

use crate::private;
use crate::tree::Handle;

/// Several, since a disk can run out of inodes too.
const FILES: u64 = 8;
const FILE_BYTES: u64 = 512 << 10;

struct Share {
    dir: Handle,
    /// Commands can look into the directory, so no file may ever have a name there.
    is_watched: bool,
    files: Vec<Handle>,
}

/// One share for each filesystem, and the number of loans.
#[derive(Default)]
pub struct Reserve(Mutex<(Vec<Share>, usize)>);

/// When the last one is dropped, the reserve takes back what room there is.
pub struct Loan<'a>(&'a Reserve);

impl Reserve {
    pub fn cover(&mut self, dir: Handle, is_watched: bool) -> Result<()> {
        let (shares, device) = (&mut self.0.get_mut().0, fs::fstat(&dir)?.st_dev);
        if !shares.iter().any(|share| fs::fstat(&share.dir).is_ok_and(|it| it.st_dev == device)) {
            shares.push(Share { dir, is_watched, files: Vec::new() });
        }
        Ok(())
    }

    pub fn lend(&self) -> Loan<'_> {
        let (shares, loans) = &mut *self.0.lock();
        *loans += 1;
        for share in shares.iter_mut().filter(|share| !share.files.is_empty()) {
            let is_short = fs::fstatvfs(&share.dir).is_ok_and(|room| {
                room.f_bavail * room.f_frsize < FILES * FILE_BYTES
                    || (room.f_files > 0 && room.f_favail < FILES)
            });
            if is_short {
                share.files.clear();
            }
        }
        Loan(self)
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let (shares, loans) = &mut *self.0.0.lock();
        *loans -= 1;
        for share in shares.iter_mut().filter(|_| *loans == 0) {
            while (share.files.len() as u64) < FILES && share.add_file().is_ok() {}
        }
    }
}

impl Share {
    fn add_file(&mut self) -> Result<()> {
        let room = fs::fstatvfs(&self.dir)?;
        // A small filesystem gives a sixteenth of itself.
        let bytes = FILE_BYTES.min(room.f_blocks * room.f_frsize / 16 / FILES);
        let file = match self.is_watched {
            true => self.dir.create("", OFlags::RDWR | OFlags::TMPFILE, 0o600)?,
            false => private::unnamed_file(&self.dir)?,
        };
        match fs::fallocate(&file, FallocateFlags::empty(), 0, bytes) {
            // Trying again would not help where nothing can be set aside.
            Ok(()) | Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::INVAL) => {}
            Err(errno) => return Err(errno),
        }
        self.files.push(file);
        Ok(())
    }
}
