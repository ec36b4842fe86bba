//! Finds the pairs of moves that touch one cell, and proves that one of each pair happens before the other.
//!
//! A clock for each lane would cost lanes times steps. Instead, most pairs are in one lane or joined by
//! one wait, and the rest are settled in batches: each earlier move gets one bit of a mask, which flows
//! along the edges. A batch visits only the connected steps between its first and last move.

use std::collections::HashMap;

use itertools::Itertools;

use super::dataflow::Dataflow;
use super::{FaultKind, Faults, Operand, Program, Rules, StepId};

type Mask = u128;
const NONE: u32 = u32::MAX;
/// The most steps that all batches may visit, which takes about a minute.
const MAX_VISITS: u64 = 1 << 30;

/// What puts steps of different lanes in order. Each value includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ordering {
    /// A step's waits for other steps.
    Waits,
    /// Messages without pieces, and a read before a write that was computed from it. The executors promise this.
    Signals,
    /// Each piece of a message, from the move that sends it to the move that takes it, as in MSCCL.
    Pieces,
}

/// Two steps that touch one cell, at least one by writing, in the order of the run.
#[derive(Clone, Copy, Debug)]
pub struct Conflict {
    pub earlier: StepId,
    pub later: StepId,
    earlier_move: u32,
    later_move: u32,
    cell: u32,
}

impl Conflict {
    fn of(program: &Program, earlier_move: u32, later_move: u32, cell: u32) -> Self {
        let [earlier, later] = [earlier_move, later_move].map(|each| program.move_at(each as usize).step);
        Self { earlier, later, earlier_move, later_move, cell }
    }

    /// Whether one of its two moves writes the cell.
    fn writes(&self, program: &Program, number: u32) -> bool {
        program.destinations(number as usize).iter().any(|operand| operand.cell() == Some(self.cell))
    }
}

/// Reports the races. If there are none, returns the conflicts that waits alone do not put in order.
pub fn check(
    program: &Program,
    order: &[StepId],
    rules: Rules,
    faults: &mut Faults,
) -> Option<Vec<Conflict>> {
    let before = faults.count();
    let outcome = unordered(program, order, Ordering::Waits, conflicts(program, order))
        .and_then(|remote| Some((unordered(program, order, rules.ordering, remote.clone())?, remote)));
    let Some((mut races, remote)) = outcome else {
        faults.report(FaultKind::BadValue, &[], || {
            "too large to check: too many accesses are ordered only through long chains of steps".into()
        });
        return None;
    };
    if rules.ordering == Ordering::Signals && !races.is_empty() {
        let dataflow = Dataflow::of(program, order);
        races.retain(|race| {
            let read_then_write =
                !race.writes(program, race.earlier_move) && race.writes(program, race.later_move);
            !(read_then_write
                && race.earlier != race.later
                && dataflow.feeds(race.earlier_move, race.later_move))
        });
    }
    for race in races.iter().unique_by(|race| (race.earlier, race.later)) {
        // The reader is named first, since it is usually the one that lacks a wait.
        let race = match race.writes(program, race.earlier_move) {
            true => *race,
            false => Conflict::of(program, race.later_move, race.earlier_move, race.cell),
        };
        faults.report(FaultKind::Race, &[race.later, race.earlier], || describe(program, &race, rules));
    }
    (faults.count() == before).then_some(remote)
}

fn describe(program: &Program, race: &Conflict, rules: Rules) -> String {
    let verb = |number: u32| match program.sources(number as usize) {
        _ if race.writes(program, number) => "writes",
        [] => "may use",
        _ => "reads",
    };
    let (later, cell) = ((rules.step_name)(race.later), program.memory.name(race.cell));
    if race.earlier == race.later {
        return format!("{later} races with itself: its source and destination overlap at {cell}");
    }
    let (earlier, verbs) =
        ((rules.step_name)(race.earlier), (verb(race.later_move), verb(race.earlier_move)));
    format!("{later} {} {cell} and {earlier} {} it, with no order between them", verbs.0, verbs.1)
}

/// The conflicts that neither a lane's order nor a single wait settles. A read is paired with the last
/// write, and a write with the reads since the last write or else that write. All others follow from these.
fn conflicts(program: &Program, order: &[StepId]) -> Vec<Conflict> {
    let mut last_write = vec![NONE; program.memory.cells()];
    // For each cell, a list of (move, next entry) through `reads`.
    let mut last_read = vec![NONE; program.memory.cells()];
    let mut reads: Vec<(u32, u32)> = Vec::new();
    // For each (lane, other lane), the other's latest step that the lane has waited for.
    let mut waited: HashMap<(u32, u32), StepId> = HashMap::new();
    let mut found = Vec::new();
    for &later in order {
        let lane = program.lane_of(later) as u32;
        for &other in program.waits(later) {
            let latest = waited.entry((lane, program.lane_of(other) as u32)).or_insert(other);
            *latest = other.max(*latest);
        }
        for number in program.moves(later) {
            let later_move = number as u32;
            let mut pair = |earlier_move: u32, cell: u32| {
                if earlier_move == NONE || earlier_move == later_move {
                    return;
                }
                let earlier = program.move_at(earlier_move as usize).step;
                let settled = match program.lane_of(earlier) as u32 {
                    other if other == lane => earlier != later,
                    other => waited.get(&(lane, other)).is_some_and(|&latest| latest >= earlier),
                };
                if !settled {
                    found.push(Conflict { earlier, later, earlier_move, later_move, cell });
                }
            };
            for cell in program.sources(number).iter().filter_map(Operand::cell) {
                pair(last_write[cell as usize], cell);
                reads.push((later_move, last_read[cell as usize]));
                last_read[cell as usize] = reads.len() as u32 - 1;
            }
            for cell in program.destinations(number).iter().filter_map(Operand::cell) {
                let previous = std::mem::replace(&mut last_write[cell as usize], later_move);
                let mut entry = std::mem::replace(&mut last_read[cell as usize], NONE);
                if entry == NONE {
                    pair(previous, cell);
                }
                while entry != NONE {
                    pair(reads[entry as usize].0, cell);
                    entry = reads[entry as usize].1;
                }
            }
        }
    }
    found.extend(visits(program));
    found
}

/// A conflict with the start, and one with the end, of the owner's call for each access to another rank.
fn visits(program: &Program) -> Vec<Conflict> {
    let mut found = Vec::new();
    for number in (0..program.move_count()).filter(|_| !program.calls.is_empty()) {
        let rank = program.lanes[program.lane_of(program.move_at(number).step)].rank;
        for cell in
            program.sources(number).iter().chain(program.destinations(number)).filter_map(Operand::cell)
        {
            let owner = program.memory.rank_of(cell);
            if owner != rank {
                let (start, end) = program.calls[owner as usize];
                found.push(Conflict::of(program, start, number as u32, cell));
                found.push(Conflict::of(program, number as u32, end, cell));
            }
        }
    }
    found
}

/// The conflicts that `ordering` leaves open, or `None` if finding them would take too long.
fn unordered(
    program: &Program,
    order: &[StepId],
    ordering: Ordering,
    conflicts: Vec<Conflict>,
) -> Option<Vec<Conflict>> {
    if conflicts.is_empty() {
        return Some(conflicts);
    }
    let components = components(program, ordering);
    let component = |step: StepId| components[program.lane_of(step)];

    let mut order = order.to_vec();
    order.sort_by_key(|&step| component(step));
    let mut flow = Flow::new(program, order, ordering);
    let (mut pending, mut open): (Vec<_>, Vec<_>) = conflicts.into_iter().partition(|each| {
        component(each.earlier) == component(each.later)
            && flow.position(each.earlier) < flow.position(each.later)
    });
    pending.sort_by_key(|each| (flow.position(each.earlier), each.earlier_move));
    let batches = flow.batches(&pending);
    if batches.iter().map(|batch| flow.span(batch).len() as u64).sum::<u64>() > MAX_VISITS {
        return None;
    }
    for batch in batches {
        flow.settle(batch, &mut open);
    }
    open.sort_by_key(|each| (each.later_move, each.earlier_move));
    Some(open)
}

/// For each lane, the least lane that edges connect it to.
fn components(program: &Program, ordering: Ordering) -> Vec<u32> {
    fn leader(parents: &mut [u32], mut lane: usize) -> usize {
        while parents[lane] as usize != lane {
            parents[lane] = parents[parents[lane] as usize];
            lane = parents[lane] as usize;
        }
        lane
    }
    let mut parents: Vec<u32> = (0..program.lanes.len() as u32).collect();
    for step in 0..program.step_count() {
        let partners =
            program.ports(step).iter().filter(|_| ordering > Ordering::Waits).map(|port| port.partner);
        for other in program.waits(step).iter().copied().chain(partners) {
            let [one, other] = [step, other].map(|step| leader(&mut parents, program.lane_of(step)));
            parents[one.max(other)] = one.min(other) as u32;
        }
    }
    (0..parents.len()).map(|lane| leader(&mut parents, lane) as u32).collect()
}

/// The masks of one batch. All are zero between batches.
struct Flow<'a> {
    program: &'a Program,
    ordering: Ordering,
    order: Vec<StepId>,
    positions: Vec<u32>,
    /// For each step, the batch's moves that happen before it ends.
    ended: Vec<Mask>,
    /// For each piece, the batch's moves that happen before it arrives.
    carried: Vec<Mask>,
}

impl<'a> Flow<'a> {
    fn new(program: &'a Program, order: Vec<StepId>, ordering: Ordering) -> Self {
        let mut positions = vec![0; order.len()];
        for (position, &step) in order.iter().enumerate() {
            positions[step as usize] = position as u32;
        }
        let pieces = if ordering == Ordering::Pieces { program.piece_count() } else { 0 };
        Self { program, ordering, ended: vec![0; order.len()], carried: vec![0; pieces], order, positions }
    }

    fn position(&self, step: StepId) -> usize {
        self.positions[step as usize] as usize
    }

    /// Conflicts share a bit if this is equal. Only pieces tell apart the moves of a step.
    fn origin(&self, conflict: &Conflict) -> u32 {
        if self.ordering == Ordering::Pieces { conflict.earlier_move } else { conflict.earlier }
    }

    /// Cuts sorted conflicts into runs with as many origins as a mask has bits.
    fn batches<'c>(&self, mut conflicts: &'c [Conflict]) -> Vec<&'c [Conflict]> {
        let mut batches = Vec::new();
        while !conflicts.is_empty() {
            let origins = conflicts.chunk_by(|one, other| self.origin(one) == self.origin(other));
            let batch;
            (batch, conflicts) = conflicts.split_at(origins.take(Mask::BITS as usize).map(<[_]>::len).sum());
            batches.push(batch);
        }
        batches
    }

    /// The positions that a batch visits.
    fn span(&self, batch: &[Conflict]) -> std::ops::Range<usize> {
        let first = self.position(batch[0].earlier);
        first..batch.iter().map(|each| self.position(each.later)).fold(first, usize::max) + 1
    }

    /// Adds the batch's conflicts whose earlier move does not reach the later one to `open`.
    fn settle(&mut self, batch: &[Conflict], open: &mut Vec<Conflict>) {
        let program = self.program;
        let origins = batch.chunk_by(|one, other| self.origin(one) == self.origin(other));
        let marked: Vec<(&Conflict, Mask)> =
            origins.zip(0..).flat_map(|(same, bit)| same.iter().map(move |each| (each, 1 << bit))).collect();
        let mut targets = marked.clone();
        targets.sort_by_key(|(each, _)| (self.position(each.later), each.later_move));
        let (mut origins, mut targets) = (marked.iter().peekable(), targets.iter().peekable());
        let span = self.span(batch);
        for position in span.clone() {
            let step = self.order[position];
            let started = self.started(step);
            let mut ended = started;
            for number in program.moves(step) {
                let mut mask = started;
                for piece in self.pieces(program.sources(number)) {
                    mask |= self.carried[piece];
                }
                while let Some((each, bit)) = targets.next_if(|(each, _)| each.later_move as usize == number)
                {
                    if mask & bit == 0 {
                        open.push(**each);
                    }
                }
                while let Some((_, bit)) = origins.next_if(|(each, _)| each.earlier_move as usize == number) {
                    mask |= bit;
                }
                for piece in self.pieces(program.destinations(number)) {
                    self.carried[piece] = mask;
                }
                ended |= mask;
            }
            self.ended[step as usize] = ended;
        }
        for position in span {
            let step = self.order[position];
            if std::mem::take(&mut self.ended[step as usize]) != 0 {
                for number in program.moves(step) {
                    self.pieces(program.destinations(number)).for_each(|piece| self.carried[piece] = 0);
                }
            }
        }
    }

    /// The batch's moves that happen before a step starts.
    fn started(&self, step: StepId) -> Mask {
        let ports = if self.ordering == Ordering::Waits { &[] } else { self.program.ports(step) };
        let signals = ports.iter().filter(|port| !port.sends && port.pieces == 0).map(|port| port.partner);
        let before = self.program.previous(step).into_iter().chain(self.program.waits(step).iter().copied());
        before.chain(signals).fold(0, |mask, other| mask | self.ended[other as usize])
    }

    /// The pieces among `operands`, if pieces carry order.
    fn pieces(&self, operands: &'a [Operand]) -> impl Iterator<Item = usize> + use<'a> {
        let program = self.program;
        let operands = if self.ordering == Ordering::Pieces { operands } else { &[] };
        operands.iter().filter_map(move |operand| match *operand {
            Operand::Piece { port, index } => Some(program.piece(port, index)),
            _ => None,
        })
    }
}
