//! Checks what a document refers to: ids, peers, channels, chunks and dependencies.

use super::document::{Action, Block, Document, FileFault, FileLocation, Gpu, Header, Instruction};
use crate::BufferKind;
use crate::verify::{FaultKind, Faults};

/// Whether every id is its element's position, without which nothing else can be looked up.
pub fn check_ids(document: &Document, faults: &mut Faults<FileFault>) -> bool {
    let before = faults.count();
    let Document { header, gpus } = document;
    let count_up = ids_count_up("gpu", gpus.iter().map(|gpu| (gpu.id, gpu.site())), faults);
    if count_up && gpus.len() != header.ranks as usize {
        let cause = format!("ngpus is {}, but the file has {} <gpu>", header.ranks, gpus.len());
        faults.at(FaultKind::BadId, FileLocation::line(header.line), cause);
    }
    for gpu in gpus {
        ids_count_up("tb", gpu.blocks.iter().map(|block| (block.id, gpu.block_site(block))), faults);
        for block in &gpu.blocks {
            if let Some((step, position)) = block.steps.iter().zip(0..).find(|(step, at)| step.number != *at)
            {
                let cause = format!("s=\"{}\", but its position in the block is {position}", step.number);
                faults.at(FaultKind::BadId, gpu.step_site(block, step), cause);
            }
        }
    }
    faults.count() == before
}

/// Reports the first of the sorted ids that breaks the sequence from 0.
fn ids_count_up(
    element: &str,
    ids: impl Iterator<Item = (i32, FileLocation)>,
    faults: &mut Faults<FileFault>,
) -> bool {
    let Some(((id, site), position)) = ids.zip(0..).find(|((id, _), position)| id != position) else {
        return true;
    };
    let cause = match id {
        ..0 => "the id is negative".into(),
        _ if id < position => format!("another <{element}> has the same id"),
        _ => format!("no <{element}> has the id {position}, and ids must count from 0 without gaps"),
    };
    faults.at(FaultKind::BadId, site, cause);
    false
}

/// Checks a document whose ids are right.
pub fn check_references(document: &Document, faults: &mut Faults<FileFault>) {
    let header = &document.header;
    for (gpu, block) in document.blocks() {
        check_peers(header, gpu, block, faults);
        for step in &block.steps {
            let site = gpu.step_site(block, step);
            check_bounds(header, gpu, step, site, faults);
            if let Some(cause) = bad_dependency(gpu, step) {
                faults.at(FaultKind::BadDep, site, cause);
            }
        }
    }
}

fn check_peers(header: &Header, gpu: &Gpu, block: &Block, faults: &mut Faults<FileFault>) {
    let site = gpu.block_site(block);
    let first_user = |uses: fn(&Instruction) -> bool| block.steps.iter().find(|step| uses(step));
    let ends = [
        ("send", block.send, first_user(Instruction::sends)),
        ("recv", block.receive, first_user(Instruction::receives)),
    ];
    for (name, peer, user) in ends {
        if peer == gpu.id {
            faults.at(FaultKind::BadPeer, site, format_args!("{name}=\"{peer}\" is the block's own rank"));
        } else if !(-1..header.ranks as i32).contains(&peer) {
            let cause = format!("{name}=\"{peer}\" is neither -1 nor a rank in 0..{}", header.ranks - 1);
            faults.at(FaultKind::BadPeer, site, cause);
        } else if let (-1, Some(step)) = (peer, user) {
            let cause = format!("the step needs a peer, but its block has {name}=\"-1\"");
            faults.at(FaultKind::BadPeer, gpu.step_site(block, step), cause);
        }
    }
    if !(0..header.channels as i32).contains(&block.channel) {
        let cause = format!("chan=\"{}\" is outside 0..{}", block.channel, header.channels - 1);
        faults.at(FaultKind::BadChannel, site, cause);
    }
}

fn check_bounds(
    header: &Header,
    gpu: &Gpu,
    step: &Instruction,
    site: FileLocation,
    faults: &mut Faults<FileFault>,
) {
    let (input_blocks, output_blocks) = header.collective.blocks(header.ranks);
    for address in step.addresses() {
        let declared = i64::from(gpu.chunks[address.buffer as usize]);
        let (attribute, real) = match address.buffer {
            BufferKind::Input => ("i_chunks", input_blocks as i64 * i64::from(header.block_chunks())),
            BufferKind::Output => ("o_chunks", output_blocks as i64 * i64::from(header.block_chunks())),
            BufferKind::Scratch => ("s_chunks", declared),
        };
        let end = i64::from(address.offset) + i64::from(step.count);
        let cause = match address.offset {
            ..0 => "starts before the buffer".into(),
            _ if end > declared => format!("goes beyond {attribute}=\"{declared}\""),
            _ if end > real => format!("goes beyond the {real} chunks that nchunksperloop gives this buffer"),
            _ => continue,
        };
        let cause = format!("{address} with cnt=\"{}\" {cause}", step.count);
        faults.at(FaultKind::OutOfBounds, site, cause);
    }
}

fn bad_dependency(gpu: &Gpu, step: &Instruction) -> Option<String> {
    let (block, number) = step.dependency?;
    let cause = match gpu.step(block, number) {
        None => "does not exist".into(),
        Some(target) if target.action == Action::Nop => {
            format!("is a nop (line {}) and never signals", target.line)
        }
        Some(target) if !target.signals => {
            format!("has hasdep=\"0\" (line {}) and never signals", target.line)
        }
        Some(_) => return None,
    };
    Some(format!("it waits for tb {block} step {number}, which {cause}"))
}
