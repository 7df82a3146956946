//! `computerd generate`: man pages and shell completions, from the definition behind `--help`.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Command, Subcommand};
use clap_complete::Shell;

#[derive(Subcommand)]
pub enum Generate {
    /// Write a man page for the daemon and one for each command
    Man {
        /// Where the pages go; created if missing
        directory: PathBuf,
    },
    /// Print a completion script
    Completions { shell: Shell },
}

impl Generate {
    pub fn run(self, mut cli: Command) -> anyhow::Result<()> {
        match self {
            Self::Man { directory } => std::fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(cli, &directory))
                .with_context(|| format!("cannot write to {directory:?}")),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut cli, "computerd", &mut script);
                Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
            }
        }
    }
}
