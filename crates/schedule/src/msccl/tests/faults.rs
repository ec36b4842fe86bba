//! Each kind of fault is found and placed, and what only looks like one is let through.

use super::schedules::assert_schedules_hold;
use super::{ALL_PAIRS, file, header, load, report};
use crate::msccl::document::FileFault;
use crate::verify::FaultKind::{self, *};

#[track_caller]
fn first_fault(text: &str) -> FileFault {
    report(text).faults.first().expect("a fault").clone()
}

#[track_caller]
fn assert_fault(text: &str, kind: FaultKind, words: &str) {
    let fault = first_fault(text);
    assert!(fault.kind == kind && fault.message.contains(words), "{fault:?}");
}

#[test]
fn one_edit_gives_its_fault_and_line() {
    for (old, new, kind, line) in [
        ("</tb>", "</gpu>", Malformed, 13),
        ("<algo ", "<algorithm ", Malformed, 4),
        (r#"cnt="1""#, r#"cnt="1" cnt="1""#, Malformed, 7),
        ("</algo>", "</algo><algo/>", Malformed, 117),
        ("</algo>", "</algo>text", Malformed, 117),
        (r#" ngpus="4""#, "", MissingAttribute, 4),
        (r#" hasdep="0""#, "", MissingAttribute, 7),
        (r#"proto="LL""#, r#"proto="LL64""#, BadValue, 4),
        (r#"cnt="1""#, r#"cnt="0""#, BadValue, 7),
        (r#"cnt="1""#, r#"cnt="1.0""#, BadValue, 7),
        (r#"srcoff="0""#, r#"srcoff="4294967296""#, BadValue, 7),
        (r#"hasdep="0""#, r#"hasdep="2""#, BadValue, 7),
        (r#"type="re""#, r#"type="res""#, BadValue, 10),
        (r#"inplace="1" outofplace="1""#, r#"inplace="0" outofplace="0""#, BadValue, 4),
        (r#"minBytes="0" maxBytes="0""#, r#"minBytes="9" maxBytes="8""#, BadValue, 4),
        (r#"4" ngpus="4" coll="allreduce""#, r#"6" ngpus="4" coll="allgather""#, BadValue, 4),
        (r#"ngpus="4""#, r#"ngpus="5""#, BadId, 4),
        (r#"<tb id="3""#, r#"<tb id="4""#, BadId, 26),
        (r#"s="1" type"#, r#"s="2" type"#, BadId, 8),
        (r#"send="1""#, r#"send="0""#, BadPeer, 14),
        (r#"recv="1""#, r#"recv="-1""#, BadPeer, 16),
        (r#"chan="0""#, r#"chan="-1""#, BadChannel, 6),
        (r#"send="2""#, r#"send="1""#, DuplicateConnection, 21),
        (r#"s_chunks="3""#, r#"s_chunks="2""#, OutOfBounds, 12),
        (r#"srcoff="0""#, r#"srcoff="-1""#, OutOfBounds, 7),
        (r#"depid="1" deps="1""#, r#"depid="1" deps="0""#, BadDep, 8),
        (r#"depid="1" deps="1""#, r#"depid="0" deps="2""#, BadDep, 8),
        (r#"depid="1" deps="1""#, r#"depid="-2" deps="1""#, BadDep, 8),
        (r#"s="3" type="r""#, r#"s="3" type="rcs""#, Unmatched, 18),
        (r#"dstoff="-1" cnt="1""#, r#"dstoff="-1" cnt="2""#, CountMismatch, 15),
        (r#"depid="1" deps="1""#, r#"depid="0" deps="5""#, Deadlock, 8),
        (r#"depid="0" deps="5""#, r#"depid="-1" deps="5""#, Race, 17),
        (r#"type="cpy""#, r#"type="re""#, UninitRead, 7),
        (r#"srcbuf="s" srcoff="1""#, r#"srcbuf="s" srcoff="0""#, WrongResult, 12),
    ] {
        assert!(ALL_PAIRS.contains(old), "{old}");
        let fault = first_fault(&ALL_PAIRS.replacen(old, new, 1));
        assert_eq!((fault.kind, fault.site.line), (kind, line), "{new}: {fault:?}");
    }
}

#[test]
fn a_race_names_both_steps() {
    let fault = first_fault(&ALL_PAIRS.replacen(r#"depid="2" deps="1""#, r#"depid="1" deps="1""#, 1));
    let mut steps: Vec<_> =
        [fault.site].iter().chain(&fault.related).map(|it| (it.gpu, it.block, it.step)).collect();
    steps.sort();
    assert_eq!((fault.kind, steps), (Race, vec![(Some(0), Some(0), Some(4)), (Some(0), Some(2), Some(1))]));
}

#[test]
fn adding_twice_is_not_adding_once() {
    let text = ALL_PAIRS.replacen(r#"srcbuf="s" srcoff="1""#, r#"srcbuf="s" srcoff="0""#, 1);
    assert_fault(&text, WrongResult, "lacks i[0] of gpu 2, and has a surplus of i[0] of gpu 1");
}

#[test]
fn each_placement_is_checked() {
    let exchange = ["1 -1 0: s i0 - 1 | -1 1 0: rrc i0 o0 1", "0 -1 0: s i0 - 1 | -1 0 0: rrc i0 o0 1"];
    assert!(report(&file(&header("allreduce", 1, false), &exchange)).valid);
    assert_fault(&file(&(header("allreduce", 1, true) + r#" outofplace="1""#), &exchange), Race, "in place");
    let through_input = ["1 1 0: s i0 - 1, rrc i0 i0 1, cpy i0 o0 1", "0 0 0: s i0 - 1, rrc i0 o0 1"];
    assert!(report(&file(&header("allreduce", 1, true), &through_input)).valid);
    assert_fault(&file(&header("allreduce", 1, false), &through_input), InputClobbered, "i[0]");
}

#[test]
fn messages_order_blocks_and_the_schedule_gains_a_wait() {
    // Block 1 of gpu 0 may read o[0] only because its message was sent in answer to a later one of block 0.
    let gpus = ["1 -1 0: cpy i0 o0 1, s i1 - 1 | -1 1 0: r - o1 1, cpy o0 o2 1", "0 0 0: rcs - o0 1"];
    let text = file(&header("custom", 3, false), &gpus);
    assert_schedules_hold(&load(&text));
    let too_early = ["1 -1 0: s i1 - 1, cpy i0 o0 1 | -1 1 0: r - o1 1, cpy o0 o2 1", gpus[1]];
    assert_fault(&file(&header("custom", 3, false), &too_early), Race, "o[0]");
}

#[test]
fn a_message_orders_chunk_by_chunk() {
    let echo = |first: u32| {
        let own = format!("1 -1 0: s i{first} - 2 | -1 1 0: r - i1 2");
        file(&header("custom", 4, true), &[&own, "0 0 0: rcs - s0 2"])
    };
    assert_schedules_hold(&load(&echo(1)));
    // The first chunk comes back to i[1], which the send may not have read yet.
    assert_fault(&echo(0), Race, "i[1]");
}

#[test]
fn overlapping_operands_race() {
    assert_fault(&file(&header("custom", 3, true), &["-1 -1 0: cpy i0 o1 2"]), Race, "with itself");
    assert!(report(&file(&header("custom", 3, true), &["-1 -1 0: cpy i0 o0 2"])).valid);
}

#[test]
fn long_chains_of_waits_order_more_pairs_than_one_batch_holds() {
    let chain = |last_wait: &str| {
        let writes: Vec<String> = (0..300).map(|chunk| format!("cpy i0 s{chunk} 1 !")).collect();
        let blocks = format!(
            "-1 -1 0: {} | -1 -1 0: cpy i0 s300 1 {last_wait} ! | -1 -1 0: cpy s0 o0 300 @1.0",
            writes.join(",")
        );
        file(&header("custom", 300, false), &[&blocks])
    };
    assert!(report(&chain("@0.299")).valid);
    assert_eq!(report(&chain("@0.297")).faults_found, 2);
}

#[test]
fn fifo_depth_follows_the_protocol() {
    let gpu =
        |peer: u32| format!("{peer} {peer} 0: s i0 - 1, s i1 - 1, s i2 - 1, r - o0 1, r - o1 1, r - o2 1");
    let text = file(&header("custom", 3, false), &[&gpu(1), &gpu(0)]);
    assert_fault(&text, FifoDeadlock, "waits for room in the FIFO to gpu 1");
    assert_schedules_hold(&load(&text.replace("Simple", "LL128")));
}

#[test]
fn reduces_that_feed_each_other_are_not_fused() {
    let text = file(&header("custom", 2, true), &["-1 -1 0: re i1 i0 1, re o0 i0 1, re i1 i0 1"]);
    let file = load(&text);
    let shape = super::schedules::shape(&file, collbench_core::collective::Placement::In, 2, 1);
    assert_eq!(file.schedule(&shape, false).unwrap().lanes[0].loops[0].steps.len(), 3);
}

#[test]
fn huge_numbers_and_deep_nesting_are_refused_without_allocating() {
    assert_fault(&file(&header("allreduce", 2_000_000_000, true), &[""]), BadValue, "too large");
    let far =
        file(&header("custom", 1, true), &["-1 -1 0: cpy i0 s2000000000 1"]).replace("999", "2147483647");
    assert_fault(&far, BadValue, "too large");
    assert_fault(&ALL_PAIRS.replacen("<tb", &"<x>".repeat(100_000), 1), Malformed, "nested");
    assert_fault("", Malformed, "no XML element");
    // 2^100 terms.
    let doubling = format!("-1 -1 0: {}", vec!["re i0 i0 1"; 100].join(","));
    assert_fault(&file(&header("allreduce", 1, true), &[&doubling]), WrongResult, "times i[0] of gpu 0");
}

#[test]
fn no_cut_of_a_file_is_valid() {
    let whole = ALL_PAIRS.trim_end();
    for end in (0..whole.len()).step_by(37) {
        assert_eq!(first_fault(&whole[..end]).kind, Malformed, "{end}");
    }
}
