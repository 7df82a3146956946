//! What is logged, and where.

use std::path::PathBuf;

use clap::Args;

use super::line::{Format, Levels};
use crate::values::{Parsed, any_path};

#[derive(Args, Debug, Default)]
pub struct LogSettings {
    /// error, warn, info or debug, for all processes or for some, as in warn,rpcd=debug
    #[arg(long, env, value_name = "LEVELS", default_value = "info", value_parser = Levels::parse)]
    pub log_level: Levels,

    /// text or json
    #[arg(long, env, value_name = "FORMAT", default_value = "text", value_parser = log_format)]
    pub log_format: Format,

    /// A file that also gets every log line; reopened on SIGHUP
    #[arg(long, env, value_name = "FILE", value_parser = any_path)]
    pub log_file: Option<PathBuf>,

    /// A directory that also gets one log file for each process; reopened on SIGHUP
    #[arg(long, env, value_name = "DIR", value_parser = any_path)]
    pub log_dir: Option<PathBuf>,
}

fn log_format(text: &str) -> Parsed<Format> {
    match text.trim().to_lowercase().as_str() {
        "text" | "plain" | "pretty" | "console" => Ok(Format::Text),
        "json" => Ok(Format::Json),
        _ => Err("must be text or json"),
    }
}
