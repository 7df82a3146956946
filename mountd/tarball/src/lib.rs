//! Tar streams, as both the daemon and its command line write and read them. Nothing here touches
//! a file.

#![forbid(unsafe_code)]

mod entry;
mod read;
mod write;

pub use self::entry::{Entry, Kind};
pub use self::read::read;
pub use self::write::Writer;

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn entry(path: &str, kind: Kind, mtime_ms: i64) -> Entry {
        Entry { path: path.into(), kind, mode: 0o750, mtime_ms }
    }

    fn pack(entries: &[Entry]) -> Vec<u8> {
        let mut writer = Writer::new(Vec::new());
        entries.iter().for_each(|entry| writer.add(entry, io::repeat(b'x')).unwrap());
        writer.finish().unwrap()
    }

    fn unpack(bytes: &[u8]) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        read(bytes, |entry, _| {
            entries.push(entry);
            Ok(())
        })
        .map(|()| entries)
    }

    #[test]
    fn entries_come_back_as_they_were() {
        let long = "é\n/".repeat(900) + "end";
        let entries = [
            entry("", Kind::Dir, 1_700_000_000_007),
            entry(&long, Kind::File { size: 513 }, -1500),
            entry(&"n".repeat(100), Kind::Symlink { target: long.clone().into() }, 0),
            entry("link", Kind::Symlink { target: "./a//b/".into() }, -2000),
        ];
        assert_eq!(unpack(&pack(&entries)).unwrap(), entries);
    }

    #[test]
    fn a_stream_that_is_cut_anywhere_is_refused() {
        let bytes = pack(&[entry("a", Kind::File { size: 600 }, 1), entry("b", Kind::Dir, 0)]);
        for length in 0..bytes.len() - 512 {
            let error = unpack(&bytes[..length]).unwrap_err();
            assert!(error.to_string().contains("cut short"), "{length}: {error}");
        }
    }

    #[test]
    fn paths_that_lead_outside_and_huge_headers_are_refused() {
        for path in ["/etc/passwd", "../x", "a/../../x", &"n".repeat(2 << 20)] {
            let error = unpack(&pack(&[entry(path, Kind::Dir, 0)])).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
        assert_eq!(unpack(&pack(&[entry("./a//b/", Kind::Dir, 0)])).unwrap()[0].path, b"a/b");
    }

    #[test]
    fn a_file_that_has_shrunk_is_an_error() {
        let file = entry("a", Kind::File { size: 4 }, 0);
        assert!(Writer::new(Vec::new()).add(&file, &b"abc"[..]).is_err());
    }
}
