//! From rows to settings: channel limits for a job, and rules by collective, shape and size.
//!
//! [`recommend`] advises from stored runs, and [`search`] decides what a sweep measures for that. Both take these steps,
//! which `docs/tuning-reference.md` explains.
//!
//! | Step | Module |
//! |---|---|
//! | Choose among the swept environments, and keep the rows of that one | `env` |
//! | Keep the rows that can be believed, and make a curve of each setting | `evidence` |
//! | Weigh the sizes by what the job sends | `workload` |
//! | Cut the sizes into ranges under each limit, and choose a safe limit | `choose` |
//! | Replay the job's steps with the shorter calls | `saving` |
//! | Find what other kinds of buffer would gain | `buffers` |
//! | Say so | `advice` |
//! | Make the files that apply it | [`files`] |

mod advice;
mod buffers;
mod calls;
mod choose;
mod constraints;
mod env;
mod evidence;
pub mod files;
mod msccl;
mod runs;
mod saving;
pub mod search;
mod setting;
mod spare_cores;
#[cfg(test)]
mod tests;
mod workload;

use std::time::Duration;

use collbench_core::collective::Protocol;
use collbench_core::{Error, Result, settings};
use collbench_run::{Engine, Row, Run};

pub use advice::*;
pub use buffers::buffer_gains;
pub use calls::Shape;
pub use constraints::Constraints;
pub use env::{EnvChoice, never_read, unread_variables};
use evidence::{
    Evidence, Platform, with_nccl_nodes, with_sizes_of_groups, without_launch_offset, wrong_defaults,
};
pub use files::SiteFile;
pub use msccl::MscclFile;
pub use runs::{add_circumstances, recommend};
pub use saving::{Saving, Step, TimedCall};
pub use setting::is_limit;
pub use workload::{Call, Usage, Workload};

#[derive(Clone, Debug)]
pub struct Options {
    /// How much slower than the best a setting may be, as a fraction.
    pub tolerance: f64,
    pub max_channels: Option<u32>,
    pub workload: Option<Workload>,
    /// Whether the rows are of the workload's own calls, and not of a grid.
    pub only_job_calls: bool,
    /// `None` takes NCCL's rows if there are any.
    pub engine: Option<Engine>,
    pub constraints: Constraints,
    /// Whether a search tries the usual variables, if none are given.
    pub searches_variables: bool,
    /// How long a search may take.
    pub budget: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tolerance: 0.03,
            max_channels: None,
            workload: None,
            only_job_calls: false,
            engine: None,
            constraints: Constraints::default(),
            searches_variables: true,
            budget: None,
        }
    }
}

/// What the caller looks up in files when [`recommend`] asks.
pub trait Lookup {
    /// What `sweep --tune` confirmed, if it wrote the run.
    fn confirmed(&self, run: &Run) -> Result<Option<Recommendation>>;
    /// The MSCCL file of this name, if it can be found. The error says why MSCCL would refuse it under the protocol.
    fn msccl_file(&self, name: &str, protocol: Protocol) -> Option<Result<MscclFile>>;
}

fn from_rows(rows: &[&Row], options: &Options) -> Result<Recommendation> {
    let platform = Platform::choose(rows, options.engine)?;
    let (rows, mut warnings) = platform.select(rows, options.engine);
    let completed = with_nccl_nodes(&rows);
    let rows = completed.as_ref().map_or(rows, |completed| completed.iter().collect());
    let shifted = without_launch_offset(&rows);
    let rows = shifted.as_ref().map_or(rows, |shifted| shifted.iter().collect());
    let moved = with_sizes_of_groups(&rows);
    let rows = moved.as_ref().map_or(rows, |moved| moved.iter().collect());
    let wrong_defaults = wrong_defaults(&rows);
    let mut evidence = Evidence::of(&rows, options);
    match (&wrong_defaults, evidence.series.is_empty()) {
        (Some(wrong), true) => return Err(Error::Failed(wrong.clone())),
        (Some(_), false) => {}
        (None, _) => evidence.check()?,
    }
    let weigh = |workload: &Workload| workload.weigh(&mut evidence.series);
    let coverage = options.workload.as_ref().map(weigh).transpose()?.unwrap_or_default();
    warnings.extend(evidence.warnings().into_iter().chain(coverage.warnings.iter().cloned()));

    // Settings that nothing was measured against may be far slower than the defaults.
    let advises =
        wrong_defaults.is_none() && (evidence.has_comparisons() || evidence.measurements.has_baseline);
    let mut options = options.clone();
    options.constraints.without_limits |= !advises;
    let site_tuner = options.constraints.settings.get(settings::TUNER_PLUGIN).map(|it| it.value.clone());
    let basis = Basis {
        engine: platform.engine,
        backend: platform.backend,
        nccl_version: platform.nccl_version.map(String::from),
        shared_gpu: platform.shared_gpu,
        virtual_nodes: platform.virtual_nodes,
        caveat: platform.caveat(),
        rows: rows.len(),
        tolerance: options.tolerance,
        noise: evidence.noise,
        max_channels: options.max_channels,
        workload: options.workload.as_ref().map(|workload| workload.name.clone()),
        workload_measured: options.workload.as_ref().map(|_| coverage.measured_share),
        gpu: None,
        processor: None,
        tuner: (rows.iter().find_map(|row| row.used.tuner.clone()))
            .or(site_tuner.filter(|name| !name.eq_ignore_ascii_case("none"))),
        overlap: platform.overlap,
    };
    let mut advice = choose::choose(basis, &evidence, &coverage, &options)?;
    advice.warnings.splice(..0, warnings);
    if !advises {
        advice.drop_rules();
        advice.gain = Gains::default();
        advice.inconclusive = wrong_defaults.is_none().then(|| evidence.why_inconclusive()).flatten();
    }
    if options.workload.as_ref().is_some_and(|workload| !workload.steps.is_empty()) {
        advice.call_gains = saving::predicted_gains(&advice, &evidence.series);
    }
    Ok(Recommendation { wrong_defaults, ..advice })
}
