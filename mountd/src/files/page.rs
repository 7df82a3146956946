//! One page of a listing. Nothing is kept between pages: each starts after a path.

use ipc::workspace::{ListPage, Page};
use rustix::io::Errno;
use store::{Result, Store, path};

use super::caller::Caller;
use super::node::describe;
use super::refusal::invalid;
use super::walk::Walk;

const MAX_ENTRIES: u32 = 10_000;
/// Of paths and targets, so that a page fits in a message.
const MAX_BYTES: usize = 8 << 20;

pub fn list_page(store: &Store, top: &str, call: &ListPage, mut caller: Caller) -> Result<Page> {
    if !(1..=MAX_ENTRIES).contains(&call.limit) {
        return Err(invalid(format!("'limit' must be from 1 to {MAX_ENTRIES}")));
    }
    let mut walk = Walk::new(&store.files.tree, top, &call.filter, call.recursive)?;
    if let Some(after) = call.after.as_ref().filter(|after| !after.is_empty()) {
        if !path::below(top).contains(after) {
            return Err(invalid("'after' must be the 'next' of a page of this directory"));
        }
        walk.skip_through(after);
    }
    // What is omitted after a page's last entry is met again by the next page.
    let (mut page, mut bytes, mut omitted) = (Page::default(), 0, 0);
    for node in walk {
        caller.check()?;
        let Some(node) = node.transpose() else { continue };
        let described = node.ok().and_then(|node| {
            let path = String::from_utf8(node.path).ok()?;
            Some((describe(&node.dir, path::split(&path).1), path))
        });
        match described {
            Some((Ok((_, true)), _))
                if page.entries.len() == call.limit as usize || bytes > MAX_BYTES =>
            {
                page.next = page.entries.last().map(|(path, _)| path.clone());
                return Ok(page);
            }
            Some((Ok((info, true)), path)) => {
                bytes += path.len() + info.target.as_ref().map_or(0, String::len);
                page.entries.push((path, info));
                page.omitted = omitted;
            }
            // It has gone, or is no symlink any more.
            Some((Err(Errno::NOENT | Errno::INVAL), _)) => {}
            _ => omitted += 1,
        }
    }
    Ok(Page { omitted, ..page })
}
