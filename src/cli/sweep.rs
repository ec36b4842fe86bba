//! `collbench sweep`: reads the flags, joins the job, and prints what the sweep finds.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use collbench_analysis::nodes::floor::Floor;
use collbench_analysis::tune::{never_read, unread_variables};
use collbench_analysis::verdict::Figures;
use collbench_comm::job::Job;
use collbench_core::Result;
use collbench_files::load_settings;
use collbench_run::{REPORT_FILE, Run};

use super::interrupt::{self, Guard};
use super::progress::ProgressDisplay;
use super::summary::{self, Summary};
use super::sweep_flags::{Invocation, Outputs, SweepArguments};
use super::{Verdict, tell, tune};
use crate::sweep::{self, Observer, Outcome, Progress, RunOutput, Task, Tuned};

/// Every process of a job runs this. Process 0 writes the run folder and speaks for all.
pub fn run(flags: SweepArguments, json: bool) -> Result<Verdict> {
    let outcome = take_part(flags, json);
    interrupt::die_if_signalled(outcome.as_ref().err());
    outcome
}

fn take_part(flags: SweepArguments, json: bool) -> Result<Verdict> {
    let join = flags.join.clone();
    let read = load_settings().and_then(|(settings, warnings)| Ok((flags.read(&settings)?, warnings)));
    let (invocation, warnings) = read.map_err(|error| join.withdraw(error))?;
    let Invocation { request, tuning, outputs } = invocation;
    let ranks = request.machine.ranks.or(request.files.first().map(|file| file.ranks()));
    let ranks = ranks.or(request.ranks_of_small_job()).unwrap_or(1);
    // SAFETY: the first threads start when the job is joined.
    unsafe { sweep::queues::reserve(ranks.saturating_add(request.method.overlap.is_some().into())) };
    let Outputs { out, labels, export, dry_run, resume, floors, figures } = outputs;
    let output = RunOutput {
        folder: out.unwrap_or_else(default_folder),
        resume,
        labels,
        export,
        figures: figures.clone(),
    };
    let processes = join.join(&request.settings, Some(request.method.timeout))?;
    if processes.rank() == 0 {
        warnings.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
    }
    let (timeout, budget) = (request.method.timeout, tuning.as_ref().and_then(|options| options.budget));
    let mut printer = Printer { json, floors, figures, timeout, budget, ..Printer::default() };
    sweep::run(&processes, Task { request, tuning, dry_run, output }, &mut printer)
}

#[derive(Default)]
struct Printer {
    json: bool,
    floors: Vec<Floor>,
    figures: Figures,
    timeout: Duration,
    budget: Option<Duration>,
    guard: Option<Guard>,
    display: ProgressDisplay,
}

impl Observer for Printer {
    fn start(&mut self, processes: &Job, outlives_losses: bool) -> Result<()> {
        self.guard = Some(Guard::new(processes, self.timeout, outlives_losses)?);
        Ok(())
    }

    fn stop(&mut self) {
        self.guard = None;
        self.display.clear();
    }

    fn progress(&mut self, progress: Progress) {
        self.display.show(progress);
    }

    fn finish(&mut self, outcome: Outcome) -> Result<Verdict> {
        match outcome {
            Outcome::Planned(plan) => {
                summary::dry_run::print(plan, self.budget, self.json).map(|()| Verdict::Sound)
            }
            Outcome::Swept { plan, layout, topologies, run } => {
                self.print_result(&Summary::new(plan, layout, topologies), run)
            }
            Outcome::Tuned(Tuned { advice, site, folder, has_fault }) => {
                let report = folder.with_file_name(REPORT_FILE);
                let verdict = tune::show(advice, site, Some(folder), Some(&report), self.json)?;
                Ok(if *has_fault { Verdict::Fault } else { verdict })
            }
        }
    }
}

impl Printer {
    /// Prints the best choices and what stands out among the groups of `run`.
    fn print_result(&self, summary: &Summary, run: &Run) -> Result<Verdict> {
        for name in unread_variables(&run.rows) {
            tell(format_args!("warning: {}", never_read(name)));
        }
        summary.print(run, &self.floors, &self.figures, self.json)
    }
}

fn default_folder() -> PathBuf {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let name = |copy: u32| {
        PathBuf::from("results")
            .join(now.replace(':', "") + &if copy > 1 { format!("-{copy}") } else { String::new() })
    };
    (1..).map(name).find(|folder| !folder.exists()).unwrap_or_else(|| name(1))
}
