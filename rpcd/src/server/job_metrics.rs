//! The lines about jobs on the metrics page.

use ipc::jobs::{Count, Figures, Info, Reason, Reply};

use crate::jobs::Jobs;

const LABEL: &str = r#"worker="execd""#;

pub async fn lines(jobs: &Jobs) -> Reply<String> {
    let (list, figures) = (jobs.list().await?, jobs.ask(Count).await?);
    let count = |wanted: fn(&&Info) -> bool| list.iter().filter(wanted).count() as u64;
    let mut text = String::new();
    for (name, figure) in [
        ("computerd_jobs_running", count(|job| job.exit.is_none())),
        ("computerd_jobs_with_leftovers", count(|job| !job.leftovers.is_empty())),
        ("computerd_job_log_bytes", figures.log_bytes),
    ] {
        text += &format!("# TYPE {name} gauge\n{name}{{{LABEL}}} {figure}\n");
    }

    let name = "computerd_jobs_ended_total";
    text += &format!("# TYPE {name} counter\n");
    for (reason, count) in Reason::ALL.into_iter().zip(figures.ended) {
        text += &format!("{name}{{{LABEL},reason=\"{reason}\"}} {count}\n");
    }

    let (name, all) = ("computerd_job_duration_seconds", figures.ended.iter().sum::<u64>());
    text += &format!("# TYPE {name} histogram\n");
    let bounds = Figures::WALL_BOUNDS_MS.map(|ms| (ms as f64 / 1e3).to_string());
    let buckets = bounds.into_iter().zip(figures.ended_within).chain([("+Inf".into(), all)]);
    for (bound, count) in buckets {
        text += &format!("{name}_bucket{{{LABEL},le=\"{bound}\"}} {count}\n");
    }
    text += &format!("{name}_sum{{{LABEL}}} {}\n", figures.wall_microseconds as f64 / 1e6);
    Ok(text + &format!("{name}_count{{{LABEL}}} {all}\n"))
}
