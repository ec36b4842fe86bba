//! `sweep --resume`: opens the run folder, and says what is left to do.

use std::path::Path;

use collbench_core::Result;
use collbench_run::{Manifest, RunWriter};

use super::tell;
use crate::sweep::Plan;
use crate::sweep::agreement::check_resumable;

/// Whether the folder holds a run of the native engine alone. What is amiss with it is for [`open`] to say.
pub fn began_without_nccl(out: &Path) -> bool {
    RunWriter::stored_info(out).is_ok_and(|info| !info.versions.contains_key("nccl"))
}

/// A job's first attempt has the same command as its later ones, so the folder may hold no run.
pub fn open(out: &Path, manifest: Manifest, plan: &Plan) -> Result<RunWriter> {
    RunWriter::discard_if_unbegun(out);
    if !RunWriter::holds_run(out) {
        tell(format_args!("notice: {} holds no run, so this one starts from the beginning", out.display()));
        return RunWriter::create(out, manifest);
    }
    let ends = plan.turns().filter_map(|turn| Some(turn.last()?.candidates.last()?.cell.number + 1));
    let (writer, rows) = RunWriter::resume(out, manifest, ends, check_resumable)?;
    let info = writer.info();
    let again = match writer.unmeasured().len() {
        0 => String::new(),
        count => format!(". Of those, {count} are measured again"),
    };
    tell(format_args!("notice: {rows} of {} cells have their rows already{again}", info.cells));
    if !writer.was_complete() && info.resumed.last().is_some_and(|resumed| !resumed.devices.is_empty()) {
        tell("warning: the ranks are on other hosts or GPUs than when the run began");
    }
    Ok(writer)
}
