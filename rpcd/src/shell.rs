//! `root.shell`: commands over RPC.

use std::time::Duration;

use bytes::Bytes;
use ipc::jobs::{
    self, Dispose, Event, Interface, JobSpec, Origin, Position, Program, Signal, Stdin, Timeout,
};

use crate::capnweb::{Error, Fields, FromValue, Value};
use crate::jobs::{Follower, signal_number, timeout};
use crate::rpc::Peer;

const USUAL_TIMEOUT: Timeout = Timeout::Unset { usual: Some(Duration::from_secs(320)) };

pub async fn exec(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    peer.check_streams()?;
    let id: Option<String> = options.take("id")?;
    let id = id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
    let timeout_ms: Option<f64> = options.take("timeoutMs")?;
    let origin = Origin { interface: Interface::Rpc, caller: peer.caller().to_string() };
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
        timeout: timeout_ms.map_or(USUAL_TIMEOUT, |ms| Timeout::Own(timeout(ms))),
        ..JobSpec::new(id.clone(), origin, Program::Shell(options.take("source")?))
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
    match peer.daemon().jobs.ask(Signal { id: id.clone(), signal }).await {
        // The protocol makes this a success, and the host repeats a call that may have been lost.
        Ok(()) | Err(jobs::Error::Ended) => Ok(Value::Undefined),
        Err(error) => Err(rejection(&id, error)),
    }
}

pub async fn dispose_exec(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let id: String = options.take("id")?;
    // A host tidies up after `server &` with this, and expects the server to live on.
    let disposed = peer.daemon().jobs.ask(Dispose { id: id.clone(), spare_leftovers: true }).await;
    disposed.map(|()| Value::Undefined).map_err(|error| rejection(&id, error))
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
                    let code = exit.code().filter(|_| follower.info.pid.is_some());
                    ("exit", ("code", code.map_or(-1, i64::from).into()))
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
