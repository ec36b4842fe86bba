//! nccl-tests' JSON document, version 3. Its `env` holds only the `NCCL_*` variables, since others may be secret.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use collbench_core::settings::Settings;
use collbench_core::{Error, Result};
use collbench_run::{redact_command, redact_setting};
use serde_json::{Value, json};

use super::table::{Spread, op_name, root_field, type_name};
use super::{Session, Totals, local_time};
use crate::sweep::perf::{Blocking, PerfRow};

pub struct Document {
    start: Value,
    results: Vec<Value>,
}

impl Document {
    pub fn new(session: &Session, settings: &Settings) -> Self {
        let test = &session.test;
        let devices = session.layout.ranks.iter().zip(&session.layout.groups).enumerate().map(|(rank, (device, group))| {
            json!({
                "rank": rank, "group": group, "pid": device.process_id, "hostname": device.host,
                "device": device.ordinal.unwrap_or(0), "device_hex": device.bus, "device_info": device.model,
            })
        });
        let mut config = json!({
            "nthreads": test.threads, "ngpus": test.gpus_per_thread,
            "minimum_bytes": test.min_bytes, "maximum_bytes": test.max_bytes,
            "warmup_iters": test.warm_ups, "iterations": test.iterations, "aggregated_iterations": test.aggregate,
            "validation": test.checks, "graph": test.graph_launches,
            "blocking_collectives": word(test.blocking != Blocking::Nothing),
            "per_iter_timing": word(test.times_each_iteration), "parallel_init": word(session.flags.parallel_init == 1),
            "per_iter_skip": session.flags.skipped_iterations, "devices": Vec::from_iter(devices),
        });
        match test.step_factor {
            2.. => config["step_factor"] = json!(test.step_factor),
            _ => config["step_bytes"] = json!(test.step_bytes),
        }
        let arguments = Vec::from_iter(std::env::args_os().map(|argument| argument.to_string_lossy().into()));
        let start = json!({
            "version": 3, "start_time": local_time(),
            "args": redact_command(&arguments),
            "env": Vec::from_iter(settings.iter().map(|(name, setting)| format!("{name}={}", redact_setting(name, &setting.value)))),
            "nccl_version": test.library.as_ref().map_or(0, |library| library.version.code()),
            "collbench": { "version": env!("CARGO_PKG_VERSION"), "engine": session.engine(), "backend": session.backend },
            "config": config,
        });
        Self { start, results: Vec::new() }
    }

    pub fn add(&mut self, session: &Session, line: &PerfRow) {
        let mut result = json!({
            "size": line.bytes, "count": line.count, "type": type_name(line.dtype), "redop": op_name(session, line),
            "root": root_field(line), "actual_iterations": session.test.iterations, "experiment_name": "",
        });
        let time = if session.flags.shows_enqueue_time == 1 { "cpu_time" } else { "time" };
        for (half, key) in line.measurements.iter().zip(["out_of_place", "in_place"]) {
            result[key] = json!({
                time: session.shown_time_us(half), "alg_bw": half.algbw_gb_s, "bus_bw": half.busbw_gb_s,
                "nwrong": half.wrong.map(|wrong| wrong as f64),
            });
            if let Some(spread) = Spread::of(session, half) {
                let per_iteration = &mut result[format!("{key}_per_iter")];
                *per_iteration = json!({
                    "skipped_iterations": session.flags.skipped_iterations,
                    "min_us": spread.percentile(0), "max_us": spread.percentile(100), "avg_us": spread.mean_us,
                    "p50_us": spread.percentile(50), "p95_us": spread.percentile(95), "p99_us": spread.percentile(99),
                    "stdev_us": spread.deviation_us, "cv_pct": spread.variation_percent(), "times_us": half.iterations_us,
                });
                if half.process_iterations_us.len() > 1 {
                    per_iteration["per_process_max_times_us"] = json!(half.process_iterations_us);
                }
            }
        }
        self.results.push(result);
    }

    /// A test that failed keeps its results so far, and has no totals.
    pub fn finish(self, session: &Session, outcome: Result<&Totals, &Error>) -> Value {
        let mut document = self.start;
        document["results"] = self.results.into();
        if let Ok(totals) = outcome {
            let okay = session.is_fast_enough(totals).map_or("unchecked", word);
            document["out_of_bounds"] =
                json!({ "count": totals.failed_checks, "okay": word(totals.failed_checks == 0) });
            document["average_bus_bandwidth"] =
                json!({ "bandwidth": totals.mean_busbw_gb_s(), "okay": okay });
        }
        document["errors"] = json!(Vec::from_iter(outcome.err().map(Error::to_string)));
        document["end_time"] = local_time().into();
        document
    }
}

/// Creates `path`, or if that exists the first free one of `path.0`, `path.1` and so on.
pub fn create(path: &Path) -> Result<(PathBuf, File)> {
    let numbered = (0u32..).map(|number| PathBuf::from(format!("{}.{number}", path.display())));
    let mut attempts = [path.to_path_buf()]
        .into_iter()
        .chain(numbered)
        .map(|path| Ok((path.clone(), File::create_new(path)?)));
    let is_taken = |attempt: &std::io::Result<_>| {
        attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    };
    let first_free =
        attempts.find(|attempt| !is_taken(attempt)).unwrap_or(Err(ErrorKind::AlreadyExists.into()));
    first_free.map_err(|cause| Error::invalid(path.display(), cause))
}

/// The format writes truth values as strings.
fn word(value: bool) -> &'static str {
    if value { "true" } else { "false" }
}
