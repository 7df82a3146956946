//! A pack must read the same wherever it is cut, and its entries must survive being written again.

#![no_main]

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use ipc::workspace::{Cursor, Entry};
use rpcd::sync::pack::{PackReader, PackWriter, Record, opening};

libfuzzer_sys::fuzz_target!(|records: &[u8]| {
    unpack(records, 7);

    // Random bytes would hardly ever get past gzip's checksum.
    let mut gzip = GzEncoder::new(Vec::new(), Compression::none());
    gzip.write_all(records).unwrap();
    let pack = gzip.finish().unwrap();
    let (entries, cursor) = unpack(&pack, usize::MAX);
    assert_eq!(unpack(&pack, 1 + records.len() % 13), (entries.clone(), cursor));

    let mut writer = PackWriter::new("g".to_owned());
    entries.iter().for_each(|entry| writer.entry(entry.clone()));
    let again = [vec![opening()], writer.finish([0, 1, 2].map(Cursor::through))].concat().concat();
    assert_eq!(unpack(&again, usize::MAX), (entries, Some(Cursor::through(1))));
});

/// The entries up to the first fault, and the cursor if there is none.
fn unpack(pack: &[u8], piece_bytes: usize) -> (Vec<Entry>, Option<Cursor>) {
    let mut reader = PackReader::new("g".to_owned());
    let mut entries = Vec::new();
    for mut piece in pack.chunks(piece_bytes) {
        while let Some(record) = reader.read(&mut piece).transpose() {
            match record {
                Ok(Record::Entry(entry)) => entries.push(entry),
                Ok(Record::Object(_)) => {}
                Err(_) => return (entries, None),
            }
        }
    }
    (entries, reader.finish().ok().map(|(cursor, _)| cursor))
}
