//! Reads the kinds of value that several settings have. An error completes "NAME …".

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use ipc::units;

pub type Parsed<T> = Result<T, &'static str>;

pub fn port(text: &str) -> Parsed<u16> {
    text.trim().parse().or(Err("must be an integer from 0 to 65535"))
}

pub fn positive_size(text: &str) -> Parsed<u64> {
    Some(units::size(text)?).filter(|&bytes| bytes > 0).ok_or("must be positive")
}

/// Every setting that is a time counts in milliseconds, as its name says.
pub fn time(text: &str) -> Parsed<Duration> {
    units::duration(text, units::MILLISECOND)
}

pub fn positive_time(text: &str) -> Parsed<Duration> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or("must be positive")
}

pub fn address(text: &str) -> Parsed<IpAddr> {
    match text.trim().trim_start_matches('[').trim_end_matches(']') {
        name if name.eq_ignore_ascii_case("localhost") => Ok(Ipv4Addr::LOCALHOST.into()),
        number => number.parse().or(Err("must be an IP address without a port, such as 0.0.0.0")),
    }
}

/// A relative path starts from the current directory.
pub fn any_path(text: &str) -> Parsed<PathBuf> {
    match text.trim().chars().next() {
        Some('~' | '$' | '%') => Err("no shell has expanded it; write the path out in full"),
        Some('"' | '\'') => Err("no shell has removed its quotes; write the path without them"),
        _ => std::path::absolute(text.trim()).or(Err("must be a path")),
    }
}

pub fn absolute_path(text: &str) -> Parsed<PathBuf> {
    any_path(text)?;
    Some(PathBuf::from(text.trim())).filter(|p| p.is_absolute()).ok_or("must be an absolute path")
}
