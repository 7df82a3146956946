//! Threads without which the process is better replaced.

use std::io;

pub fn spawn_vital(
    name: &'static str,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let run = move || work().unwrap_or_else(|error| give_up(name, &error));
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}

pub fn give_up(thread: &str, error: &io::Error) -> ! {
    tracing::error!("the {thread} thread failed: {error}");
    std::process::exit(1)
}
