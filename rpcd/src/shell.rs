//! `root.shell`: commands over RPC.

use bytes::Bytes;
use ipc::jobs::{self, Event, JobSpec, Position, Program, Request, Stdin};

use crate::capnweb::{Error, Fields, FromValue, Value};
use crate::jobs::{Follower, exit_code, signal_number, timeout};
use crate::rpc::Peer;

const DEFAULT_TIMEOUT_MS: f64 = 320_000.0;

pub async fn exec(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    peer.check_streams()?;
    let id: Option<String> = options.take("id")?;
    let id = id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
    let timeout_ms = options.take::<Option<f64>>("timeoutMs")?.unwrap_or(DEFAULT_TIMEOUT_MS);
    let mut env = Vec::new();
    for (name, value) in options.take::<Option<Fields>>("env")?.unwrap_or_default().into_members() {
        if let Some(value) = FromValue::named(&format!("env.{name:.200}"), value)? {
            env.push((name, value));
        }
    }
    let spec = JobSpec {
        cwd: options.take("cwd")?,
        env,
        stdin: options.take::<Option<Bytes>>("stdin")?.map_or(Stdin::Null, Stdin::Bytes),
        timeout: timeout(timeout_ms),
        ..JobSpec::new(id.clone(), Program::Shell(options.take("source")?))
    };
    let follower = peer.daemon().jobs.start(spec).await;
    Ok(handle(peer, follower.map_err(|error| rejection(&id, error))?))
}

pub async fn get_exec(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let id: String = options.take("id")?;
    peer.check_streams()?;
    let from = match options.take("after")? {
        Value::String(word) if word == "tail" => Position::Tail,
        after => Position::After(Option::named("after", after)?.unwrap_or(0)),
    };
    let follower = peer.daemon().jobs.follow(id.clone(), from).await;
    Ok(handle(peer, follower.map_err(|error| rejection(&id, error))?))
}

pub async fn kill_exec(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let id: String = options.take("id")?;
    let name: Option<String> = options.take("signal")?;
    let name = name.as_deref().unwrap_or("SIGTERM");
    let unknown = || Error::coded("EINVAL", format_args!("'{name:.40}' is not a signal"));
    let signal = signal_number(name).ok_or_else(unknown)?;
    order(peer, &id, Request::Signal { id: id.clone(), signal, after_end: false }).await
}

pub async fn dispose_exec(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let id: String = options.take("id")?;
    order(peer, &id, Request::Dispose { id: id.clone() }).await
}

async fn order(peer: &Peer, id: &str, request: Request) -> Result<Value, Error> {
    peer.daemon().jobs.ask::<()>(&request).await.map_err(|error| rejection(id, error))?;
    Ok(Value::Undefined)
}

fn handle(peer: &Peer, mut follower: Follower) -> Value {
    let id = follower.info.id.clone();
    let named = ("id", id.as_str().into());
    let events = peer.stream(|writer| async move {
        while let Some((seq, event)) = follower.next().await.map_err(|e| rejection(&id, e))? {
            let (name, detail) = match event {
                Event::Stdout(bytes) => ("stdout", ("value", bytes.into())),
                Event::Stderr(bytes) => ("stderr", ("value", bytes.into())),
                Event::Exit(exit) => {
                    ("exit", ("code", exit_code(exit.outcome).map_or(-1, i64::from).into()))
                }
            };
            let (id, seq) = (("id", id.as_str().into()), ("seq", seq.into()));
            writer.write(Value::object([id, seq, ("name", name.into()), detail])).await;
        }
        Ok(())
    });
    Value::object([named, ("events", events)])
}

fn rejection(id: &str, error: jobs::Error) -> Error {
    let id = format_args!("{id:.*}", jobs::MAX_NAME_BYTES);
    let error = match error {
        jobs::Error::Unknown => Error::coded("ENOENT", format!("no exec record for id {id}")),
        jobs::Error::Busy => Error::coded("EEXEC_BUSY", format!("exec id {id} is already running")),
        jobs::Error::Truncated => {
            Error::coded("ELOG_TRUNCATED", format!("log for exec {id} has been evicted"))
        }
        jobs::Error::Invalid(cause) => Error::coded("EINVAL", cause),
        other => Error::new(other),
    };
    Error { name: "ExecError", ..error }
}
