//! `sweep --resume`: opens the run folder, and says what is left to do.

use std::path::Path;

use super::tell;
use crate::error::Result;
use crate::run::{Manifest, Run, RunWriter};
use crate::sweep::Plan;
use crate::sweep::agreement::check_resumable;

/// The folder, and the run that it holds. A job's first attempt has the same command as its later ones, so there may
/// be none.
pub fn open(out: &Path, manifest: Manifest, plan: &Plan) -> Result<(RunWriter, Option<Run>)> {
    if !RunWriter::holds_run(out) {
        tell(format_args!("notice: {} holds no run, so this one starts from the beginning", out.display()));
        return Ok((RunWriter::create(out, manifest)?, None));
    }
    let ends = plan.turns().filter_map(|turn| Some(turn.last()?.rivals.last()?.cell.number + 1));
    let (writer, run) = RunWriter::resume(out, manifest, &Vec::from_iter(ends), check_resumable)?;
    tell(format_args!("notice: {} of {} cells have their rows already", run.rows.len(), run.info.cells));
    if !writer.was_complete() && run.info.resumed.last().is_some_and(|resumed| !resumed.devices.is_empty()) {
        tell("warning: the ranks are on other hosts or GPUs than when the run began");
    }
    Ok((writer, Some(run)))
}
