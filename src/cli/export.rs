//! `collbench export`: sends a stored run to Prometheus, an OTLP collector or Perfetto.

use std::path::{Path, PathBuf};
use std::time::Duration;

use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use collbench_export::{Destinations, Gateway, Replay, write_perfetto};
use collbench_run::Run;
use serde_json::{Map, Value, json};

use super::{Verdict, open_run, print, tell};

pub const EXAMPLES: &str = "Examples:
  collbench export results/first --listen 127.0.0.1:9464
  collbench export results/first --push http://127.0.0.1:9091 --otlp http://127.0.0.1:4318
  collbench export results/first --push http://127.0.0.1:9091 --delete
  collbench export results/first --perfetto first.json --cell 7";

#[derive(clap::Args)]
pub struct ExportFlags {
    /// A run folder, a results.csv, an nccl-tests log or a folder of logs
    run: PathBuf,
    /// Serve the metrics at PORT, on loopback, or at HOST:PORT, until interrupted
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Stop serving after this long
    #[arg(long, value_name = "TIME", requires = "listen", value_parser = humantime::parse_duration)]
    linger: Option<Duration>,
    /// Push the metrics to this Pushgateway
    #[arg(long, value_name = "URL")]
    push: Option<String>,
    /// Delete the run's metrics from that Pushgateway, and send nothing
    #[arg(long, requires = "push", conflicts_with_all = ["listen", "otlp", "perfetto"])]
    delete: bool,
    /// Send the spans and metrics to this OTLP collector
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    /// Write a trace for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
    /// Put only this cell of results.csv in that trace
    #[arg(long, value_name = "N", requires = "perfetto")]
    cell: Option<u32>,
}

/// What was done, for people and for scripts.
#[derive(Default)]
struct Outcome {
    lines: Vec<String>,
    fields: Map<String, Value>,
    failures: Vec<String>,
}

impl Outcome {
    fn add(&mut self, key: &str, value: Value, line: String) {
        self.fields.insert(key.to_owned(), value);
        self.lines.push(line);
    }

    /// One destination's failure does not keep the run from the others.
    fn fail(&mut self, error: &Error) {
        tell(format_args!("error: {error}"));
        self.failures.push(error.to_string());
    }

    fn print(self, run: &Run, as_json: bool) -> Result<Verdict> {
        let Self { lines, mut fields, failures } = self;
        if as_json {
            fields.extend([("run".to_owned(), json!(run.info.id)), ("failures".to_owned(), json!(failures))]);
            print(Value::Object(fields))?;
        } else {
            lines.iter().try_for_each(print)?;
        }
        Ok(if failures.is_empty() { Verdict::Sound } else { Verdict::Fault })
    }
}

pub fn run(flags: ExportFlags, as_json: bool) -> Result<Verdict> {
    let ExportFlags { run, listen, linger, push, delete, otlp, perfetto, cell } = flags;
    let (run, mut outcome) = (open_run(&run)?, Outcome::default());
    if let Some(url) = push.as_ref().filter(|_| delete) {
        match Gateway::new(url)?.delete(&run.info.id) {
            Ok(()) => {
                outcome.add("deleted", true.into(), format!("deleted the metrics of run {}", run.info.id))
            }
            Err(error) => outcome.fail(&error),
        }
        return outcome.print(&run, as_json);
    }
    let no_flag = listen.is_none() && push.is_none() && otlp.is_none() && perfetto.is_none();
    let replay = Replay::new(&run, &Destinations { listen, push, otlp, ..Destinations::default() }, no_flag)?;
    if no_flag && !replay.has_collector() {
        return Err(Error::Invalid("name a destination: --listen, --push, --otlp or --perfetto".into()));
    }
    if replay.lacks_histograms() {
        tell("warning: the run has no metrics.prom, so its metrics were rebuilt, without step histograms");
    }

    if let Some(path) = perfetto {
        add_perfetto(&mut outcome, &run, cell, &path)?;
    }
    match replay.push() {
        Some(Ok(warning)) => {
            warning.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
            outcome.add("pushed", true.into(), format!("pushed the metrics of run {}", run.info.id))
        }
        Some(Err(error)) => outcome.fail(&error),
        None => {}
    }
    let spans = replay.send_spans();
    let took_spans = matches!(spans, Some(Ok(1..)));
    match spans {
        Some(Ok(spans)) => outcome.add("spans", spans.into(), format!("delivered {spans} spans")),
        Some(Err(error)) => outcome.fail(&error),
        None => {}
    }
    match replay.send_metrics() {
        Some(Ok(points)) => {
            outcome.add("metric_points", points.into(), format!("delivered {points} metric points"))
        }
        // Jaeger and Tempo take only spans.
        Some(Err(error @ Error::Unsupported(_))) if took_spans => tell(format_args!("warning: {error}")),
        Some(Err(error)) => outcome.fail(&error),
        None => {}
    }
    if let Some(address) = replay.listening_on() {
        let url = format!("http://{address}/metrics");
        outcome.add("serving", url.as_str().into(), format!("serving metrics at {url}"));
    }

    let verdict = outcome.print(&run, as_json)?;
    if replay.listening_on().is_some() {
        std::thread::sleep(linger.unwrap_or(Duration::MAX));
    }
    Ok(verdict)
}

fn add_perfetto(outcome: &mut Outcome, run: &Run, cell: Option<u32>, path: &Path) -> Result<()> {
    super::output::spare_runs(path)?;
    let written = write_perfetto(run, cell, path)?;
    if let steps @ 1.. = written.steps_left_out {
        tell(format_args!("warning: the run did not keep {steps} more steps of these operations"));
    }
    if let operations @ 1.. = written.operations_left_out {
        tell(format_args!("warning: {operations} later operations did not fit. Choose a cell with --cell"));
    }
    let (steps, operations) = (counted(written.steps, "step"), counted(written.operations, "operation"));
    let line = format!("wrote {steps} of {operations} to {}", path.display());
    outcome.add("perfetto", json!(written), line);
    Ok(())
}
