//! Lays a program out for the kernel. Each block has an image of the same length, whose start it copies to
//! shared memory in one go: its head, its lanes' heads and ports, and as many lanes' items as fit.

use bytemuck::{Pod, Zeroable};
use collbench_schedule::flat::{FlatLane, FlatProgram, QUEUE_DEPTH, Word};

use super::blocks::{Blocks, HELPER_WARPS, Placed};
use crate::executor::most_items;
use crate::executor::status::REPORTING_LANES;

/// Shared memory is taken from the L1 cache, which the workers need for their loads in flight.
const MAX_STAGED_BYTES: usize = 24 << 10;

pub struct Image {
    pub bytes: Vec<u8>,
    pub block_stride: u32,
    pub staged_bytes: u32,
    pub lanes_per_block: u16,
    pub entry_bytes: u64,
    pub shared_bytes: u64,
}

/// The size of `Entry` in `kernels/program.cuh`.
const ENTRY_HEAD_BYTES: usize = 64;

/// Mirrors `BlockHead` in `kernels/program.cuh`.
type BlockHead = [u8; 32];

/// Mirrors `LaneHead` in `kernels/program.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LaneHead {
    first_warp: u32,
    workers: u32,
    steps: u32,
    ports: u32,
    ports_offset: u32,
    items_offset: u32,
    items_staged: u32,
    counts_offset: u32,
    index: u32,
    traced_steps: u32,
    trace_address: u64,
}

/// A block's image, whose lanes do not yet know where their working memory starts.
struct Draft {
    bytes: Vec<u8>,
    heads: Vec<LaneHead>,
    staged_bytes: usize,
}

/// `traces` gives each lane's address for records, and how many steps it may record.
pub fn build(program: &FlatProgram, blocks: &Blocks, traces: &[(u64, u64)]) -> Image {
    let drafts: Vec<Draft> = blocks.lanes.iter().map(|lanes| draft(program, lanes, traces)).collect();
    let block_stride = drafts.iter().map(|draft| draft.bytes.len()).max().unwrap_or(0).next_multiple_of(128);
    let staged_bytes = drafts.iter().map(|draft| draft.staged_bytes).max().unwrap_or(0) as u32;
    let lanes_per_block = blocks.lanes.iter().map(Vec::len).max().unwrap_or(0);
    let items = program.lanes.iter().map(most_items).max().unwrap_or(0);
    // The workers read one word ahead.
    let entry_bytes = ENTRY_HEAD_BYTES + (items + 1) * size_of::<Word>();
    let mut image = Image {
        bytes: Vec::new(),
        block_stride: block_stride as u32,
        staged_bytes,
        lanes_per_block: lanes_per_block as u16,
        entry_bytes: entry_bytes as u64,
        shared_bytes: 0,
    };
    for mut draft in drafts {
        // After the staged bytes come the lanes' queues, and then their ports' counts.
        let mut used = staged_bytes + (lanes_per_block * QUEUE_DEPTH * entry_bytes) as u32;
        for head in &mut draft.heads {
            head.counts_offset = used;
            used += head.ports * size_of::<[u64; 2]>() as u32;
        }
        image.shared_bytes = image.shared_bytes.max(u64::from(used));
        let heads: &[u8] = bytemuck::cast_slice(&draft.heads);
        draft.bytes[size_of::<BlockHead>()..][..heads.len()].copy_from_slice(heads);
        draft.bytes.resize(block_stride, 0);
        image.bytes.append(&mut draft.bytes);
    }
    image
}

fn draft(program: &FlatProgram, lanes: &[Placed], traces: &[(u64, u64)]) -> Draft {
    let mut bytes = vec![u8::MAX; size_of::<BlockHead>() + lanes.len() * size_of::<LaneHead>()];
    let mut heads = Vec::new();
    let mut first_warp = 0;
    for (&Placed { index, workers }, slot) in lanes.iter().zip(0..) {
        let (lane, (trace_address, traced_steps)) = (&program.lanes[index], traces[index]);
        heads.push(LaneHead {
            first_warp,
            workers,
            steps: lane.step_count() as u32,
            ports: lane.ports.len() as u32,
            ports_offset: bytes.len() as u32,
            index: (index as u64 % REPORTING_LANES) as u32,
            traced_steps: traced_steps as u32,
            trace_address,
            ..LaneHead::zeroed()
        });
        bytes[first_warp as usize..][..(HELPER_WARPS + workers) as usize].fill(slot);
        first_warp += HELPER_WARPS + workers;
        bytes.extend_from_slice(bytemuck::cast_slice(&lane.ports));
    }
    let mut staged_bytes = bytes.len();
    for (head, placed) in heads.iter_mut().zip(lanes) {
        head.items_offset = bytes.len() as u32;
        write_items(&program.lanes[placed.index], &mut bytes);
        if bytes.len() <= MAX_STAGED_BYTES {
            (head.items_staged, staged_bytes) = (1, bytes.len());
        }
    }
    Draft { bytes, heads, staged_bytes }
}

fn write_items(lane: &FlatLane, bytes: &mut Vec<u8>) {
    for each in &lane.loops {
        // Mirrors `LoopHead`.
        let head = [each.passes, each.steps.len() as u32, each.items.len() as u32, 0, 0, 0, 0, 0];
        bytes.extend_from_slice(bytemuck::bytes_of(&head));
        bytes.extend_from_slice(bytemuck::cast_slice(&each.items));
    }
}
