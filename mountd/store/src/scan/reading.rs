//! What a look at a path finds, and the reading that it may leave to another thread.

use std::sync::Arc;

use crate::error::Result;
use crate::hashing::read_content;
use crate::left_out::Why;
use crate::marks::Written;
use crate::table::Row;
use crate::tree::{Handle, Inode, Stat};
use crate::version::{Content, MAX_FILE_BYTES, Version};

pub enum Found {
    Version(Version),
    Unread,
    /// With what is known of its bytes.
    ToRead(Option<(Content, Written)>),
    LeftOut(Why),
}

/// A path that is being looked at.
pub struct Visit {
    pub path: Vec<u8>,
    pub row: Option<Row>,
}

/// A file that any thread may read.
pub struct Reading {
    pub dir: Arc<Handle>,
    pub visit: Visit,
    pub inode: Inode,
    pub earlier: Option<(Content, Written)>,
}

pub type Outcome = Result<(Found, Stat)>;

impl Reading {
    /// It may find another file there.
    pub fn run(self) -> (Visit, Outcome) {
        let name = self.visit.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let read = || {
            let (file, opened) = self.dir.open_file(name)?;
            let earlier = self.earlier.as_ref().filter(|_| opened.inode == self.inode);
            let earlier = earlier.map(|(content, written)| (content, written));
            let stat = Stat { size: opened.size.min(MAX_FILE_BYTES), ..opened };
            let content = read_content(&file, &stat, earlier, |_, _, _| Ok(()))?;
            Ok((Found::Version(Version::File { mode: stat.mode, content }), stat))
        };
        let outcome = read();
        (self.visit, outcome)
    }
}
