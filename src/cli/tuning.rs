//! `collbench sweep --tune`: shows the progress of the search, and prints the advice.

use std::collections::BTreeMap;
use std::path::PathBuf;

use collbench_analysis::tune::{Options, SiteFile, files};
use collbench_comm::job::Job;
use collbench_core::Result;
use collbench_core::collective::size;
use collbench_run::{Run, RunWriter};
use indicatif::ProgressBar;

use super::interrupt::Guard;
use super::join::conclude;
use super::sweep::announce;
use super::{Verdict, summary, tell, tune};
use crate::sweep::stages::Stages;
use crate::sweep::tuning::{Progress, Tuning};
use crate::sweep::{Recorder, manifest};

/// What `sweep` was told about where the results go.
pub struct Outputs {
    pub out: PathBuf,
    pub labels: BTreeMap<String, String>,
    pub export: collbench_export::Destinations,
    pub json: bool,
}

/// Every process runs this. Process 0 decides what to measure, and the others follow.
pub fn run(
    processes: &Job,
    guard: Guard,
    stages: Stages,
    options: &Options,
    outputs: Outputs,
) -> Result<Verdict> {
    let Outputs { out, labels, export, json } = outputs;
    let open = || {
        let writer = RunWriter::create(&out, manifest(processes, stages.first()?, labels)?)?;
        Recorder::start(writer, export, false)
    };
    let opened = processes.all_ok((processes.rank() == 0).then(open).transpose())?;
    let Some(mut recorder) = opened else {
        let followed = stages.follow();
        drop(guard);
        return followed.and(conclude(processes, || Ok(Verdict::Sound)));
    };
    conclude(processes, || {
        announce(stages.first()?, &recorder.exporters);
        let site = SiteFile::read(&[recorder.writer.info()])?;
        let mut spinner =
            Spinner { bar: ProgressBar::new_spinner(), folder: out.clone(), cells: 0, has_fault: false };
        let out = std::path::absolute(&out).unwrap_or(out);
        let tuned = Tuning::new(stages, &mut recorder, &out, &site, &mut |it| spinner.show(it)).run(options);
        spinner.bar.finish_and_clear();
        drop(guard);
        let shown = tuned.and_then(|advice| tune::show(&advice, &site, Some(&out.join(files::FOLDER)), json));
        recorder.finish()?.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
        super::report::add_to_folder(&out, Run::open(&out));
        let verdict = shown?;
        recorder.linger();
        Ok(if spinner.has_fault { Verdict::Fault } else { verdict })
    })
}

struct Spinner {
    bar: ProgressBar,
    folder: PathBuf,
    cells: usize,
    has_fault: bool,
}

impl Spinner {
    fn show(&mut self, progress: Progress) {
        let Self { bar, folder, cells, has_fault } = self;
        let say = |line: String| bar.suspend(|| tell(line));
        match progress {
            Progress::FewerSizes { searched, asked } => say(format!(
                "notice: to bound its memory, the search takes {searched} of the {asked} sizes, and measures between \
                 them at crossovers. For all, sweep without --tune and give that run to `tune`"
            )),
            Progress::Measuring { doing, collective, bytes } => {
                bar.set_message(format!("{cells} cells; {doing} {collective} at {}", size::format(bytes)));
            }
            Progress::Measured(row) => {
                *cells += 1;
                if row.is_fault() {
                    *has_fault = true;
                    say(summary::fault(row));
                }
            }
            Progress::Advised { grid_cells } => {
                say(format!("measured {cells} cells for a grid of {grid_cells}, into {}", folder.display()));
            }
        }
    }
}
