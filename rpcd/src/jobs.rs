//! Calls to the job engine, for every front end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use ipc::AsyncChannel;
use ipc::jobs::{Error, Event, Info, JobSpec, Outcome, Position, Reply, Request, Update};
use ipc::link::{AsyncDialer, Dialer};
use serde::de::DeserializeOwned;

use crate::workspace::is_cut;

#[derive(Clone)]
pub struct Jobs(Arc<AsyncDialer>);

impl Jobs {
    pub fn new(dialer: Dialer) -> io::Result<Self> {
        Ok(Self(Arc::new(dialer.into_async()?)))
    }

    /// Makes a call, once, and reads its first answer.
    pub async fn open<T: DeserializeOwned>(&self, request: &Request) -> Reply<(T, AsyncChannel)> {
        let mut channel = self.0.call(request).await.map_err(lost)?;
        Ok((channel.recv::<Reply<T>>().await.map_err(lost)??, channel))
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Reply<T> {
        Ok(self.open(request).await?.0)
    }

    pub async fn list(&self) -> Reply<Vec<Info>> {
        let mut channel = self.0.call(&Request::List).await.map_err(lost)?;
        let mut jobs = Vec::new();
        while let Some(info) = channel.recv().await.map_err(lost)? {
            jobs.push(info);
        }
        Ok(jobs)
    }

    pub async fn start(&self, spec: JobSpec) -> Reply<Follower> {
        let (info, channel) = self.open(&Request::Start(Box::new(spec))).await?;
        Ok(Follower { jobs: self.clone(), info, channel, at: Position::After(0), resumed: false })
    }

    pub async fn follow(&self, id: String, from: Position) -> Reply<Follower> {
        let (info, channel): (Info, _) = self.open(&Request::Follow { id, from }).await?;
        let at = if let Position::Tail = from { Position::After(info.last_seq) } else { from };
        Ok(Follower { jobs: self.clone(), info, channel, at, resumed: false })
    }
}

/// A job's events, with none lost or repeated when the call is cut.
pub struct Follower {
    /// As it was when following began.
    pub info: Info,
    jobs: Jobs,
    channel: AsyncChannel,
    at: Position,
    /// Nothing has come since the call was last made again.
    resumed: bool,
}

impl Follower {
    /// The next event and its seq. Cancel-safe.
    pub async fn next(&mut self) -> Reply<Option<(u64, Event)>> {
        loop {
            match self.channel.recv().await {
                Ok(Update::Event { seq, event }) => {
                    (self.at, self.resumed) = (Position::After(seq), false);
                    return Ok(Some((seq, event)));
                }
                Ok(Update::End) => return Ok(None),
                Ok(Update::Failed(error)) => return Err(error),
                Err(error) if is_cut(&error) && !self.resumed => {
                    self.channel = self.jobs.follow(self.info.id.clone(), self.at).await?.channel;
                    self.resumed = true;
                }
                Err(error) => return Err(lost(error)),
            }
        }
    }
}

/// As a shell reports it, if the job ran and its end was seen.
pub fn exit_code(outcome: Outcome) -> Option<i32> {
    match outcome {
        Outcome::Exited(code) => Some(code),
        Outcome::Signalled(signal) => Some(128 + signal),
        Outcome::NotStarted(_) | Outcome::Lost => None,
    }
}

/// Zero or less is no timeout, and so is more than about thirty years.
pub fn timeout(milliseconds: f64) -> Option<Duration> {
    (milliseconds > 0.0 && milliseconds < 1e12).then(|| Duration::from_secs_f64(milliseconds / 1e3))
}

/// Takes `SIGTERM`, `TERM`, `term` or `15`.
pub fn signal_number(name: &str) -> Option<i32> {
    if let Ok(number) = name.parse() {
        return (1..=nix::libc::SIGRTMAX()).contains(&number).then_some(number);
    }
    let name = name.to_ascii_uppercase();
    let name = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name));
    name.parse::<nix::sys::signal::Signal>().ok().map(|signal| signal as i32)
}

pub fn lost(error: io::Error) -> Error {
    Error::Failed(match is_cut(&error) {
        true => "the job engine stopped during the call".to_owned(),
        false => format!("cannot call the job engine: {error}"),
    })
}
