//! Takes a file's text through every check, once for each placement that it claims.

use collbench_core::collective::{Placement, Protocol};
use collbench_core::event::Direction;

use super::document::{ACTIONS, Address, Document, FileFault, FileLocation, Instruction, spelling};
use super::{parse, structure};
use crate::verify::{
    self, CellMap, Fault, FaultKind, Faults, Operand, Ordering, Program, Proof, Rules, StepId,
};

/// All that checking a file found.
pub struct CheckedFile {
    /// Present if the attributes and ids are right.
    pub document: Option<Document>,
    pub faults: Faults<FileFault>,
    /// One for each placement, if there are no faults.
    pub proofs: Vec<(Program, Proof)>,
}

/// The messages that a connection holds in MSCCL and RCCL.
pub fn upstream_depth(protocol: Protocol) -> u32 {
    if protocol == Protocol::Simple { 2 } else { 8 }
}

/// Checks a file, under `protocol` if a configuration overrides its own.
pub fn check(text: String, protocol: Option<Protocol>) -> CheckedFile {
    let mut faults = Faults::default();
    let mut document = parse::parse(&text, &mut faults).filter(|it| structure::check_ids(it, &mut faults));
    drop(text);
    let mut proofs = Vec::new();
    if let Some(document) = &mut document {
        document.header.protocol = protocol.unwrap_or(document.header.protocol);
        structure::check_references(document, &mut faults);
        for placement in document.header.placements() {
            // The second placement would mostly repeat the faults of the first.
            if faults.is_empty() {
                let root = proofs.first().and_then(|(_, proof): &(Program, Proof)| proof.root);
                proofs.extend(prove(document, placement, root, &mut faults));
            }
        }
    }
    if !faults.is_empty() {
        proofs.clear();
    }
    CheckedFile { document, faults, proofs }
}

fn prove(
    document: &Document,
    placement: Placement,
    root: Option<u32>,
    faults: &mut Faults<FileFault>,
) -> Option<(Program, Proof)> {
    let header = &document.header;
    let steps = Steps::of(document);
    let mut program = match program(document, placement, &steps) {
        Ok(program) => program,
        Err(cause) => {
            let cause = format!("too large to check: {cause}");
            faults.at(FaultKind::BadValue, FileLocation::line(header.line), cause);
            return None;
        }
    };
    let step_name = |id: StepId| {
        let (site, step) = steps.find(id);
        format!("{site} ({}, line {})", spelling(&ACTIONS, step.action), site.line)
    };
    let fifo_depth = upstream_depth(header.protocol);
    let rules = Rules { ordering: Ordering::Pieces, fifo_depth, root, scaling: false, step_name: &step_name };
    let mut found = Faults::default();
    let proof = verify::verify(&mut program, rules, &mut found);
    faults.absorb(found, |Fault { kind, message, steps: ids, rank }| {
        let mut sites = ids.iter().map(|&id| steps.find(id).0);
        let fallback =
            rank.map_or(FileLocation::line(header.line), |rank| document.gpus[rank as usize].site());
        let message = match kind {
            FaultKind::Race | FaultKind::UninitRead | FaultKind::WrongResult | FaultKind::InputClobbered => {
                format!("{} place, {message}", if placement == Placement::In { "in" } else { "out of" })
            }
            _ => message,
        };
        FileFault { kind, message, site: sites.next().unwrap_or(fallback), related: sites.collect() }
    });
    proof.map(|proof| (program, proof))
}

/// A lane for each block and a step for each `step`, with a move for each of its chunks.
fn program(document: &Document, placement: Placement, steps: &Steps) -> Result<Program, String> {
    let header = &document.header;
    if document.steps().map(|step| u64::from(step.count)).sum::<u64>() > Program::MAX_MOVES {
        return Err(format!("the steps move more than {} chunks", Program::MAX_MOVES));
    }
    let scratch: Vec<u64> = document.gpus.iter().map(|gpu| gpu.scratch_used().into()).collect();
    let memory =
        CellMap::new(header.collective, placement, header.ranks, header.block_chunks().into(), &scratch)
            .ok_or_else(|| {
                format!("the buffers of all ranks hold more than {} chunks", CellMap::MAX_CELLS)
            })?;
    let mut program = Program::new(memory.clone());
    for (gpu, block) in document.blocks() {
        let rank = gpu.id as u32;
        program.add_lane(rank, block.channel as u32, block.id as u32);
        for step in &block.steps {
            program.add_step(step.dependency.map(|(block, number)| steps.id(gpu.id, block, number)));
            let receive =
                step.receives().then(|| program.add_port(Direction::Recv, block.receive as u32, step.count));
            let send = step.sends().then(|| program.add_port(Direction::Send, block.send as u32, step.count));
            for index in 0..step.count {
                let cell =
                    |at: Address| Operand::Cell(memory.cell(rank, at.buffer, at.offset as u32 + index));
                let piece = |port| Operand::Piece { port, index };
                let sources = step.reads().map(cell).chain(receive.map(piece));
                program.add_move(sources, step.writes().map(cell).into_iter().chain(send.map(piece)), false);
            }
        }
    }
    Ok(program)
}

/// Converts between the verifier's step numbers and the steps of a document whose ids are right.
pub struct Steps<'a> {
    document: &'a Document,
    /// For each GPU, the position of its first block among all blocks.
    first_blocks: Vec<usize>,
    /// For each block, its first step. Then the number of steps.
    first_steps: Vec<StepId>,
}

impl<'a> Steps<'a> {
    pub fn of(document: &'a Document) -> Self {
        let (mut first_blocks, mut first_steps) = (Vec::new(), vec![0]);
        for gpu in &document.gpus {
            first_blocks.push(first_steps.len() - 1);
            for block in &gpu.blocks {
                first_steps.push(first_steps[first_steps.len() - 1] + block.steps.len() as u32);
            }
        }
        Self { document, first_blocks, first_steps }
    }

    pub fn id(&self, gpu: i32, block: i32, step: i32) -> StepId {
        self.first_steps[self.first_blocks[gpu as usize] + block as usize] + step as u32
    }

    pub fn find(&self, id: StepId) -> (FileLocation, &'a Instruction) {
        let lane = self.first_steps.partition_point(|&first| first <= id) - 1;
        let rank = self.first_blocks.partition_point(|&first| first <= lane) - 1;
        let gpu = &self.document.gpus[rank];
        let block = &gpu.blocks[lane - self.first_blocks[rank]];
        let step = &block.steps[(id - self.first_steps[lane]) as usize];
        (gpu.step_site(block, step), step)
    }
}
