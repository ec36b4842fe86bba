//! Unrolls the schedules of all ranks into a [`Program`], to prove them under the executors' contract.
//!
//! A cell is the largest number of bytes that divides every offset and length, so keep the sizes small.

use std::collections::HashMap;
use std::ops::Range;

use collbench_core::event::Direction;

use super::{CellMap, FaultKind, Faults, Operand, Ordering, Program, Rules, StepId, verify};
use crate::{After, BufferKind, FIFO_SLOTS, Lane, Loop, Place, Schedule, Shape, Step};

/// Proves one call's schedules, which are in rank order, and returns them unrolled. `shape.rank` does not
/// matter. With `scaling`, the marks for an average must be right too.
pub fn prove_schedules(schedules: &[Schedule], shape: &Shape, scaling: bool) -> Result<Program, Box<Faults>> {
    let mut faults = Faults::default();
    let cell_bytes = cell_bytes(schedules, shape);
    let scratch: Vec<u64> = schedules.iter().map(|schedule| schedule.scratch_bytes / cell_bytes).collect();
    let block_cells = shape.block_bytes / cell_bytes;
    let Some(memory) = CellMap::new(shape.collective, shape.placement, shape.ranks, block_cells, &scratch)
    else {
        faults.report(FaultKind::BadValue, &[], || "the call is too large to verify".into());
        return Err(faults.into());
    };
    let mut unroller =
        Unroller { program: Program::new(memory), shape, cell_bytes, origins: Vec::new(), faults };
    for (schedule, rank) in schedules.iter().zip(0..) {
        unroller.add_rank(rank, schedule);
    }
    let Unroller { mut program, origins, mut faults, .. } = unroller;
    if faults.is_empty() {
        let step_name = |step: StepId| match origins[step as usize] {
            StepOrigin::Turn(turn) => turn.name(),
            StepOrigin::Caller { rank, side } => format!("the caller {side} the call of rank {rank}"),
        };
        let (ordering, fifo_depth) = (Ordering::Signals, FIFO_SLOTS as u32);
        let rules = Rules { ordering, fifo_depth, root: Some(shape.root), scaling, step_name: &step_name };
        verify(&mut program, rules, &mut faults);
    }
    if faults.is_empty() { Ok(program) } else { Err(faults.into()) }
}

fn cell_bytes(schedules: &[Schedule], shape: &Shape) -> u64 {
    fn gcd(one: u64, other: u64) -> u64 {
        if other == 0 { one } else { gcd(other, one % other) }
    }
    let loops = schedules.iter().flat_map(|schedule| &schedule.lanes).flat_map(|lane| &lane.loops);
    let numbers = loops.flat_map(|Loop { layout, .. }| {
        let grids = [layout.input, layout.output, layout.scratch].into_iter();
        let strides =
            grids.flat_map(|grid| [grid.base, grid.chunk_stride, grid.block_stride, grid.pass_stride]);
        strides.chain([layout.length]).chain(layout.end)
    });
    numbers.fold(shape.block_bytes, gcd).max(1)
}

/// What a step of the program stands for.
enum StepOrigin<'a> {
    Turn(Turn<'a>),
    /// The work that comes before or after a rank's call, which may use all its buffers.
    Caller {
        rank: u32,
        side: &'static str,
    },
}

/// One slice of one step in one pass.
#[derive(Clone, Copy)]
struct Turn<'a> {
    rank: u32,
    lane: &'a Lane,
    loop_index: usize,
    pass: u64,
    step: usize,
    slice: u32,
}

impl<'a> Turn<'a> {
    fn all(rank: u32, lane: &'a Lane) -> impl Iterator<Item = Self> {
        lane.loops.iter().enumerate().flat_map(move |(loop_index, each)| {
            let steps = (0..each.passes).flat_map(|pass| (0..each.steps.len()).map(move |step| (pass, step)));
            steps.flat_map(move |(pass, step)| {
                (0..each.slices).map(move |slice| Self { rank, lane, loop_index, pass, step, slice })
            })
        })
    }

    fn own_loop(&self) -> &'a Loop {
        &self.lane.loops[self.loop_index]
    }

    fn name(&self) -> String {
        let Self { rank, lane: Lane { copy, role, .. }, loop_index, pass, step, slice } = self;
        format!("rank {rank} copy {copy} role {role} loop {loop_index} pass {pass} step {step} slice {slice}")
    }
}

struct Unroller<'a> {
    program: Program,
    shape: &'a Shape,
    cell_bytes: u64,
    origins: Vec<StepOrigin<'a>>,
    faults: Faults,
}

impl<'a> Unroller<'a> {
    fn add_rank(&mut self, rank: u32, schedule: &'a Schedule) {
        // Each (copy, role) with its first step.
        let mut lanes = HashMap::new();
        let start = self.program.step_count();
        let start_move = self.add_caller(rank, "before", Vec::new());
        let (mut first, mut last_steps) = (start + 1, vec![start]);
        for lane in &schedule.lanes {
            if lanes.insert((lane.copy, lane.role), (lane, first)).is_some() {
                let cause = || format!("rank {rank} has copy {} role {} twice", lane.copy, lane.role);
                self.faults.report(FaultKind::BadId, &[], cause);
            }
            if lane.channel >= schedule.channels.max(self.shape.channels) {
                let cause = || format!("rank {rank} uses channel {} of {}", lane.channel, schedule.channels);
                self.faults.report(FaultKind::BadChannel, &[], cause);
            }
            first += lane.turns_before(lane.loops.len()) as u32;
            last_steps.push(first - 1);
        }
        for lane in &schedule.lanes {
            self.program.add_lane(rank, lane.channel, lane.role);
            let mut start = Some(start);
            for turn in Turn::all(rank, lane) {
                self.origins.push(StepOrigin::Turn(turn));
                let step = &turn.own_loop().steps[turn.step];
                let target = |after: &After| awaited(turn, after.step, *lanes.get(&(lane.copy, after.role))?);
                self.program.add_step(step.after.iter().filter_map(target).chain(start.take()));
                let outcome = match step.after.iter().find(|after| target(after).is_none()) {
                    Some(after) => Err((FaultKind::BadDep, format!("no loop like its own has {after:?}"))),
                    None => self.add_moves(turn, step),
                };
                if let Err((kind, cause)) = outcome {
                    self.faults.report(kind, &[self.program.step_count() - 1], || {
                        format!("{}: {cause}", turn.name())
                    });
                }
            }
        }
        let end_move = self.add_caller(rank, "after", last_steps);
        self.program.calls.push((start_move, end_move));
    }

    /// Adds a lane with one empty move, and returns that move.
    fn add_caller(&mut self, rank: u32, side: &'static str, waits: Vec<StepId>) -> u32 {
        self.origins.push(StepOrigin::Caller { rank, side });
        self.program.add_lane(rank, 0, u32::MAX);
        self.program.add_step(waits);
        self.program.add_move([], [], false);
        self.program.move_count() as u32 - 1
    }

    fn add_moves(&mut self, turn: Turn, step: &Step) -> Result<(), (FaultKind, String)> {
        let Loop { layout, slices, .. } = turn.own_loop();
        let edge =
            |slice: u32| (layout.length / self.cell_bytes * u64::from(slice) / u64::from(*slices)) as u32;
        let slice = edge(turn.slice)..edge(turn.slice + 1);
        // An empty slice still takes its messages, and they are no signals.
        let piece_cells = slice.len().max(1) as u32;
        let mut ports = HashMap::new();
        for (direction, peer) in step.messages() {
            let own = step.pieces().filter(|piece| (piece.direction, piece.peer) == (direction, peer));
            let pieces = own.map(|piece| piece.index + 1).max().unwrap_or(0);
            let port = self.program.add_port(direction, peer, pieces * piece_cells);
            if ports.insert((direction, peer), port).is_some() || peer == turn.rank {
                return Err((FaultKind::BadPeer, format!("peer {peer} is itself, or is listed twice")));
            }
        }
        for each in &step.moves {
            let cells = slice.start..slice.end.min((layout.move_bytes(each.extent) / self.cell_bytes) as u32);
            if cells.is_empty() {
                continue;
            }
            let first = |place: Place, direction: Direction, scale: bool| match place {
                Place::Piece { peer, index } => match ports.get(&(direction, peer)) {
                    Some(&port) if !scale => Ok(Operand::Piece { port, index: index * piece_cells }),
                    _ => Err((FaultKind::BadPeer, format!("{place:?} is scaled, or has no message"))),
                },
                Place::Chunk { rank, buffer, index } => {
                    let cell = self.first_cell(turn, rank, buffer, index, &cells);
                    let cell =
                        cell.ok_or_else(|| (FaultKind::OutOfBounds, format!("{place:?} is out of reach")))?;
                    Ok(if scale { Operand::ScaledCell(cell) } else { Operand::Cell(cell) })
                }
            };
            let sources =
                each.sources.iter().map(|source| first(source.place, Direction::Recv, source.scale));
            let sources: Vec<Operand> = sources.collect::<Result<_, _>>()?;
            let destinations = each.destinations.iter().map(|&place| first(place, Direction::Send, false));
            let destinations: Vec<Operand> = destinations.collect::<Result<_, _>>()?;
            for offset in 0..cells.len() as u32 {
                let shift = |operand: &Operand| shifted(*operand, offset);
                self.program.add_move(sources.iter().map(shift), destinations.iter().map(shift), each.divide);
            }
        }
        Ok(())
    }

    /// The first of some cells of a chunk, if they all lie in a buffer that exists and can be addressed.
    fn first_cell(
        &self,
        turn: Turn,
        rank: u32,
        buffer: BufferKind,
        index: u32,
        cells: &Range<u32>,
    ) -> Option<u32> {
        let (has_input, has_output) = self.shape.collective.buffers_used(rank == self.shape.root);
        let exists = match buffer {
            BufferKind::Input => has_input && rank < self.shape.ranks,
            BufferKind::Output => has_output && rank < self.shape.ranks,
            BufferKind::Scratch => rank == turn.rank,
        };
        let grid = turn.own_loop().layout.grid(buffer);
        let start = (grid.offset(index) + turn.pass * grid.pass_stride) / self.cell_bytes;
        let memory = &self.program.memory;
        (exists && start + u64::from(cells.end) <= memory.len(rank, buffer).into())
            .then(|| memory.cell(rank, buffer, start as u32 + cells.start))
    }
}

/// `step` of another lane, in the loop, pass and slice of `turn`.
fn awaited(turn: Turn, step: u32, (lane, first): (&Lane, StepId)) -> Option<StepId> {
    let (own, other) = (turn.own_loop(), lane.loops.get(turn.loop_index)?);
    own.can_await(other, step).then(|| {
        let in_loop = (turn.pass as u32 * other.steps.len() as u32 + step) * own.slices + turn.slice;
        first + lane.turns_before(turn.loop_index) as u32 + in_loop
    })
}

fn shifted(operand: Operand, cells: u32) -> Operand {
    match operand {
        Operand::Cell(cell) => Operand::Cell(cell + cells),
        Operand::ScaledCell(cell) => Operand::ScaledCell(cell + cells),
        Operand::Piece { port, index } => Operand::Piece { port, index: index + cells },
    }
}
