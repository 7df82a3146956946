//! Numbers at the start of a file, which are overwritten in place and so never need more room.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Those past the end of the file are 0.
pub fn read<'a>(file: &File, words: impl Iterator<Item = &'a mut u64>) -> io::Result<()> {
    let words: Vec<_> = words.collect();
    let mut bytes = vec![[0; 8]; words.len()];
    file.read_at(bytes.as_flattened_mut(), 0)?;
    words.into_iter().zip(bytes).for_each(|(word, bytes)| *word = u64::from_le_bytes(bytes));
    Ok(())
}

pub fn write<'a>(file: &File, words: impl Iterator<Item = &'a mut u64>) -> io::Result<()> {
    let bytes: Vec<_> = words.map(|word| word.to_le_bytes()).collect();
    file.write_all_at(bytes.as_flattened(), 0)
}
