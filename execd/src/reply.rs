//! Answers a call with the type that it has declared. A caller that has left needs no answer.

use ipc::Channel;
use ipc::jobs::{Error, JobCall, Reply};

pub fn answer<C: JobCall>(call: &Channel, reply: Reply<C::Reply>) {
    let _ = call.send(&reply);
}

pub fn refuse(call: &Channel, error: Error) {
    let _ = ipc::call::refuse(call, &error);
}
