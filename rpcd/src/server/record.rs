//! Logs and counts each answer, by its status.

use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use parking_lot::Mutex;

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::http::Cause;

const LINES_PER_PERIOD: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);

/// What is kept of a request until its answer.
pub struct Asked {
    caller: Caller,
    method: Method,
    uri: Uri,
    at: Instant,
}

impl Asked {
    pub fn new(caller: Caller, request: &Request) -> Self {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        Self { caller, method, uri, at: Instant::now() }
    }
}

#[derive(Default)]
pub struct Record {
    refusals: Mutex<Throttle>,
    failures: Mutex<Throttle>,
}

impl Record {
    pub fn answer(&self, daemon: &Daemon, asked: Asked, answer: &Response) {
        let Asked { caller, method, uri, at } = asked;
        // Never the query, which may hold a token.
        let shown = |text: &str| match daemon.config.secret.as_deref() {
            Some(secret) => format!("{:.500}", text.replace(secret, "[secret]")),
            None => format!("{text:.500}"),
        };
        macro_rules! log {
            ($level:ident, $($rest:tt)*) => {
                tracing::$level!(
                    %caller,
                    method = shown(method.as_str()),
                    path = shown(uri.path()),
                    status = answer.status().as_u16(),
                    $($rest)*
                )
            };
        }
        log!(debug, wall_ms = at.elapsed().as_millis() as u64, "request");
        let cause = || Cause::of(answer).map(shown);
        if is_refusal(answer.status()) {
            daemon.counters.refused_requests.add(1);
            if let Some(unlogged) = self.refusals.lock().admit(Instant::now()) {
                // No warning: a host checks at each connect that it is refused without the secret.
                log!(info, cause = cause(), unlogged, "request refused");
            }
        } else if answer.status().is_server_error() {
            daemon.counters.failed_requests.add(1);
            if let Some(unlogged) = self.failures.lock().admit(Instant::now()) {
                log!(warn, cause = cause(), unlogged, "request failed");
            }
        }
    }

    /// An answer failed after its head had gone.
    pub fn cut(&self, daemon: &Daemon, caller: Caller, cause: &dyn std::error::Error) {
        daemon.counters.failed_requests.add(1);
        if let Some(unlogged) = self.failures.lock().admit(Instant::now()) {
            tracing::warn!(%caller, %cause, unlogged, "answer cut short");
        }
    }
}

fn is_refusal(status: StatusCode) -> bool {
    matches!(
        status,
        StatusCode::UNAUTHORIZED
            | StatusCode::FORBIDDEN
            | StatusCode::REQUEST_TIMEOUT
            | StatusCode::SERVICE_UNAVAILABLE
    )
}

#[derive(Default)]
struct Throttle {
    period_ends: Option<Instant>,
    logged: u32,
    unlogged: u64,
}

impl Throttle {
    /// If a line may be logged now: how many were left out before it, if any.
    fn admit(&mut self, now: Instant) -> Option<Option<u64>> {
        if self.period_ends.is_none_or(|end| end <= now) {
            (self.period_ends, self.logged) = (Some(now + PERIOD), 0);
        }
        if self.logged == LINES_PER_PERIOD {
            self.unlogged += 1;
            return None;
        }
        self.logged += 1;
        Some(Some(std::mem::take(&mut self.unlogged)).filter(|count| *count > 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_counts_those_left_out() {
        let (mut throttle, now) = (Throttle::default(), Instant::now());
        assert_eq!((0..100).filter_map(|_| throttle.admit(now)).collect::<Vec<_>>(), [None; 10]);
        assert_eq!(throttle.admit(now + PERIOD), Some(Some(90)));
        assert_eq!(throttle.admit(now + PERIOD), Some(None));
    }
}
