//! Turns the blocks of a proven file into schedule steps: folds `nop`s, fuses reduces, marks scaling, and
//! adds the waits that the executors need where the file relies on a message for order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::document::{Action, Address, Block, Document, Gpu, Instruction};
use crate::verify::{CellMap, Program, Proof, StepId};
use crate::{After, BufferKind, Move, Place, Source, Step};

/// The most sources of a fused reduce, its destination included.
const MAX_FUSED_SOURCES: usize = 8;

/// One rank's part, in chunks.
#[derive(Debug)]
pub struct RankSteps {
    pub lanes: Vec<LaneSteps>,
    pub scratch_chunks: u32,
}

#[derive(Debug)]
pub struct LaneSteps {
    pub role: u32,
    pub channel: u32,
    pub steps: Arc<[Step]>,
}

/// The steps of every rank, for the placement of `program`.
pub fn translate(document: &Document, program: &Program, proof: &Proof) -> Vec<RankSteps> {
    let waits = waits(program, proof);
    let mut awaited = vec![false; waits.len()];
    waits.iter().flatten().for_each(|&step| awaited[step as usize] = true);
    let translator = Translator { program, proof, waits, awaited };
    let mut first_lane = 0;
    let ranks = document.gpus.iter().map(|gpu| {
        first_lane += gpu.blocks.len();
        translator.rank(gpu, first_lane - gpu.blocks.len())
    });
    ranks.collect()
}

/// For each step, the steps of other lanes that it must wait for and that its lane has not yet waited for.
///
/// An added wait cannot deadlock: messages already force its two steps into that order.
fn waits(program: &Program, proof: &Proof) -> Vec<Vec<StepId>> {
    let mut waits: Vec<Vec<StepId>> =
        (0..program.step_count()).map(|step| program.waits(step).to_vec()).collect();
    for conflict in &proof.ordered_by_messages {
        waits[conflict.later as usize].push(conflict.earlier);
    }
    for (lane, own) in program.lanes.iter().enumerate() {
        let mut latest: HashMap<usize, StepId> = HashMap::new();
        for step in own.steps.clone() {
            waits[step as usize].sort_unstable_by(|one, other| other.cmp(one));
            waits[step as usize].retain(|&target| {
                let other = program.lane_of(target);
                let is_new = other != lane && latest.get(&other).is_none_or(|&latest| latest < target);
                if is_new {
                    latest.insert(other, target);
                }
                is_new
            });
        }
    }
    waits
}

struct Translator<'a> {
    program: &'a Program,
    proof: &'a Proof,
    waits: Vec<Vec<StepId>>,
    awaited: Vec<bool>,
}

impl Translator<'_> {
    fn rank(&self, gpu: &Gpu, first_lane: usize) -> RankSteps {
        let mut chunks = Chunks::new(&self.program.memory, gpu.id as u32, self.proof.root);
        // Where each step of the file that is waited for has ended up.
        let mut positions = HashMap::new();
        let mut lanes: Vec<Vec<Step>> = (gpu.blocks.iter().zip(first_lane..))
            .map(|(block, lane)| {
                self.lane(block, self.program.lanes[lane].steps.start, &mut chunks, &mut positions)
            })
            .collect();
        for after in lanes.iter_mut().flatten().flat_map(|step| &mut step.after) {
            after.step = positions[&after.step];
        }
        let lanes =
            gpu.blocks.iter().zip(lanes).filter(|(_, steps)| !steps.is_empty()).map(|(block, steps)| {
                LaneSteps { role: block.id as u32, channel: block.channel as u32, steps: steps.into() }
            });
        RankSteps { lanes: lanes.collect(), scratch_chunks: chunks.scratch_chunks }
    }

    /// The waits of the result still hold the verifier's step numbers.
    fn lane(
        &self,
        block: &Block,
        first: StepId,
        chunks: &mut Chunks,
        positions: &mut HashMap<StepId, u32>,
    ) -> Vec<Step> {
        let mut steps: Vec<Step> = Vec::new();
        // For each role, the latest step that the `nop`s since the last real step wait for.
        let mut pending: BTreeMap<u32, StepId> = BTreeMap::new();
        // The last step, if it is a reduce that others may join.
        let mut run: Option<&Instruction> = None;
        for (instruction, id) in block.steps.iter().zip(first..) {
            let role = |&step: &StepId| (self.program.lanes[self.program.lane_of(step)].role, step);
            pending.extend(self.waits[id as usize].iter().map(role));
            if instruction.action == Action::Nop {
                continue;
            }
            let moves = self.moves(block, instruction, id, chunks);
            let joins = instruction.action == Action::Reduce && !chunks.overlap(instruction);
            let continues = |run: &Instruction| {
                (run.destination, run.count) == (instruction.destination, instruction.count)
            };
            match steps.last_mut() {
                Some(last) if joins && pending.is_empty() && run.is_some_and(continues) && has_room(last) => {
                    for (fused, next) in last.moves.iter_mut().zip(moves) {
                        fused.sources.push(next.sources[1]);
                        fused.divide = next.divide;
                    }
                }
                _ => {
                    let after =
                        std::mem::take(&mut pending).into_iter().map(|(role, step)| After { role, step });
                    steps.push(Step { after: after.collect(), ..Step::of(moves) });
                }
            }
            if self.awaited[id as usize] {
                positions.insert(id, steps.len() as u32 - 1);
            }
            run = (joins && !self.awaited[id as usize]).then_some(instruction);
        }
        steps
    }

    /// Every term of a result leaves its input by exactly one read, on its own rank, so that read scales.
    fn moves(&self, block: &Block, instruction: &Instruction, id: StepId, chunks: &mut Chunks) -> Vec<Move> {
        let reduces = self.program.memory.collective.reduces();
        let moves = self.program.moves(id).zip(0..).map(|(number, index)| {
            let facts = self.proof.values.facts[number];
            let piece = |peer: i32| Place::Piece { peer: peer as u32, index };
            let reads = instruction.reads().zip(facts.untouched);
            let mut sources: Vec<Source> = reads
                .map(|(address, untouched)| Source {
                    place: chunks.place(address, index),
                    scale: reduces && untouched,
                })
                .collect();
            sources.extend(instruction.receives().then(|| piece(block.receive).plain()));
            let stored = instruction.writes().map(|address| chunks.place(address, index));
            let destinations =
                stored.into_iter().chain(instruction.sends().then(|| piece(block.send))).collect();
            Move { sources, destinations, extent: 0, divide: reduces && facts.completes }
        });
        moves.collect()
    }
}

fn has_room(fused: &Step) -> bool {
    fused.moves.iter().all(|each| each.sources.len() < MAX_FUSED_SOURCES && !each.divide)
}

/// Finds a place for each chunk that a rank names.
struct Chunks<'a> {
    memory: &'a CellMap,
    rank: u32,
    /// A buffer that only the root has, if this is not the root. A file may still keep things there.
    absent: Option<BufferKind>,
    /// The scratch chunks that stand in for cells of the absent buffer.
    stand_ins: HashMap<u32, u32>,
    scratch_chunks: u32,
}

impl<'a> Chunks<'a> {
    fn new(memory: &'a CellMap, rank: u32, root: Option<u32>) -> Self {
        let absent = match memory.collective.buffers_used(root == Some(rank)) {
            (false, _) => Some(BufferKind::Input),
            (_, false) => Some(BufferKind::Output),
            _ => None,
        };
        Self {
            memory,
            rank,
            absent,
            stand_ins: HashMap::new(),
            scratch_chunks: memory.len(rank, BufferKind::Scratch),
        }
    }

    fn cell(&self, address: Address) -> u32 {
        self.memory.cell(self.rank, address.buffer, address.offset as u32)
    }

    fn overlap(&self, step: &Instruction) -> bool {
        self.cell(step.source).abs_diff(self.cell(step.destination)) < step.count
    }

    fn place(&mut self, address: Address, index: u32) -> Place {
        let rank = self.rank;
        if self.absent != Some(address.buffer) {
            return Place::Chunk { rank, buffer: address.buffer, index: address.offset as u32 + index };
        }
        let cell = self.cell(address) + index;
        let other = if address.buffer == BufferKind::Input { BufferKind::Output } else { BufferKind::Input };
        if let Some(index) = self.memory.index_in(rank, other, cell) {
            return Place::Chunk { rank, buffer: other, index };
        }
        let index = *self.stand_ins.entry(cell).or_insert_with(|| {
            self.scratch_chunks += 1;
            self.scratch_chunks - 1
        });
        Place::Chunk { rank, buffer: BufferKind::Scratch, index }
    }
}
