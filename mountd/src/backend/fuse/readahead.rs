//! Which kernels must not read ahead in the background.
//!
//! Without opens, they let a file be evicted while a read-ahead of it waits for its answer. Eviction
//! then waits too, and for ever if it runs in mountd because memory is short (CVE-2025-68821).
//! A read-ahead that the command itself waits for keeps the file open.

/// The fault came with Linux 6.9, but was also copied to older series, and by distributions whose
/// version numbers do not show it.
pub fn may_deadlock(release: &str) -> bool {
    let numbers: Vec<u32> = release.split(['.', '-', '+']).map_while(|n| n.parse().ok()).collect();
    numbers[..] < [6, 18, 3][..]
}

#[test]
fn only_mended_kernels_read_ahead_in_the_background() {
    for release in ["5.10.46", "6.8.0-1021-aws", "6.18.2+deb14-amd64", "6.18-rc7", "unknown"] {
        assert!(may_deadlock(release), "{release}");
    }
    for release in ["6.18.3", "6.18.44-1-lts", "6.19.0", "7.3.0+"] {
        assert!(!may_deadlock(release), "{release}");
    }
}
