//! The rows of one directory, by name, read a page at a time.

use std::collections::VecDeque;

use crate::error::Result;
use crate::path;
use crate::table::Row;
use crate::txn::Txn;

pub struct Children<'a> {
    dir: &'a str,
    page: VecDeque<Row>,
    /// The last name read, or `None` once there are no more pages.
    last: Option<String>,
}

impl<'a> Children<'a> {
    pub fn of(dir: &'a str) -> Self {
        Self { dir, page: VecDeque::new(), last: Some(String::new()) }
    }

    pub fn next_if(&mut self, txn: &Txn, wanted: impl Fn(&[u8]) -> bool) -> Result<Option<Row>> {
        if self.page.is_empty()
            && let Some(after) = self.last.take()
        {
            self.page = txn.index.children(self.dir, &after)?.into();
            self.last = self.page.back().map(|row| path::split(&row.path).1.to_owned());
        }
        Ok(self.page.pop_front_if(|row| wanted(path::split(&row.path).1.as_bytes())))
    }
}
