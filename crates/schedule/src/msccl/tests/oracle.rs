//! A slow second opinion on a document: runs it chunk by chunk in a random order, and keeps the whole past
//! of every access. It shares nothing with the verifier but the document.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use collbench_core::collective::Placement;

use crate::BufferKind;
use crate::msccl::document::{Address, Document};
use crate::verify::FaultKind;

/// The (rank, input chunk) of each term, sorted.
type Sum = Vec<(i32, i32)>;
/// The moves that happen before something.
type Past = BTreeSet<usize>;
type Cell = (i32, BufferKind, i32);

pub struct Outcome {
    pub faults: BTreeSet<FaultKind>,
    /// By (rank, output chunk).
    pub outputs: BTreeMap<(i32, i32), Sum>,
}

#[derive(Clone, Default)]
struct Cursor {
    chunk: u32,
    /// The past of the step's start, and that of its moves so far.
    started: Past,
    moved: Past,
    /// The past of each ended step.
    ended: Vec<Past>,
}

/// Runs a document whose references are right and whose messages match, with FIFOs that never fill.
pub fn run(document: &Document, placement: Placement, random: &mut fastrand::Rng) -> Outcome {
    let header = &document.header;
    let block_chunks = header.block_chunks() as i32;
    let (inputs, outputs) = header.collective.blocks(header.ranks);
    let cell = |rank: i32, Address { buffer, offset }: Address, chunk: i32| -> Cell {
        let (input, output) = header.collective.in_place_blocks(rank as u32);
        match (buffer, placement) {
            (BufferKind::Scratch, _) | (_, Placement::Out) => (rank, buffer, offset + chunk),
            (BufferKind::Input, _) => {
                (rank, BufferKind::Output, input as i32 * block_chunks + offset + chunk)
            }
            (BufferKind::Output, _) => (rank, buffer, output as i32 * block_chunks + offset + chunk),
        }
    };
    let whole = |buffer, blocks: u64| {
        let chunks = move |rank| (0..blocks as i32 * block_chunks).map(move |chunk| (rank, chunk));
        (0..header.ranks as i32)
            .flat_map(chunks)
            .map(move |(rank, chunk)| ((rank, chunk), cell(rank, Address { buffer, offset: 0 }, chunk)))
    };
    let mut memory: HashMap<Cell, Sum> =
        whole(BufferKind::Input, inputs).map(|(term, cell)| (cell, vec![term])).collect();
    let mut accesses: HashMap<Cell, Vec<(usize, bool)>> = HashMap::new();
    let mut fifos: HashMap<(i32, i32, i32), VecDeque<(Sum, Past)>> = HashMap::new();
    let mut cursors: Vec<Vec<Cursor>> =
        document.gpus.iter().map(|gpu| vec![Cursor::default(); gpu.blocks.len()]).collect();
    let mut faults = BTreeSet::new();

    for number in 0.. {
        let unfinished = document.blocks().filter_map(|(gpu, block)| {
            Some((gpu.id, block, block.steps.get(cursors[gpu.id as usize][block.id as usize].ended.len())?))
        });
        let (ready, waiting): (Vec<_>, Vec<_>) = unfinished.partition(|&(rank, block, step)| {
            let arrived =
                fifos.get(&(block.receive, rank, block.channel)).is_some_and(|fifo| !fifo.is_empty());
            let ended = |(block, step): (i32, i32)| {
                cursors[rank as usize][block as usize].ended.len() > step as usize
            };
            step.dependency.is_none_or(ended) && (arrived || !step.receives())
        });
        let Some((rank, block, step)) = random.choice(ready) else {
            faults.extend((!waiting.is_empty()).then_some(FaultKind::Deadlock));
            break;
        };
        let lanes = &mut cursors[rank as usize];
        let awaited = step.dependency.map(|(block, step)| lanes[block as usize].ended[step as usize].clone());
        let cursor = &mut lanes[block.id as usize];
        cursor.started.extend(awaited.into_iter().flatten());
        let (mut sum, mut past) = match step.receives() {
            true => fifos.get_mut(&(block.receive, rank, block.channel)).unwrap().pop_front().unwrap(),
            false => Default::default(),
        };
        past.extend(cursor.started.iter().copied().chain([number]));
        for (address, writes) in step.reads().map(|it| (it, false)).chain(step.writes().map(|it| (it, true)))
        {
            let cell = cell(rank, address, cursor.chunk as i32);
            let earlier = accesses.entry(cell).or_default();
            let races = earlier.iter().any(|(other, wrote)| (writes || *wrote) && !past.contains(other));
            faults.extend(races.then_some(FaultKind::Race));
            earlier.push((number, writes));
            if writes {
                faults.extend((cell.1 == BufferKind::Input).then_some(FaultKind::InputClobbered));
                memory.insert(cell, sum.clone());
            } else {
                faults.extend((!memory.contains_key(&cell)).then_some(FaultKind::UninitRead));
                sum.extend(memory.get(&cell).into_iter().flatten());
                sum.sort_unstable();
            }
        }
        cursor.moved.extend(&past);
        if step.sends() {
            fifos.entry((rank, block.send, block.channel)).or_default().push_back((sum, past));
        }
        cursor.chunk += 1;
        if cursor.chunk >= step.count {
            (cursor.chunk, cursor.started) = (0, cursor.moved.clone());
            cursor.ended.push(cursor.moved.clone());
        }
    }
    let outputs =
        whole(BufferKind::Output, outputs).filter_map(|(key, cell)| Some((key, memory.get(&cell)?.clone())));
    Outcome { faults, outputs: outputs.collect() }
}
