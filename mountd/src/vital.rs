//! Threads without which the process is better replaced.

use std::io;

pub fn spawn_vital(
    name: &'static str,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let run = move || {
        if let Err(error) = work() {
            tracing::error!("the {name} thread failed: {error}");
            std::process::exit(1);
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
