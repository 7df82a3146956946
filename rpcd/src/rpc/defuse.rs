//! Keeps the host from misreading an error.

use crate::capnweb::Error;

/// The host takes an error whose message holds one of these for a dead connection.
const TRANSPORT_PHRASES: [&str; 11] = [
    "connection refused",
    "econnrefused",
    "econnreset",
    "network is unreachable",
    "socket hang up",
    "websocket closed",
    "websocket is not open",
    "container exited",
    "rpc was canceled",
    "rpc session was shut down",
    "rpc stub after it has been disposed",
];

/// A path or an id may hold such a phrase. An invisible word joiner breaks it up.
pub fn defuse(mut error: Error) -> Error {
    let lower = error.message.to_ascii_lowercase();
    let found = TRANSPORT_PHRASES.iter().flat_map(|phrase| lower.match_indices(phrase));
    let starts: rustc_hash::FxHashSet<_> = found.map(|(start, _)| start).collect();
    let letters = error.message.char_indices().flat_map(|(at, letter)| {
        std::iter::once(letter).chain(starts.contains(&at).then_some('\u{2060}'))
    });
    error.message = letters.collect();
    error
}
