//! Writes changes as a unified diff in git's form.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use ipc::snapshots::LineCounts;
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

const CONTEXT_LINES: usize = 3;
/// After this a file's diff is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(2);
pub const SYMLINK_MODE: u32 = 0o120_000;
pub const FILE_MODE: u32 = 0o100_000;

/// One side of a change to a file or symlink.
pub struct Side {
    /// With its kind.
    pub mode: u32,
    /// `None` if it is binary, or too large to compare.
    pub text: Option<Vec<u8>>,
}

type Lines<'a> = Vec<&'a [u8]>;

/// A missing side counts as empty.
fn compare<'a>(sides: [Option<&'a Side>; 2]) -> Option<(Lines<'a>, Lines<'a>, Vec<DiffOp>)> {
    let [old, new] = sides.map(|side| side.map_or(Some(&[][..]), |side| side.text.as_deref()));
    let [old, new] =
        [old?, new?].map(|text| Vec::from_iter(text.split_inclusive(|it| *it == b'\n')));
    let deadline = Some(Instant::now() + PATIENCE);
    let operations = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    Some((old, new, operations))
}

pub fn count_lines(sides: [Option<&Side>; 2]) -> Option<LineCounts> {
    let mut counts = LineCounts::default();
    for operation in compare(sides)?.2.iter().filter(|it| it.tag() != DiffTag::Equal) {
        counts.removed += operation.old_range().len() as u64;
        counts.added += operation.new_range().len() as u64;
    }
    Some(counts)
}

pub fn write(out: &mut impl Write, path: &str, sides: [Option<&Side>; 2]) -> io::Result<()> {
    let [old, new] = sides;
    if old
        .zip(new)
        .is_some_and(|(old, new)| (old.mode == SYMLINK_MODE) != (new.mode == SYMLINK_MODE))
    {
        return write(out, path, [old, None]).and_then(|()| write(out, path, [None, new]));
    }
    let (a, b) = (quote("a/", path), quote("b/", path));
    let (from, to) = (old.map_or("/dev/null", |_| &a), new.map_or("/dev/null", |_| &b));
    let Some((old_lines, new_lines, operations)) = compare(sides) else {
        // Under a header of its own, this line would make `git apply` refuse the whole diff.
        return writeln!(out, "Binary files {from} and {to} differ");
    };
    writeln!(out, "diff --git {a} {b}")?;
    match sides.map(|side| side.map(|side| side.mode)) {
        [None, Some(mode)] => writeln!(out, "new file mode {mode:o}")?,
        [Some(mode), None] => writeln!(out, "deleted file mode {mode:o}")?,
        [Some(old), Some(new)] if old != new => {
            writeln!(out, "old mode {old:o}\nnew mode {new:o}")?
        }
        [Some(SYMLINK_MODE), _] => writeln!(out, "index 0000000..0000000 {SYMLINK_MODE:o}")?,
        _ => {}
    }
    if old_lines == new_lines {
        // This ends the header, whatever comes next.
        return writeln!(out);
    }
    let [end_of_from, end_of_to] =
        [from, to].map(|name| if name.contains(' ') { "\t" } else { "" });
    writeln!(out, "--- {from}{end_of_from}\n+++ {to}{end_of_to}")?;
    let (mut old_at, mut new_at) = (0, 0);
    for hunk in group_diff_ops(operations, CONTEXT_LINES) {
        if let Some(first) = hunk.first().filter(|first| first.tag() == DiffTag::Equal) {
            (old_at, new_at) = (first.old_range().start, first.new_range().start);
        }
        let old_count: usize = hunk.iter().map(|it| it.old_range().len()).sum();
        let new_count: usize = hunk.iter().map(|it| it.new_range().len()).sum();
        writeln!(out, "@@ -{} +{} @@", span(old_at, old_count), span(new_at, new_count))?;
        for (tag, old, new) in hunk.iter().map(DiffOp::as_tag_tuple) {
            let is_context = tag == DiffTag::Equal;
            write_lines(out, if is_context { b" " } else { b"-" }, &old_lines[old])?;
            write_lines(out, b"+", if is_context { &[] } else { &new_lines[new] })?;
        }
    }
    Ok(())
}

fn span(start: usize, count: usize) -> String {
    match count {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        _ => format!("{},{count}", start + 1),
    }
}

fn write_lines(out: &mut impl Write, sign: &[u8], lines: &[&[u8]]) -> io::Result<()> {
    lines.iter().try_for_each(|line| {
        let end: &[u8] =
            if line.ends_with(b"\n") { b"" } else { b"\n\\ No newline at end of file\n" };
        [sign, line, end].iter().try_for_each(|part| out.write_all(part))
    })
}

fn quote(prefix: &str, path: &str) -> String {
    let is_special = |letter: char| letter.is_ascii_control() || matches!(letter, '"' | '\\');
    if !path.contains(is_special) {
        return format!("{prefix}{path}");
    }
    let escape = |it: char| if is_special(it) { format!("\\{:03o}", it as u8) } else { it.into() };
    format!("\"{prefix}{}\"", path.chars().map(escape).collect::<String>())
}
