//! What all tools share: their descriptions, their arguments and their failures.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::handler::server::common::schema_for_input;
use rmcp::model::ToolAnnotations;
use rpcd::api::{Code, Problem};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::Client;

/// About the most that one answer takes of a model's context.
pub const ANSWER_BYTES: usize = 40_000;

pub struct Session {
    pub client: Client,
    /// How much of each running job's stdout and stderr has been shown.
    pub shown: Mutex<HashMap<String, [u64; 2]>>,
}

impl Session {
    pub fn new(client: Client) -> Self {
        Self { client, shown: Mutex::default() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    Adds,
    Changes,
    /// Anything that a command can do, on the network too.
    Runs,
}

/// Text for a model.
pub type Answer = anyhow::Result<String>;
type Run = dyn Fn(Arc<Session>, Value) -> BoxFuture<'static, Answer> + Send + Sync;

pub struct Tool {
    pub description: rmcp::model::Tool,
    run: Box<Run>,
    advise: fn(Code) -> &'static str,
}

impl Tool {
    pub fn new<A, F>(
        name: &'static str,
        effect: Effect,
        purpose: &'static str,
        run: fn(Arc<Session>, A) -> F,
    ) -> Self
    where
        A: JsonSchema + DeserializeOwned + Send + 'static,
        F: Future<Output = Answer> + Send + 'static,
    {
        let annotations = ToolAnnotations::new()
            .read_only(effect == Effect::Reads)
            .destructive(matches!(effect, Effect::Changes | Effect::Runs))
            .open_world(effect == Effect::Runs);
        let schema = schema_for_input::<A>().expect("arguments are a struct");
        let run = move |session, arguments| -> BoxFuture<'static, Answer> {
            Box::pin(async move {
                let arguments = serde_path_to_error::deserialize(arguments);
                run(session, arguments.map_err(Problem::invalid)?).await
            })
        };
        Self {
            description: rmcp::model::Tool::new(name, purpose, schema)
                .with_annotations(annotations),
            run: Box::new(run),
            advise: |_| "",
        }
    }

    /// `advise` says what to do after a refusal, or nothing.
    pub fn advising(self, advise: fn(Code) -> &'static str) -> Self {
        Self { advise, ..self }
    }

    pub async fn call(&self, session: Arc<Session>, arguments: Value) -> Result<String, String> {
        (self.run)(session, arguments).await.map_err(|error| {
            let code = error.downcast_ref::<Problem>().map(|problem| problem.code);
            let advice = match (code.map_or("", self.advise), code) {
                ("", Some(Code::InvalidRequest)) => "Correct the arguments, and call it again.",
                ("", Some(Code::Busy | Code::Stopping)) => "Try again in a few seconds.",
                ("", Some(Code::NoSpace)) => "Free space: use exec with undoable=false.",
                ("", _) => "Look at what took effect before you try again. If it fails again, tell the user.",
                (advice, _) => advice,
            };
            format!("{:.4000}\n{advice}", format!("{error:#}"))
        })
    }
}

/// For a path's segment or a query's value.
pub fn escaped(text: &str) -> impl Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

/// `&name=value` for each value.
pub fn parameter(name: &str, values: impl IntoIterator<Item = impl Display>) -> String {
    values.into_iter().map(|value| format!("&{name}={}", escaped(&value.to_string()))).collect()
}

/// As many of `pieces` as fit in an answer, at least one, and their number.
pub fn fitting(pieces: impl IntoIterator<Item = String>) -> (String, usize) {
    let (mut text, mut count) = (String::new(), 0);
    for piece in pieces {
        if count > 0 && text.len() + piece.len() > ANSWER_BYTES {
            break;
        }
        text += &piece[..piece.floor_char_boundary(ANSWER_BYTES)];
        count += 1;
    }
    (text, count)
}
