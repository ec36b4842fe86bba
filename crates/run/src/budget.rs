//! Which raw steps a run keeps: whole operations while they fit, or else whole channels of the first.

use std::collections::{BTreeMap, HashSet};

use collbench_core::event::Trace;

use super::TracedOperation;

/// At under 35 bytes a step, 1,000 cells take less than 70 MB.
const STEPS_PER_CELL: u64 = 2_000;
/// A shorter plan has the room of one this long.
const FEWEST_CELLS: u64 = 1_000;

/// The room that is left. What a cell does not use goes to the later ones, which tend to be larger.
#[derive(Debug)]
pub struct EventBudget {
    steps: u64,
    cells: u64,
}

impl EventBudget {
    pub fn new(cells: u32) -> Self {
        let cells = u64::from(cells);
        Self { steps: cells.max(FEWEST_CELLS) * STEPS_PER_CELL, cells }
    }

    /// Takes off what an earlier part of the run has used.
    pub fn spend(&mut self, cells: u32, steps: u64) {
        (self.cells, self.steps) =
            (self.cells.saturating_sub(cells.into()), self.steps.saturating_sub(steps));
    }

    /// Spends one cell's share. The first operation is always returned, even without steps, because the
    /// cell's row names its trace.
    pub fn keep(&mut self, cell: u32, traces: &[Trace]) -> Vec<TracedOperation> {
        let mut room = self.steps / self.cells.max(1);
        self.cells = self.cells.saturating_sub(1);
        let mut kept = Vec::new();
        for (index, trace) in (0..=u16::MAX).zip(traces) {
            let Some((start_ns, end_ns)) = trace.extent_ns() else { continue };
            let whole = trace.steps() <= room;
            if !whole && !kept.is_empty() {
                break;
            }
            let mut part = if whole { trace.clone() } else { whole_channels(trace, room) };
            keep_awaited_sends(&mut part);
            room -= part.steps();
            self.steps -= part.steps();
            let left_out = trace.steps() - part.steps();
            kept.push(TracedOperation { cell, index, start_ns, end_ns, left_out, trace: part });
            if !whole {
                break;
            }
        }
        kept
    }
}

/// The lowest channels that fit in `room` steps, each on all ranks, so that its messages have both ends.
fn whole_channels(trace: &Trace, mut room: u64) -> Trace {
    let kernel = || trace.kernel.chunk_by(|a, b| a.channel == b.channel);
    let proxy = || trace.proxy.chunk_by(|a, b| a.channel == b.channel);
    let mut steps_by_channel = BTreeMap::<u32, u64>::new();
    let lengths = kernel().map(|run| (run[0].channel, run.len()));
    for (channel, steps) in lengths.chain(proxy().map(|run| (run[0].channel, run.len()))) {
        *steps_by_channel.entry(channel).or_default() += steps as u64;
    }
    steps_by_channel.retain(|_, steps| room.checked_sub(*steps).map(|left| room = left).is_some());
    let kept = |channel| steps_by_channel.contains_key(&channel);
    Trace {
        kernel: kernel().filter(|run| kept(run[0].channel)).flatten().copied().collect(),
        proxy: proxy().filter(|run| kept(run[0].channel)).flatten().copied().collect(),
        dropped: trace.dropped,
        corrections: Vec::new(),
        further_sends: trace.further_sends.clone(),
    }
}

/// Keeps only the further sends that a step names as received, so that they never outnumber the steps.
fn keep_awaited_sends(trace: &mut Trace) {
    if trace.further_sends.is_empty() {
        return;
    }
    let received = trace.kernel.iter().filter_map(|step| Some((step, step.received?)));
    let awaited: HashSet<_> =
        received.map(|(step, from)| (step.channel, from.peer, step.rank, from.number)).collect();
    trace
        .further_sends
        .retain(|sent| awaited.contains(&(sent.channel, sent.rank, sent.message.peer, sent.message.number)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::ring_trace;

    /// The (steps kept, steps left out) of each operation that a budget keeps of three equal ones.
    fn kept(steps: u64) -> Vec<(u64, u64)> {
        let traces = vec![ring_trace(4, 3, 10); 3];
        assert_eq!(traces[0].steps(), 240);
        let operations = EventBudget { steps, cells: 1 }.keep(0, &traces);
        operations.iter().map(|operation| (operation.trace.steps(), operation.left_out)).collect()
    }

    #[test]
    fn whole_operations_are_kept_or_else_whole_channels() {
        assert_eq!(kept(720), [(240, 0); 3]);
        assert_eq!(kept(719), [(240, 0); 2]);
        assert_eq!(kept(239), [(160, 80)]);
        assert_eq!(kept(79), [(0, 240)]);
    }

    #[test]
    fn an_unused_share_goes_to_later_cells() {
        let traces = [ring_trace(4, 3, 10)];
        let mut budget = EventBudget { steps: 330, cells: 3 };
        assert_eq!(budget.keep(0, &traces)[0].trace.steps(), 80);
        assert_eq!(budget.keep(1, &[]), []);
        assert_eq!(budget.keep(2, &traces)[0].trace.steps(), 240);
    }
}
