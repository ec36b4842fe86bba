//! Random edits of right files. The verifier must give each the verdict that running it gives.

use std::collections::BTreeMap;

use collbench_core::collective::{Algorithm, Collective};
use fastrand::Rng;

use super::export::request;
use super::{ALL_PAIRS, file, header, oracle};
use crate::BufferKind;
use crate::msccl::check::check;
use crate::msccl::document::{Action, Document};
use crate::msccl::write::Xml;
use crate::verify::FaultKind;

/// Small files with every type of step, with several chunks in a step, and with order through messages.
fn originals() -> Vec<Document> {
    let exports = [
        (Collective::AllReduce, Algorithm::Ring),
        (Collective::AllReduce, Algorithm::Tree),
        (Collective::AllReduce, Algorithm::Direct),
        (Collective::AllGather, Algorithm::Pat),
        (Collective::ReduceScatter, Algorithm::Pat),
        (Collective::AllToAll, Algorithm::Direct),
    ];
    let echo =
        ["1 -1 0: s i0 - 2, s i2 - 2 | -1 1 0: r - i0 2, r - i2 2", "0 0 0: rrcs i0 i0 2, rrcs i2 i2 2"];
    let exported =
        exports.map(|(collective, algorithm)| request(collective, algorithm, 3).write().unwrap().0);
    let texts = exported.into_iter().chain([ALL_PAIRS.into(), file(&header("allreduce", 4, true), &echo)]);
    texts.map(|text| check(text, None).document.unwrap()).collect()
}

fn mutate(document: &mut Document, random: &mut Rng) {
    let gpu = random.choice(&mut document.gpus).unwrap();
    gpu.chunks[BufferKind::Scratch as usize] = 4;
    let [(block, number), (other_block, other)] = [(); 2].map(|()| {
        let block = random.usize(..gpu.blocks.len());
        (block, random.usize(..gpu.blocks[block].steps.len()))
    });
    gpu.blocks[other_block].steps[other].signals = true;
    let steps = &mut gpu.blocks[block].steps;
    let step = &mut steps[number];
    let address = if random.bool() { &mut step.source } else { &mut step.destination };
    match random.u8(..6) {
        0 => step.dependency = None,
        1 => step.dependency = Some((other_block as i32, other as i32)),
        2 => address.offset = random.i32(0..3),
        3 => {
            address.buffer =
                random.choice([BufferKind::Input, BufferKind::Output, BufferKind::Scratch]).unwrap()
        }
        4 => {
            step.action = match step.action {
                Action::Receive => Action::ReceiveReduceCopy,
                Action::ReceiveReduceCopy => Action::Receive,
                Action::ReceiveReduceCopySend if random.bool() => Action::ReceiveReduceSend,
                Action::ReceiveReduceCopySend => Action::ReceiveCopySend,
                Action::ReceiveCopySend | Action::ReceiveReduceSend => Action::ReceiveReduceCopySend,
                Action::Copy => Action::Reduce,
                Action::Reduce => Action::Copy,
                other => other,
            };
            let reference = step.source.offset.max(step.destination.offset);
            for address in [&mut step.source, &mut step.destination].into_iter().filter(|it| it.offset < 0) {
                address.offset = reference;
            }
        }
        _ => {
            steps.swap(number, number.saturating_sub(1));
            steps.iter_mut().zip(0..).for_each(|(step, number)| step.number = number);
        }
    }
}

/// Each of `count` mutants as (the original, the mutant, its text).
pub fn mutants(count: usize, seed: u64) -> impl Iterator<Item = (Document, Document, String)> {
    let mut random = Rng::with_seed(seed);
    originals().into_iter().cycle().take(count).map(move |original| {
        let mut mutant = original.clone();
        (0..random.u8(1..4)).for_each(|_| mutate(&mut mutant, &mut random));
        let text = Xml(&mutant, "mutant").to_string();
        (original, mutant, text)
    })
}

#[test]
fn verdicts_agree_with_a_chunk_by_chunk_run() {
    let mut random = Rng::with_seed(1);
    let mut seen: BTreeMap<Option<FaultKind>, u32> = BTreeMap::new();
    for (original, mutant, text) in mutants(4000, 2) {
        let verdict = check(text.clone(), None).faults.sorted().first().map(|fault| fault.kind);
        if verdict.is_some_and(|kind| kind < FaultKind::Deadlock || kind == FaultKind::FifoDeadlock) {
            continue;
        }
        let observed = mutant.header.placements().find_map(|placement| {
            let mut outcome = oracle::run(&mutant, placement, &mut random);
            if outcome.outputs != oracle::run(&original, placement, &mut random).outputs {
                outcome.faults.insert(FaultKind::WrongResult);
            }
            outcome.faults.first().copied()
        });
        assert_eq!(verdict, observed, "{text}");
        *seen.entry(verdict).or_default() += 1;
    }
    // Valid, and the five kinds that a run can show.
    assert!(seen.len() == 6 && seen.values().all(|&count| count >= 5), "{seen:?}");
    println!("{seen:?}");
}
