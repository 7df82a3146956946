//! The one way to read a size, a duration or a boolean that a person wrote.
//!
//! Letter case and surrounding white space never matter. An error completes "NAME …".

use std::time::Duration;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MILLISECOND: Duration = Duration::from_millis(1);
/// Longer than anything waits, and safe to add to the present.
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// Bytes, as in `4096`, `16M`, `16MiB` or `1.5 gb`. Every unit is a power of 1024.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    bytes.or(Err("must be a size such as 4096, 512M or 2G"))
}

/// As in `500ms`, `1.5s` or `1m30s`, rounded up to whole milliseconds. A number alone counts in `bare`.
pub fn duration(text: &str, bare: Duration) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase();
    let exact = match text.parse::<f64>() {
        Ok(count) => Duration::try_from_secs_f64(count * bare.as_secs_f64()).ok(),
        // The library wants a digit before the point.
        Err(_) if text.starts_with('.') => humantime::parse_duration(&format!("0{text}")).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    let exact = exact.ok_or("must be a time such as 500ms, 1.5s, 1m30s or 2h")?;
    Ok(Duration::from_millis(exact.min(MAX_DURATION).as_nanos().div_ceil(1_000_000) as u64))
}

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("must be 1 or 0 (or true or false, yes or no, on or off)"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in
            ["16777216", "16M", "16m", "16MiB", " 16 mb\r\n", "16Mi", "16384k", "16_777_216"]
        {
            assert_eq!(size(text), Ok(16 << 20), "{text:?}");
        }
        assert_eq!(["1.5KB", "2g", "1T", "7b"].map(size), [1536, 2 << 30, 1 << 40, 7].map(Ok));
        for bad in ["", "M", "-1", "1x", "inf", "1,5M", "1M1K", "99999999999T"] {
            assert!(size(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn durations() {
        let read = |text| duration(text, SECOND).map(|time| time.as_millis());
        for text in ["90", "90.0", "1m30s", "1m 30s", "1.5m", "1.5 M", " 90 seconds\n", "90000MS"] {
            assert_eq!(read(text), Ok(90_000), "{text:?}");
        }
        assert_eq!(["0", "0.0001", ".5s", "2h"].map(read), [0, 1, 500, 7_200_000].map(Ok));
        assert_eq!(duration("1500", MILLISECOND), duration("1.5s", MILLISECOND));
        assert_eq!(duration(&u64::MAX.to_string(), MILLISECOND), Ok(MAX_DURATION));
        for bad in ["", "s", "-1", "-1s", "1x", "inf", "nan", "1m30", "1,5s"] {
            assert!(read(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn booleans() {
        assert_eq!(["1", "True", " YES ", "on"].map(boolean), [Ok(true); 4]);
        assert_eq!(["0", "FALSE", "no", "Off\r"].map(boolean), [Ok(false); 4]);
        assert!(boolean("").is_err() && boolean("2").is_err());
    }
}
