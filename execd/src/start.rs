//! From a job's description to its record and its first process.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use ipc::Channel;
use ipc::jobs::{Error, JobSpec, MAX_NAME_BYTES, Outcome, Program, Reply, Stdin, Timeout};

use crate::audit;
use crate::cgroup::Cgroup;
use crate::input::{self, Input};
use crate::job::{Job, Tools};
use crate::launch::Ends;
use crate::log::Cap;
use crate::output::Output;
use crate::processes::Processes;
use crate::record::Header;
use crate::reply::refuse;
use crate::strays::Mark;
use crate::undo::Undo;

/// Of each text in a record's header.
const SUMMARY_BYTES: usize = 1024;
const MAX_RETENTION: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Starts the job, with `call` as its first follower. `None` if the call was refused.
pub fn start<'a>(tools: &'a Tools<'a>, spec: JobSpec, call: Channel) -> Option<Job<'a>> {
    let config = tools.config;
    let reserved = header(tools, &spec).and_then(|mut header| {
        let cgroup = Cgroup::create(config, spec.limits)?;
        let undo = Undo::begin(config, &tools.registry, &header, spec.undoable)?;
        header.is_undoable = undo.has_begun();
        let claimed =
            tools.registry.claim(header).map_err(failed).and_then(|it| it.ok_or(Error::Busy));
        Ok((cgroup, claimed.inspect_err(|_| undo.cancel())?, undo))
    });
    let (cgroup, (mut record, door), undo) = reserved.map_err(|error| refuse(&call, error)).ok()?;

    let started = Instant::now();
    let launched = tools.launcher.launch(&spec, record.header.mark, cgroup.as_ref());
    let (leader, ends, failure) = match launched {
        Ok((pid, ends)) => (Ok(pid), ends, None),
        Err(failure) => {
            (Err(Outcome::NotStarted(failure.errno as i32)), Ends::default(), Some(failure))
        }
    };
    record.header.pid = leader.ok().map(|pid| pid.as_raw() as u32);
    if failure.as_ref().is_some_and(|failure| failure.is_about_cwd) && !spec.retention.without_cwd {
        record.header.retention = Duration::ZERO;
    }
    let timeout = match spec.timeout {
        Timeout::Own(timeout) => timeout,
        Timeout::Unset { usual } => config.default_timeout.or(usual),
    };
    let mut job = Job {
        tools,
        record,
        door,
        undo,
        processes: Processes::new(leader, cgroup, started, timeout, spec.grace),
        input: Input::new(ends.input, spec.stdin),
        outputs: ends.outputs.map(|source| Output::new(source, spec.text)),
        until_outputs_close: spec.until_outputs_close,
        followers: Default::default(),
        daemon_is_stopping: false,
        record_has_failed: false,
    };
    job.begin(call, failure.map(|failure| failure.reason));
    audit::started(&job.record.header, config.log_commands.then_some(&spec.program));
    Some(job)
}

fn header(tools: &Tools<'_>, spec: &JobSpec) -> Reply<Header> {
    if spec.id.len().max(spec.label.as_ref().map_or(0, String::len)) > MAX_NAME_BYTES {
        return Err(Error::Invalid(format!("an id may have at most {MAX_NAME_BYTES} bytes")));
    }
    if spec.id.is_empty() {
        return Err(Error::Invalid("an id may not be empty".into()));
    }
    let (config, own_cap) = (tools.config, spec.retention.bytes_per_stream);
    let mut origin = spec.origin.clone();
    origin.caller = cut(&origin.caller, SUMMARY_BYTES);
    Ok(Header {
        id: spec.id.clone(),
        label: spec.label.clone(),
        origin,
        program: summarise(&spec.program),
        executable: cut(&tools.launcher.executable(spec).to_string_lossy(), SUMMARY_BYTES),
        directory: cut(&tools.launcher.directory(spec).to_string_lossy(), SUMMARY_BYTES),
        pid: None,
        started_at: SystemTime::now(),
        terminal: matches!(spec.stdin, Stdin::Terminal(_)),
        stdin: input::first_state(&spec.stdin),
        cap: Cap::new(own_cap.unwrap_or(config.log_max_bytes), own_cap.is_some()),
        mark: Mark::new().map_err(failed)?,
        retention: spec.retention.after_end.unwrap_or(config.retention).min(MAX_RETENTION),
        is_undoable: false,
        exit: None,
        ended_at: None,
        is_held: true,
    })
}

fn summarise(program: &Program) -> Program {
    let mut room = SUMMARY_BYTES;
    let mut fit = |text: &String| {
        let kept = (room > 0).then(|| cut(text, room));
        room = room.saturating_sub(text.len() + 1);
        kept
    };
    match program {
        Program::Shell(source) => Program::Shell(fit(source).unwrap_or_default()),
        Program::Argv(words) => Program::Argv(words.iter().map_while(fit).collect()),
    }
}

fn cut(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].to_owned()
}

fn failed(error: io::Error) -> Error {
    let cause = format!("cannot record the job: {error}");
    match error.kind() {
        io::ErrorKind::ResourceBusy => Error::Crowded(cause),
        _ => Error::Failed(cause),
    }
}
