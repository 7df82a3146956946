//! Has mountd take the snapshots at an undoable job's start and end.

use std::io;
use std::time::UNIX_EPOCH;

use ipc::call::Call;
use ipc::config::ExecdConfig;
use ipc::jobs::{Error, Reply};
use ipc::link::Dialer;
use ipc::snapshots::{BeginRun, CancelRun, EndRun, JobChanges, Run, RunRequest};
use ipc::workspace::{self, ErrorKind};

use crate::record::Header;
use crate::registry::Registry;

/// A call that mountd's death cuts short waits for its successor.
const MAX_ATTEMPTS: u32 = 8;
/// These keep the result within a record's header.
const MAX_REASON_BYTES: usize = 250;
const MAX_NAMED_JOBS: usize = 20;

pub enum Undo<'a> {
    Unasked,
    Begun(Begun<'a>),
    /// With the reason. The job runs all the same, as it may be the one that frees space.
    Failed(String),
}

pub struct Begun<'a> {
    mountd: &'a Dialer,
    run: Run,
    /// How many jobs had ended by then.
    ended: u64,
}

impl<'a> Undo<'a> {
    /// `asked` is the job's own wish, if it has one.
    pub fn begin(
        config: &'a ExecdConfig,
        registry: &Registry<'_>,
        header: &Header,
        asked: Option<bool>,
    ) -> Reply<Self> {
        let Some(mountd) = config.mountd.as_ref().filter(|_| asked.unwrap_or(config.undoable))
        else {
            let refusal = || {
                Error::Invalid(
                    "commands do not run in a workspace here, so none is undoable".into(),
                )
            };
            return if asked == Some(true) { Err(refusal()) } else { Ok(Self::Unasked) };
        };
        let token =
            header.started_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
        let (run, ended) = (Run { job: header.id.clone(), token }, count_ended(registry));
        match ask(mountd, BeginRun(run.clone())) {
            Ok(()) => Ok(Self::Begun(Begun { mountd, run, ended })),
            Err(error) if asked.is_none() => Ok(Self::Failed(error.message)),
            Err(error) => {
                let message =
                    format!("the job was not started, as it would not be undoable: {error}");
                Err(if error.kind == ErrorKind::NoSpace {
                    Error::NoSpace(message)
                } else {
                    Error::Failed(message)
                })
            }
        }
    }

    pub fn has_begun(&self) -> bool {
        matches!(self, Self::Begun(_))
    }

    pub fn cancel(&self) {
        if let Self::Begun(Begun { mountd, run, .. }) = self {
            // Else a snapshot is left over, which goes when room is needed.
            let _ = ask(mountd, CancelRun(run.clone()));
        }
    }

    pub fn end(
        &self,
        registry: &Registry<'_>,
        header: &Header,
        is_stopping: bool,
    ) -> Option<JobChanges> {
        let reason = match self {
            Self::Unasked => return None,
            Self::Failed(reason) => reason.clone(),
            Self::Begun(begun) => match begun.end(registry, header, is_stopping) {
                Ok(changes) => return Some(changes),
                Err(error) => error.message,
            },
        };
        tracing::warn!(id = header.id, "the job cannot be undone: {reason}");
        let reason = reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].to_owned();
        Some(JobChanges { not_undoable: Some(reason), ..JobChanges::default() })
    }
}

impl Begun<'_> {
    fn end(
        &self,
        registry: &Registry<'_>,
        header: &Header,
        is_stopping: bool,
    ) -> workspace::Reply<JobChanges> {
        let end = |others| ask(self.mountd, EndRun { run: self.run.clone(), others, is_stopping });
        let changes = end(Vec::new())?;
        // Looking through the other jobs is the dearest part, and only changes can be theirs.
        let others = if changes.count == 0 { Vec::new() } else { self.others(registry, header) };
        if others.is_empty() { Ok(changes) } else { end(others) }
    }

    /// The jobs that ran at some time since this one's start.
    fn others(&self, registry: &Registry<'_>, own: &Header) -> Vec<String> {
        let mut forgotten = count_ended(registry).saturating_sub(self.ended);
        let all = registry.all().into_iter().flatten().flatten().map(|(record, _)| record.header);
        let overlaps = |other: &Header| {
            other.id != own.id && other.ended_at.is_none_or(|end| end >= own.started_at)
        };
        let (mut names, mut unnamed) = (Vec::new(), 0);
        for other in all.filter(overlaps) {
            forgotten = forgotten.saturating_sub(other.ended_at.is_some().into());
            match names.len() < MAX_NAMED_JOBS {
                true => names.push(format!("job {:.64}", other.id)),
                false => unnamed += 1,
            }
        }
        names.extend(
            (unnamed + forgotten > 0).then(|| format!("other jobs ({})", unnamed + forgotten)),
        );
        names
    }
}

fn count_ended(registry: &Registry<'_>) -> u64 {
    registry.figures().map_or(0, |figures| figures.ended.iter().sum())
}

fn ask<C: Call<Request = RunRequest, Error = workspace::Error>>(
    mountd: &Dialer,
    call: C,
) -> workspace::Reply<C::Reply> {
    let (request, mut attempts) = (call.into(), 1);
    loop {
        let answer: io::Result<workspace::Reply<_>> =
            mountd.call(&request).and_then(|mut it| it.recv());
        match answer {
            Ok(reply) => return reply,
            Err(_) if attempts < MAX_ATTEMPTS => attempts += 1,
            Err(error) => {
                let message = format!("cannot call mountd: {error}");
                return Err(workspace::Error { kind: ErrorKind::Failed, message, path: None });
            }
        }
    }
}
