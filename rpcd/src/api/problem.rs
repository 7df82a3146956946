//! The API's errors.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use ipc::{jobs, workspace};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::Cause;
use crate::lane::Stalled;

pub type Result<T> = std::result::Result<T, Problem>;

#[derive(Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub code: Code,
    /// The cause, for a person.
    pub message: String,
}

/// Stable: programs may branch on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Timeout,
    Conflict,
    TextNotFound,
    TextAmbiguous,
    JobRunning,
    JobEnded,
    NoStdin,
    StdinClosed,
    NoTerminal,
    LimitUnenforceable,
    OutputGone,
    CursorGone,
    PreconditionFailed,
    UnsupportedMediaType,
    RangeNotSatisfiable,
    Busy,
    Stopping,
    NoSpace,
    Internal,
}

impl Code {
    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidRequest => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Self::Conflict
            | Self::TextNotFound
            | Self::TextAmbiguous
            | Self::JobRunning
            | Self::JobEnded
            | Self::NoStdin
            | Self::StdinClosed
            | Self::NoTerminal
            | Self::LimitUnenforceable => StatusCode::CONFLICT,
            Self::OutputGone | Self::CursorGone => StatusCode::GONE,
            Self::PreconditionFailed => StatusCode::PRECONDITION_FAILED,
            Self::Timeout => StatusCode::REQUEST_TIMEOUT,
            Self::UnsupportedMediaType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::Busy | Self::Stopping => StatusCode::SERVICE_UNAVAILABLE,
            Self::RangeNotSatisfiable => StatusCode::RANGE_NOT_SATISFIABLE,
            Self::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl Problem {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::InvalidRequest, message)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        Cause::attach(&self.message, (self.code.status(), Json(&self)))
    }
}

impl From<Stalled> for Problem {
    fn from(stalled: Stalled) -> Self {
        Self::new(Code::Timeout, stalled)
    }
}

impl From<jobs::Error> for Problem {
    fn from(error: jobs::Error) -> Self {
        let code = match error {
            jobs::Error::Unknown => Code::NotFound,
            jobs::Error::Busy => Code::JobRunning,
            jobs::Error::Truncated => Code::OutputGone,
            jobs::Error::Ended => Code::JobEnded,
            jobs::Error::NoStdin => Code::NoStdin,
            jobs::Error::StdinClosed | jobs::Error::BrokenPipe => Code::StdinClosed,
            jobs::Error::NoTerminal => Code::NoTerminal,
            jobs::Error::Invalid(_) => Code::InvalidRequest,
            jobs::Error::Unenforceable(_) => Code::LimitUnenforceable,
            jobs::Error::Crowded(_) => Code::Busy,
            jobs::Error::NoSpace(_) => Code::NoSpace,
            jobs::Error::Failed(_) => Code::Internal,
        };
        Self::new(code, error)
    }
}

impl From<workspace::Error> for Problem {
    fn from(error: workspace::Error) -> Self {
        use workspace::ErrorKind::*;
        let code = match error.kind {
            Invalid => Code::InvalidRequest,
            NoSpace => Code::NoSpace,
            NotFound => Code::NotFound,
            Denied => Code::Forbidden,
            Conflict => Code::Conflict,
            PreconditionFailed => Code::PreconditionFailed,
            TextNotFound => Code::TextNotFound,
            TextAmbiguous => Code::TextAmbiguous,
            Busy => Code::Busy,
            Gone => Code::CursorGone,
            UnknownHash | MissingChunk | Failed => Code::Internal,
        };
        Self::new(code, error)
    }
}
