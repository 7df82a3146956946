//! One binary: the daemon, its workers, and the commands that talk to it.

mod client;
mod cp;
mod exec;
mod generate;
mod job;
mod logs;
mod mcp;
mod ports;
mod printer;
mod ps;
mod relay;
mod signals;
mod snapshots;
mod status;
mod terminal;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use ipc::config::Config;
use ipc::worker::Role;
use supervisor::settings::{self, Settings};

/// The daemon inside an agent's sandbox
///
/// It serves a workspace over FUSE, syncs it with a host, and runs the host's commands. Without a
/// command, computerd runs the daemon.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, after_help = OTHER_VARIABLES)]
struct Cli {
    #[command(flatten)]
    settings: Settings,

    #[command(subcommand)]
    command: Option<Command>,
}

const OTHER_VARIABLES: &str = "\
A flag wins over its variable, and an empty variable counts as unset. Two settings have no flag:
  RPC_CLIENT_SECRET  The bearer secret that every request but /health must carry
  COMPUTER_VAR_NAME  Given to every command as NAME";

#[derive(Parser)]
#[command(name = "computerd")]
enum Command {
    /// Run a command in the workspace, passing on its input, output, signals and exit status
    Exec(Box<exec::Exec>),
    /// Join a job, from the start of its log
    Attach(exec::Attach),
    /// Print a job's output so far, both streams in the order they were written
    Logs(logs::Logs),
    /// List jobs
    Ps(ps::Ps),
    /// Signal every process of a job
    Kill(ps::Kill),
    /// List the ports that jobs listen on, or wait for one
    Ports(ports::Ports),
    /// Pass local connections on to a port in the sandbox
    Forward(ports::Forward),
    /// Copy files and directories into or out of the workspace
    Cp(cp::Cp),
    /// Take, list and delete snapshots of the workspace
    #[command(subcommand)]
    Snapshot(snapshots::Snapshots),
    /// Show what changed since a snapshot, between two, or in a job
    Diff(snapshots::Diff),
    /// Put the workspace, or some paths, back as they are in a snapshot
    Restore(snapshots::Restore),
    /// Revert what an undoable job changed
    Undo(snapshots::Undo),
    /// Serve the workspace and its commands to an MCP client, on stdin and stdout
    Mcp(mcp::Mcp),
    /// Show the backend, the workers, their protections, jobs and unsynced changes
    Status(status::Status),
    /// Exit 0 if the daemon answers, and 1 if not
    Health(status::Health),
    /// Try the settings, users, FUSE and kernel features without starting the daemon
    Check(Box<Settings>),
    /// Generate man pages or shell completions
    #[command(subcommand)]
    Generate(generate::Generate),
    Job(job::Launcher),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Exec(exec) => Ok(exec.run()),
            Self::Attach(attach) => Ok(attach.run()),
            Self::Logs(logs) => logs.run(),
            Self::Ps(ps) => ps.run(),
            Self::Kill(kill) => kill.run(),
            Self::Ports(ports) => ports.run(),
            Self::Forward(forward) => forward.run(),
            Self::Cp(cp) => cp.run(),
            Self::Snapshot(snapshot) => snapshot.run(),
            Self::Diff(diff) => diff.run(),
            Self::Restore(restore) => restore.run(),
            Self::Undo(undo) => undo.run(),
            Self::Mcp(mcp) => mcp.run(),
            Self::Status(status) => status.run(),
            Self::Health(health) => health.run(),
            Self::Job(launcher) => launcher.run(),
            Self::Check(settings) => Ok(supervisor::check::run(&settings)),
            Self::Generate(what) => what.run(Cli::command()).map(|()| ExitCode::SUCCESS),
        }
    }
}

fn main() -> ExitCode {
    if let Some(role) = Role::of_this_process() {
        return ipc::worker::main(role, |config, control| match config {
            Config::Mountd(config) => mountd::run(config, control),
            Config::Execd(config) => execd::run(config, control),
            Config::Rpcd(config) => rpcd::run(config, control),
            Config::JobRpcd { socket, execd } => rpcd::run_job_socket(socket, execd, control),
        });
    }
    if std::env::args_os().next().is_some_and(|title| title == supervisor::job_only::TITLE) {
        return supervisor::job_only::run();
    }
    ipc::allocator::keep_chunk_buffers();
    // A command is parsed alone, so that the daemon's variables cannot get in its way.
    let mut words: Vec<_> = std::env::args_os().collect();
    let first = &*words.get(1).and_then(|word| word.to_str()).unwrap_or("help").to_owned();
    if first == "help" || first.starts_with('-') {
        return supervisor::run(&parse::<Cli>(words, 1).settings);
    }
    let misuse = if matches!(first, "exec" | "attach") { exec::OWN_FAILURE } else { 1 };
    if first == "kill"
        && let Some(word) = words.get_mut(2)
    {
        ps::spell_out_signal(word);
    }
    // Describing the other commands would take a tenth of the launcher's time.
    let command = match first {
        "job" => Command::Job(parse(words.split_off(1), misuse)),
        _ => parse(words, misuse),
    };
    command.run().unwrap_or_else(|error| {
        eprintln!("computerd: {error:#}");
        ExitCode::FAILURE
    })
}

/// Exits after printing help or the version, or an error with the status `misuse`.
fn parse<T: CommandFactory + FromArgMatches>(words: Vec<OsString>, misuse: u8) -> T {
    let matches = settings::ignore_blank_variables(T::command()).try_get_matches_from(words);
    matches.and_then(|matches| T::from_arg_matches(&matches)).unwrap_or_else(|error| {
        match settings::explain(&error, &T::command()) {
            Some(explanation) => eprintln!("computerd: {explanation}"),
            None => drop(error.print()),
        }
        std::process::exit(if error.use_stderr() { misuse.into() } else { 0 })
    })
}
