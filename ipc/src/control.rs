//! The control channel between the supervisor and a worker, which is the worker's standard input.
//!
//! After the exchange in [`crate::worker`], the supervisor sends [`Order`]s and the worker [`Report`]s.

use serde::{Deserialize, Serialize};

use crate::confine::Protection;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Answer with [`Report::Pong`], from the loop whose hanging would matter.
    Ping,
    /// To rpcd, before its first `Ping` and whenever it changes.
    Status(Status),
    /// The daemon is stopping: finish and exit.
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// The worker is confined and serving.
    Ready,
    Pong,
    /// Starting again cannot help. The daemon prints the reason and exits 1.
    Fatal(String),
    /// A client said `stop`. Heeded only in a daemon that serves nothing but the job socket.
    StopRequested,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub privsep: bool,
    /// False when commands run as root or as the daemon's own user.
    pub commands_confined: bool,
    pub workers: Vec<WorkerStatus>,
}

/// Of the last process that became ready.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub name: String,
    pub pid: u32,
    pub uid: u32,
    pub restarts: u32,
    pub protections: Vec<Protection>,
}
