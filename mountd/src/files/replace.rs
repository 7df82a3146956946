//! Exact replacements in a file, all or none.

use ipc::workspace::{ErrorKind, ReplaceText, Replaced, Replacement};
use memchr::memmem::{self, Finder};
use store::apply::{Edit, edit};
use store::tree::Stat;
use store::{Error, Result, Store};

use super::lines::open_regular;
use super::node::{check_precondition, describe_node, describe_written};
use super::refusal::{conflict, invalid};

const MAX_FILE_BYTES: usize = 16 << 20;
const MAX_EDITS: usize = 256;

pub fn replace_text(store: &Store, path: &str, call: &ReplaceText) -> Result<Replaced> {
    if !(1..=MAX_EDITS).contains(&call.edits.len()) {
        return Err(invalid(format!("'edits' must have from 1 to {MAX_EDITS} items")));
    }
    // All in the transaction, so that edits which come together take turns.
    let replaced = store.transact(|txn| {
        let (file, stat) = open_regular(store, path)?;
        check_precondition(&call.precondition, path, Some(&stat))?;
        let mut text = vec![0; within_limit(stat.size as usize)?];
        file.read_at(&mut text, 0)?;
        let mut count = 0;
        for (number, replacement) in call.edits.iter().enumerate() {
            count += replace(&mut text, replacement).map_err(|error| match error {
                Error::Refused(cause) => {
                    let message = format!("{path:?} is unchanged: in edits[{number}], {cause}");
                    Error::refusal(cause.kind, message, Some(path))
                }
                other => other,
            })?;
        }
        let (staged, new) = store.files.staging.create_file("")?;
        new.write_all_at(&text, 0)?;
        // Set-id bits stay only with the owner and group that they stand for.
        let is_owner_kept = new.set_owner(Some(stat.uid), Some(stat.gid)).is_ok();
        new.set_mode(stat.mode & if is_owner_kept { 0o7777 } else { 0o777 })?;
        drop(new);
        let etag = |stat: &Stat| describe_node("", stat).etag;
        edit(txn, path, &Edit::Place(&staged), |now| match now.map(etag) == Some(etag(&stat)) {
            true => Ok(()),
            false => {
                Err(conflict(format!("a command changed {path:?} during the edit; try again")))
            }
        })?;
        Ok(Replaced { count, info: describe_written(store, path)? })
    })?;
    tracing::info!(path, bytes = replaced.info.size, caller = %call.caller, "file edited");
    Ok(replaced)
}

fn within_limit(bytes: usize) -> Result<usize> {
    let limit = || invalid(format!("an edited file may have {} MiB", MAX_FILE_BYTES >> 20));
    (bytes <= MAX_FILE_BYTES).then_some(bytes).ok_or_else(limit)
}

/// A line break in `old` matches either ending, and those in `new` get the ending of the line where
/// the match starts. An `old` with a carriage return turns both rules off.
fn replace(text: &mut Vec<u8>, Replacement { old, new, all }: &Replacement) -> Result<u64> {
    if old.is_empty() {
        return Err(invalid("'old' is empty"));
    }
    let is_verbatim = old.contains('\r');
    let unix = if is_verbatim { new.clone() } else { new.replace("\r\n", "\n") };
    let dos = unix.replace('\n', "\r\n");
    // The text without the returns of its endings, and where in that each was.
    let (mut plain, mut returns, mut done) = (Vec::with_capacity(text.len()), Vec::new(), 0);
    for at in memmem::find_iter(text, "\r\n").take_while(|_| !is_verbatim) {
        plain.extend_from_slice(&text[done..at]);
        returns.push(plain.len() as u32);
        done = at + 1;
    }
    plain.extend_from_slice(&text[done..]);

    let finder = Finder::new(old);
    let refusal = |kind, cause| Err(Error::refusal(kind, cause, None));
    let Some(first) = finder.find(&plain) else {
        let cause = "'old' was not found; it must match exactly, white space too";
        return refusal(ErrorKind::TextNotFound, cause.into());
    };
    if !all && let Some(gap) = finder.find(&plain[first + 1..]) {
        let [first, second] =
            [first, first + 1 + gap].map(|at| memchr::memchr_iter(b'\n', &plain[..at]).count() + 1);
        let cause = format!(
            "'old' occurs more than once, first on lines {first} and {second}; \
             add text around it, or set 'all'"
        );
        return refusal(ErrorKind::TextAmbiguous, cause);
    }

    let in_text = |at: usize| at + returns.partition_point(|&other| (other as usize) < at);
    let last_break = memchr::memrchr(b'\n', &plain).unwrap_or_default();
    let (mut edited, mut count, mut done, mut line_end) = (Vec::new(), 0, 0, None);
    for at in finder.find_iter(&plain) {
        if line_end.is_none_or(|end| end < at && end != last_break) {
            line_end = Some(memchr::memchr(b'\n', &plain[at..]).map_or(last_break, |to| at + to));
        }
        let is_dos = line_end.is_some_and(|end| returns.binary_search(&(end as u32)).is_ok());
        edited.extend_from_slice(&text[done..in_text(at)]);
        edited.extend_from_slice(if is_dos { &dos } else { &unix }.as_bytes());
        within_limit(edited.len())?;
        (count, done) = (count + 1, in_text(at + old.len()));
    }
    edited.extend_from_slice(&text[done..]);
    within_limit(edited.len())?;
    *text = edited;
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, old: &str, new: &str, all: bool) -> String {
        let mut text = Vec::from(text);
        match replace(&mut text, &Replacement { old: old.into(), new: new.into(), all }) {
            Ok(_) => String::from_utf8(text).unwrap(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn line_endings_are_kept() {
        for [text, old, new, expected] in [
            ["a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", "x\r\ny\r\nz\r\nc\r\n"],
            ["a\r\nb", "b", "b\nc", "a\r\nb\r\nc"],
            ["a\r\nb\r\n", "\nb\n", "\n", "a\r\n"],
            ["a\nb\n", "a", "x\r\ny", "x\ny\nb\n"],
            ["a\r\na\na\r\n", "a", "\n", "\r\n\r\n\n\n\r\n\r\n"],
            ["a\r\nb\r\n", "\r\n", "\n", "a\nb\n"],
            ["a", "a", "b\n", "b\n"],
        ] {
            assert_eq!(edited(text, old, new, true), expected, "{text:?} {old:?}");
        }
    }

    #[test]
    fn overlapping_matches_are_ambiguous() {
        assert!(edited("x\n}\n}\n}\n", "}\n}", "", false).contains("lines 2 and 3"));
    }

    #[test]
    fn a_result_past_the_limit_is_refused_as_it_grows() {
        assert!(edited(&"a".repeat(1 << 20), "a", &"b".repeat(1 << 20), true).contains("16 MiB"));
    }
}
