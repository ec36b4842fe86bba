//! Moves every rank's steps onto process 0's clock, which is compared with the others' around each group of candidates.

use std::collections::BTreeSet;

use collbench_comm::job::Job;
use collbench_core::Result;
use collbench_core::event::{Clock, ClockSample, Correction, Trace, now_ns};

use super::layout::Layout;

/// Rank 0 has a comparison for each rank, and the others have none.
pub struct Timeline<'a> {
    layout: &'a Layout,
    first: Vec<ClockSample>,
    last: Vec<ClockSample>,
}

impl<'a> Timeline<'a> {
    /// `None` if all ranks read one process's clock. All ranks must call this.
    pub fn start(job: &Job, layout: &'a Layout) -> Result<Option<Self>> {
        if job.members().all(|member| member.process == 0) {
            return Ok(None);
        }
        let first = compare(job, layout, &[])?;
        Ok(Some(Self { layout, last: first.clone(), first }))
    }

    /// Corrects traces that were taken since the last call. All ranks must call this.
    pub fn align<'t>(&mut self, job: &Job, traces: impl Iterator<Item = &'t mut Trace>) -> Result<()> {
        let now = compare(job, self.layout, &self.last)?;
        let before = std::mem::replace(&mut self.last, now);
        traces.filter(|_| job.rank() == 0).for_each(|trace| self.correct(trace, &before));
        Ok(())
    }

    /// All steps of a rank move by the same amount, so that they still follow each other exactly.
    fn correct(&self, trace: &mut Trace, before: &[ClockSample]) {
        let Some(step) = trace
            .kernel
            .first()
            .map(|it| (it.rank, it.start_ns))
            .or(trace.proxy.first().map(|it| (it.rank, it.start_ns)))
        else {
            return;
        };
        let at_ns = step.1.saturating_add_signed(before[step.0 as usize].offset.ns);
        let offsets = Vec::from_iter(
            before.iter().zip(&self.last).map(|(before, &after)| before.interpolate(after, at_ns)),
        );
        let shift = |rank: u32, start_ns: &mut u64| {
            *start_ns = start_ns.saturating_add_signed(offsets[rank as usize].ns)
        };
        trace.kernel.iter_mut().for_each(|step| shift(step.rank, &mut step.start_ns));
        trace.proxy.iter_mut().for_each(|step| shift(step.rank, &mut step.start_ns));

        let length_ns = trace.extent_ns().map_or(0, |(start_ns, end_ns)| end_ns - start_ns);
        let ranks = trace.kernel.iter().map(|step| step.rank).chain(trace.proxy.iter().map(|step| step.rank));
        for rank in BTreeSet::from_iter(ranks).into_iter().map(|rank| rank as usize) {
            let drift = self.last[rank].drift_since(self.first[rank]);
            trace.corrections.push(Correction {
                rank: rank as u32,
                clock: Clock::Host,
                offset: offsets[rank].held_for(length_ns, drift),
                drift,
                tick_ns: None,
            });
        }
    }
}

/// A lost rank keeps its comparison from `before`. Without one it has no steps, so any will do.
fn compare(job: &Job, layout: &Layout, before: &[ClockSample]) -> Result<Vec<ClockSample>> {
    let offsets = job.clock_offsets()?;
    let at_ns = now_ns();
    let comparison = |(rank, offset): (usize, Option<_>)| match (offset, before.get(rank)) {
        (None, Some(&before)) => before,
        _ => ClockSample { at_ns, offset: offset.unwrap_or_default() },
    };
    Ok(layout.by_rank(offsets).into_iter().map(Option::flatten).enumerate().map(comparison).collect())
}
