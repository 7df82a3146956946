use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use ipc::workspace::{Change, Chunk, Cursor, Entry, Hash, Object};

use super::read::{LIMITS, Limits};
use super::*;
use crate::capnweb::Error;

fn entries() -> Vec<Entry> {
    let chunks = vec![Chunk { hash: Hash([1; 32]), size: 3 }];
    let changes = [
        Change::File { mode: 0o644, mtime_ms: -1, size: 3, chunks },
        Change::Dir { mode: 0o700, mtime_ms: 1 << 41 },
        Change::Symlink { target: "\"é\n".to_owned(), mtime_ms: 0 },
        Change::Delete { prior: Some(Hash([2; 32])) },
    ];
    let entry = |change| Entry { rev: (1 << 53) - 1, path: "/w/\u{1f600}".to_owned(), change };
    changes.map(entry).into()
}

fn sample() -> Vec<u8> {
    let mut pack = PackWriter::new("g".to_owned());
    for byte in [1, 1, 2] {
        pack.object(&Object { hash: Hash([byte; 32]), bytes: "abc".into() });
    }
    entries().into_iter().for_each(|entry| pack.entry(entry));
    [vec![opening()], pack.finish([1, 2, 3].map(Cursor::through))].concat().concat()
}

fn unpack(pack: &[u8], piece_bytes: usize, limits: Limits) -> Result<(Vec<Entry>, Cursor), Error> {
    let mut reader = PackReader::new("g".to_owned());
    reader.limits = limits;
    let mut entries = Vec::new();
    for mut piece in pack.chunks(piece_bytes) {
        while let Some(record) = reader.read(&mut piece)? {
            match record {
                Record::Entry(entry) => entries.push(entry),
                Record::Object(object) => assert_eq!(object.bytes.len(), 3),
            }
        }
    }
    Ok((entries, reader.finish()?.0))
}

fn refusal(pack: &[u8], limits: Limits) -> String {
    let error = unpack(pack, 4096, limits).unwrap_err();
    assert_eq!(error.code, Some("EPACK_PROTOCOL"));
    error.message
}

#[test]
fn reads_what_was_written_wherever_it_is_cut() {
    for piece_bytes in [1, 2, 7, 4096] {
        assert_eq!(unpack(&sample(), piece_bytes, LIMITS), Ok((entries(), Cursor::through(2))));
    }
}

#[test]
fn refuses_a_pack_that_is_short_long_or_fails_its_checksum() {
    let mut pack = sample();
    for length in 0..pack.len() {
        refusal(&pack[..length], LIMITS);
    }
    assert!(refusal(&[&pack[..], &[0]].concat(), LIMITS).contains("after its end"));
    let checksum = pack.len() - 8;
    pack[checksum] ^= 1;
    assert!(refusal(&pack, LIMITS).contains("bad gzip data"));
}

#[test]
fn names_the_limit_that_a_pack_passes() {
    for (limits, cause) in [
        (Limits { expanded_bytes: 200, ..LIMITS }, "more than 200 bytes when expanded"),
        (Limits { entry_bytes: 200, ..LIMITS }, "more than 200 bytes of entries"),
        (Limits { records: 3, ..LIMITS }, "more than 3 entries"),
        (Limits { records: 1, ..LIMITS }, "more than 1 objects"),
    ] {
        assert_eq!(refusal(&sample(), limits), format!("change pack: {cause}"));
    }
}

#[test]
fn refuses_an_oversized_record_by_its_frame_alone() {
    let header = br#"{"version":1,"generation":"g"}"#;
    for (tag, length) in [(OBJECT, 524_321u32), (ENTRY, (32 << 20) + 1), (FOOTER, 65_537)] {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        let first = [HEADER, 0, 0, 0, header.len() as u8];
        gzip.write_all(&[&first[..], header, &[tag], &length.to_be_bytes()].concat()).unwrap();
        assert!(refusal(&gzip.finish().unwrap(), LIMITS).contains(&format!("{length} bytes")));
    }
}

#[test]
fn refuses_endless_padding() {
    let empty_block = [0, 0, 0, 0xff, 0xff];
    let pack = [&sample()[..10], &empty_block.repeat(250_000)].concat();
    assert!(refusal(&pack, LIMITS).contains("larger compressed than expanded"));
}
