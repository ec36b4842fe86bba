//! The flags that say what becomes of the rows: the folder, the exporters, the gate and the advice.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueHint};
use collbench_analysis::nodes::floor::Floor;
use collbench_analysis::tune;
use collbench_analysis::verdict::Figures;
use collbench_core::{Error, Result};
use collbench_run::Split;

use crate::cli::reference::ReferenceFlags;
use crate::cli::values::{List, count, duration, list, switch};

pub struct Outputs {
    pub out: Option<PathBuf>,
    pub resume: bool,
    pub floors: Vec<Floor>,
    pub figures: Figures,
    pub labels: BTreeMap<String, String>,
    pub export: collbench_export::Destinations,
    pub dry_run: bool,
}

#[derive(Args)]
pub struct OutputFlags {
    /// The run folder [default: results/ and the date and time]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    out: Option<PathBuf>,
    /// Complete the run in --out, if it holds one
    #[arg(long)]
    resume: bool,
    /// Exit with 1 if a group's best bus bandwidth is below this many GB/s: 40; by split, as in node=400,pairs=40; at one size, as in 40@1G; or expected, or expected-if-known
    #[arg(long, value_name = "GB/S", value_parser = list::<Floor>)]
    min_busbw: Vec<List<Floor>>,
    #[command(flatten)]
    reference: ReferenceFlags,
    /// Kept with the run and its metrics. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Serve Prometheus metrics while the sweep runs, at PORT (on loopback) or HOST:PORT
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// How long the endpoint outlives the sweep [default: 0s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    linger: Option<Duration>,
    /// Push the metrics to this Pushgateway
    #[arg(long, value_name = "URL")]
    push: Option<String>,
    /// Send traces and metrics to this OTLP collector
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    /// List the cells, the memory and the expected time, and measure nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl OutputFlags {
    pub fn read(self, splits: &[Split], tunes: bool) -> Result<Outputs> {
        let Self { out, resume, min_busbw, reference, label, listen, linger, push, otlp, dry_run } = self;
        let floors = min_busbw.concat();
        let conflicts = [
            (
                tunes && resume,
                "--tune",
                "a search cannot be resumed. `collbench tune` takes the rows that it left",
            ),
            (resume && out.is_none(), "--resume", "it needs --out, to say which run"),
            (
                tunes && !floors.is_empty(),
                "--min-busbw",
                "it cannot go with --tune. Give it to `explain` afterwards",
            ),
        ];
        if let Some((_, flag, cause)) = conflicts.into_iter().find(|&(is_met, ..)| is_met) {
            return Err(Error::invalid(flag, cause));
        }
        Floor::check_all(&floors, if splits.is_empty() { &[Split::None] } else { splits })?;
        let export =
            collbench_export::Destinations { listen, push, otlp, linger: linger.unwrap_or_default() };
        let figures = reference.read()?;
        Ok(Outputs { out, resume, floors, figures, labels: label.into_iter().collect(), export, dry_run })
    }
}

#[derive(Args)]
pub struct TuningFlags {
    /// Search the grid for the best limits and rules, write their files, and confirm the gain with fresh processes
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on", value_parser = switch)]
    tune: Option<bool>,
    /// on, or off to leave NCCL's variables alone and tune only channels and rules [default: on]
    #[arg(long, value_name = "on|off", value_parser = switch)]
    tune_env: Option<bool>,
    /// The longest that the search may take. It then confirms the best so far [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    budget: Option<Duration>,
    /// How much slower than the best a setting may be, in percent [default: 3]
    #[arg(long, value_name = "PERCENT", value_parser = crate::cli::tune::tolerance)]
    tolerance: Option<f64>,
    /// Recommend no more channels than this
    #[arg(long, value_name = "N", value_parser = count(1, u32::MAX))]
    max_channels: Option<u32>,
    /// What the job sends: its records, as `job` reads them, or a CSV of collective, ranks, bytes and calls. Without
    /// --sizes and --collectives, just those calls are measured
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    workload: Option<PathBuf>,
}

impl TuningFlags {
    /// Also gives the workload, if its calls take the place of a grid of collectives and sizes.
    pub fn read(self, has_grid: bool) -> Result<(Option<tune::Options>, Option<tune::Workload>)> {
        let Self { tune, tune_env, budget, tolerance, max_channels, workload } = self;
        let workload = workload.as_deref().map(crate::cli::read_workload).transpose()?;
        let given = [
            ("--tune-env", tune_env.is_some()),
            ("--budget", budget.is_some()),
            ("--tolerance", tolerance.is_some()),
            ("--max-channels", max_channels.is_some()),
            ("--workload with --sizes or --collectives", workload.is_some() && has_grid),
        ];
        if let Some((flag, _)) = given.into_iter().find(|&(_, is_given)| is_given && tune.is_none()) {
            return Err(Error::invalid(flag, "it needs --tune"));
        }
        let defaults = tune::Options::default();
        let tolerance = tolerance.unwrap_or(defaults.tolerance);
        let measured = workload.clone().filter(|_| !has_grid);
        let (only_job_calls, searches_variables) = (measured.is_some(), tune_env.unwrap_or(true));
        let options = tune::Options {
            tolerance,
            max_channels,
            workload,
            only_job_calls,
            searches_variables,
            budget,
            ..defaults
        };
        Ok(((tune == Some(true)).then_some(options), measured))
    }
}

fn label(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
    pair.map(|(key, value)| (key.trim().into(), value.into()))
        .ok_or_else(|| Error::Invalid(format!("`{text}` is not KEY=VALUE")))
}
