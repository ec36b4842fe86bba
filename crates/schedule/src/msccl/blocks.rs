//! Spreads a rank's lanes over MSCCL blocks. A lane may talk to many peers, but a block has one peer to
//! send to and one to receive from, so a move becomes a chain of steps that dependencies hold in order.

use std::collections::{BTreeMap, HashMap};

use super::document::{Action, Address, Block, Gpu, Instruction};
use crate::BufferKind;
use crate::verify::{CellMap, Operand, Program, ProgramLane};

/// An operand that a step does not use. RCCL's loader checks it all the same, and lets -1 pass.
const UNUSED: Address = Address { buffer: BufferKind::Input, offset: -1 };

/// A (block, step) of a GPU.
type Position = (usize, usize);

/// A move of one chunk.
struct ChunkMove {
    local: Option<Address>,
    from: Vec<i32>,
    stores: Vec<Address>,
    to: Vec<i32>,
}

/// The blocks for the lanes of one rank. `program` is out of place. `aliasing` is the memory of the
/// placement in which the most chunks coincide, so that the dependencies serve every placement.
pub fn gpu(
    program: &Program,
    lanes: &[ProgramLane],
    aliasing: &CellMap,
    rank: u32,
    serves_out_of_place: bool,
) -> Result<Gpu, String> {
    let chunks = BufferKind::ALL.map(|buffer| program.memory.len(rank, buffer));
    let mut gpu = Gpu { line: 0, id: rank as i32, chunks, blocks: Vec::new() };
    for lane in lanes {
        let moves = lane.steps.clone().flat_map(|step| program.moves(step));
        let moves = moves.filter(|&number| !program.sources(number).is_empty());
        let transfers: Vec<ChunkMove> =
            moves.map(|number| transfer(program, rank, number)).collect::<Result<_, _>>()?;
        let mut spreader = Spreader {
            first_block: gpu.blocks.len(),
            gpu: &mut gpu,
            aliasing,
            serves_out_of_place,
            channel: lane.channel as i32,
            accesses: HashMap::new(),
            waited: HashMap::new(),
        };
        // Pieces become messages of their own, and a block that sent many before it received would jam.
        let single_pieces =
            lane.steps.clone().flat_map(|step| program.ports(step)).all(|port| port.pieces == 1);
        spreader.open_blocks(&transfers, single_pieces);
        transfers.iter().for_each(|transfer| spreader.add(transfer));
        // Only a lane without messages can end up with a block that does nothing.
        gpu.blocks.pop_if(|block| block.steps.is_empty());
    }
    Ok(gpu)
}

fn transfer(program: &Program, rank: u32, number: usize) -> Result<ChunkMove, String> {
    let split = |operands: &[Operand]| {
        let (mut addresses, mut peers) = (Vec::new(), Vec::new());
        for &operand in operands {
            match operand {
                Operand::Piece { port, .. } => peers.push(program.peer(port) as i32),
                Operand::Cell(cell) | Operand::ScaledCell(cell) => {
                    let name = program.memory.names(rank, cell).next();
                    let (buffer, index) = name.ok_or("it addresses another rank's buffers")?;
                    addresses.push(Address { buffer, offset: index as i32 });
                }
            }
        }
        Ok::<_, String>((addresses, peers))
    };
    let ((locals, from), (stores, to)) =
        (split(program.sources(number))?, split(program.destinations(number))?);
    match locals[..] {
        [] | [_] => Ok(ChunkMove { local: locals.first().copied(), from, stores, to }),
        _ => Err("it reduces several local chunks in one move".into()),
    }
}

/// Adds the blocks of one lane.
struct Spreader<'a> {
    gpu: &'a mut Gpu,
    aliasing: &'a CellMap,
    serves_out_of_place: bool,
    channel: i32,
    first_block: usize,
    /// For each cell, its last write and the reads since.
    accesses: HashMap<u32, (Option<Position>, Vec<Position>)>,
    /// For each (block, other block), the other's latest step that the block has waited for.
    waited: HashMap<(usize, usize), usize>,
}

impl Spreader<'_> {
    /// Gives each peer's connections a block: together where a move forwards from one to the other, and
    /// then, with `pair_peers`, where both lead to the same peer.
    fn open_blocks(&mut self, transfers: &[ChunkMove], pair_peers: bool) {
        for transfer in transfers {
            if let Some(&from) = transfer.from.last().filter(|&&from| self.receiver(from).is_none())
                && let Some(&to) = transfer.to.iter().find(|&&to| self.sender(to).is_none())
            {
                self.open(from, to);
            }
        }
        for &to in transfers.iter().flat_map(|transfer| &transfer.to) {
            if self.sender(to).is_none() {
                self.open(-1, to);
            }
        }
        for &from in transfers.iter().flat_map(|transfer| &transfer.from) {
            match (self.receiver(from), self.sender(from)) {
                (Some(_), _) => {}
                (None, Some(block)) if pair_peers && self.gpu.blocks[block].receive == -1 => {
                    self.gpu.blocks[block].receive = from;
                }
                (None, _) => self.open(from, -1),
            }
        }
        if self.gpu.blocks.len() == self.first_block {
            self.open(-1, -1);
        }
    }

    fn open(&mut self, receive: i32, send: i32) {
        let id = self.gpu.blocks.len() as i32;
        self.gpu.blocks.push(Block { line: 0, id, send, receive, channel: self.channel, steps: Vec::new() });
    }

    fn sender(&self, peer: i32) -> Option<usize> {
        (self.first_block..self.gpu.blocks.len()).find(|&block| self.gpu.blocks[block].send == peer)
    }

    fn receiver(&self, peer: i32) -> Option<usize> {
        (self.first_block..self.gpu.blocks.len()).find(|&block| self.gpu.blocks[block].receive == peer)
    }

    fn add(&mut self, transfer: &ChunkMove) {
        // Where the value so far lies, the peers that still need it, and the block of the last step.
        let (mut held, mut unserved, mut block) = (transfer.local, transfer.to.clone(), self.first_block);
        let mut store = transfer.stores.first().copied();
        for (position, &from) in transfer.from.iter().enumerate() {
            block = self.receiver(from).unwrap_or(block);
            let next = self.gpu.blocks[block].send;
            let forwards = position + 1 == transfer.from.len() && unserved.contains(&next);
            unserved.retain(|&peer| !forwards || peer != next);
            if forwards && held.is_some() && unserved.is_empty() && transfer.stores.is_empty() {
                return self.push(block, Action::ReceiveReduceSend, held, None);
            }
            let action = match (held.is_some(), forwards) {
                (false, false) => Action::Receive,
                (false, true) => Action::ReceiveCopySend,
                (true, false) => Action::ReceiveReduceCopy,
                (true, true) => Action::ReceiveReduceCopySend,
            };
            let destination = *store.get_or_insert_with(|| self.new_scratch());
            self.push(block, action, held.replace(destination), store);
        }
        for peer in unserved {
            block = self.sender(peer).unwrap_or(block);
            self.push(block, Action::Send, held, None);
        }
        for &destination in transfer.stores.iter().filter(|&&destination| Some(destination) != held) {
            self.push(block, Action::Copy, held, Some(destination));
        }
    }

    fn new_scratch(&mut self) -> Address {
        let chunks = &mut self.gpu.chunks[BufferKind::Scratch as usize];
        *chunks += 1;
        Address { buffer: BufferKind::Scratch, offset: *chunks as i32 - 1 }
    }

    fn cell(&self, address: Address) -> u32 {
        self.aliasing.local_cell(self.gpu.id as u32, address.buffer, address.offset as u32)
    }

    /// Appends a step, after a `nop` for each of its dependencies but the last.
    fn push(&mut self, block: usize, action: Action, source: Option<Address>, destination: Option<Address>) {
        let (read, written) =
            (source.map(|address| self.cell(address)), destination.map(|address| self.cell(address)));
        if action == Action::Copy && read == written && !self.serves_out_of_place {
            return;
        }
        let mut waits = self.conflicts(block, read, written);
        let last = waits.pop();
        let step = |action, source, destination, wait: Option<Position>| Instruction {
            line: 0,
            number: 0,
            action,
            source,
            destination,
            count: u32::from(action != Action::Nop),
            dependency: wait.map(|(block, step)| (block as i32, step as i32)),
            signals: false,
        };
        let nops = waits.into_iter().map(|wait| step(Action::Nop, UNUSED, UNUSED, Some(wait)));
        let steps = &mut self.gpu.blocks[block].steps;
        for each in nops.chain([step(action, source.unwrap_or(UNUSED), destination.unwrap_or(UNUSED), last)])
        {
            steps.push(Instruction { number: steps.len() as i32, ..each });
        }
        let position = (block, steps.len() - 1);
        if let Some(cell) = read {
            self.accesses.entry(cell).or_default().1.push(position);
        }
        if let Some(cell) = written {
            self.accesses.insert(cell, (Some(position), Vec::new()));
        }
    }

    /// The steps of other blocks that must end first and that `block` has not waited for. They now signal.
    fn conflicts(&mut self, block: usize, read: Option<u32>, written: Option<u32>) -> Vec<Position> {
        let accesses = |cell: Option<u32>| cell.and_then(|cell| self.accesses.get(&cell));
        let writes = [read, written].into_iter().filter_map(|cell| accesses(cell)?.0);
        let mut latest: BTreeMap<usize, usize> = BTreeMap::new();
        for (other, step) in
            writes.chain(accesses(written).into_iter().flat_map(|(_, reads)| reads.iter().copied()))
        {
            if other != block && self.waited.get(&(block, other)).is_none_or(|&waited| waited < step) {
                latest.entry(other).and_modify(|latest| *latest = step.max(*latest)).or_insert(step);
            }
        }
        for (&other, &step) in &latest {
            self.waited.insert((block, other), step);
            self.gpu.blocks[other].steps[step].signals = true;
        }
        latest.into_iter().collect()
    }
}
