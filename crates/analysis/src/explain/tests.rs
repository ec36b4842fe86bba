//! Made-up traces whose critical path and culprit are known. `tests/explain/` has real ones.

use collbench_core::event::{Direction, KernelStep, Message, Operands, ProxyStep, Trace};
use collbench_run::RunWriter;
use collbench_run::samples::{START_NS, manifest, measured, ring_trace};

use super::path::{RankOrLink, Segment};
use super::*;

/// A step of lane 0, from `start_ns` after the operation's start.
fn step(rank: u32, start_ns: u64, phase_ns: [u64; 4]) -> KernelStep {
    let (channel, lane, index, received, sent) = Default::default();
    let (start_ns, operands) = (START_NS + start_ns, Operands { reads: [1, 0, 1], writes: [0, 0, 1] });
    KernelStep { rank, channel, lane, index, received, sent, bytes: 4096, start_ns, phase_ns, operands }
}

fn message(peer: u32, number: u32) -> Option<Message> {
    Some(Message { peer, number })
}

fn proxy(
    rank: u32,
    direction: Direction,
    (peer, number): (u32, u32),
    start_ns: u64,
    phase_ns: [u64; 3],
) -> ProxyStep {
    let (message, start_ns) = (Message { peer, number }, START_NS + start_ns);
    ProxyStep { rank, channel: 0, direction, message, bytes: 64 << 10, start_ns, phase_ns }
}

/// (part, rank, peer, length), from the operation's start.
fn in_order(segments: Vec<Segment>) -> Vec<(Part, u32, Option<u32>, u64)> {
    let flat =
        |Segment { part, subject: RankOrLink { rank, peer }, length_ns }| (part, rank, peer, length_ns);
    segments.into_iter().rev().map(flat).collect()
}

fn path_of(kernel: Vec<KernelStep>, proxy: Vec<ProxyStep>) -> Vec<(Part, u32, Option<u32>, u64)> {
    in_order(path::follow(&Index::new(&Trace { kernel, proxy, ..Trace::default() })))
}

/// The suspects in a run of one-operation cells, as (rank, peer, evidence).
fn suspects_in(engine: Engine, traces: impl IntoIterator<Item = Trace>) -> Vec<(u32, Option<u32>, String)> {
    suspects_on([0, 0, 1, 1], engine, traces)
}

/// `nodes` has each rank's node.
fn suspects_on(
    nodes: [u32; 4],
    engine: Engine,
    traces: impl IntoIterator<Item = Trace>,
) -> Vec<(u32, Option<u32>, String)> {
    let mut cells: Vec<_> =
        traces.into_iter().zip(0..).map(|(trace, cell)| measured(cell, vec![trace])).collect();
    cells.iter_mut().for_each(|cell| (cell.row.cell.engine, cell.row.virtual_nodes) = (engine, false));
    let folder = tempfile::tempdir().unwrap();
    let mut manifest = manifest(cells.len() as u32);
    manifest.devices.iter_mut().zip(nodes).for_each(|(device, node)| device.node = node);
    RunWriter::create(folder.path(), manifest).unwrap().record(&mut cells).unwrap();
    let run = Run::open(folder.path()).unwrap();
    explain(&run, None)
        .unwrap()
        .suspects
        .into_iter()
        .map(|each| (each.rank, each.peer, each.evidence))
        .collect()
}

/// A ring of four in which every step starts when its message is there. `move_ns` takes the rank and the step.
fn simulated_ring(move_ns: impl Fn(u32, u32) -> u64) -> Trace {
    const STEPS: u32 = 30;
    let (mut kernel, mut ends_ns) = (Vec::new(), [0u64; 4]);
    for index in 0..STEPS {
        let before_ns = ends_ns;
        for (rank, next, previous) in (0..4).map(|rank| (rank, (rank + 1) % 4, (rank + 3) % 4)) {
            let start_ns = before_ns[rank as usize];
            let phase_ns =
                [0, before_ns[previous as usize].saturating_sub(start_ns), 0, move_ns(rank, index)];
            // The last steps keep their result.
            let sent = message(next, index).filter(|_| index < STEPS - 5);
            let operands =
                Operands { reads: [1, 0, 1], writes: if sent.is_some() { [0, 0, 1] } else { [1, 0, 0] } };
            let received = index.checked_sub(1).and_then(|number| message(previous, number));
            kernel.push(KernelStep { index, received, sent, operands, ..step(rank, start_ns, phase_ns) });
            ends_ns[rank as usize] += phase_ns.iter().sum::<u64>();
        }
    }
    kernel.sort_by_key(|step| step.rank);
    Trace { kernel, ..Trace::default() }
}

#[test]
fn a_wait_for_a_late_sender_is_its_launch_and_its_move() {
    let sender = KernelStep { sent: message(1, 0), ..step(0, 500, [0, 0, 0, 200]) };
    let receiver = KernelStep { received: message(0, 0), ..step(1, 0, [0, 730, 0, 100]) };
    let expected = [
        (Part::LaunchSkew, 0, None, 500),
        (Part::Moving, 0, None, 200),
        (Part::PeerWait, 1, None, 30),
        (Part::Moving, 1, None, 100),
    ];
    assert_eq!(path_of(vec![sender, receiver], vec![]), expected);
    // Without the sender's step, all that is known is the wait.
    assert_eq!(
        path_of(vec![receiver], vec![]),
        [(Part::PeerWait, 1, None, 730), (Part::Moving, 1, None, 100)]
    );
}

#[test]
fn a_wait_for_credit_leads_to_the_step_that_freed_the_slot() {
    let sender = KernelStep { sent: message(1, 8), ..step(0, 0, [0, 0, 940, 500]) };
    let frees = KernelStep { received: message(0, 0), ..step(1, 0, [0, 0, 0, 900]) };
    let later = KernelStep { received: message(0, 1), ..step(1, 900, [0, 0, 0, 20]) };
    let expected =
        [(Part::Moving, 1, None, 900), (Part::CreditWait, 0, None, 40), (Part::Moving, 0, None, 500)];
    assert_eq!(path_of(vec![sender, frees, later], vec![]), expected);
}

#[test]
fn a_wait_for_another_lane_leads_to_it() {
    let steps = vec![step(0, 0, [0, 0, 0, 300]), KernelStep { lane: 1, ..step(0, 0, [310, 0, 0, 50]) }];
    let expected = [(Part::Moving, 0, None, 300), (Part::LaneWait, 0, None, 10), (Part::Moving, 0, None, 50)];
    assert_eq!(path_of(steps, vec![]), expected);
}

#[test]
fn a_message_between_nodes_goes_through_both_proxies() {
    let kernel = vec![
        KernelStep { sent: message(1, 0), ..step(0, 0, [0, 0, 0, 100]) },
        KernelStep { received: message(0, 0), ..step(1, 0, [0, 1010, 0, 70]) },
    ];
    let proxies = vec![
        proxy(0, Direction::Send, (1, 0), 0, [120, 5, 300]),
        proxy(1, Direction::Recv, (0, 0), 0, [990, 10, 90]),
    ];
    let expected = [
        (Part::Moving, 0, None, 100),
        (Part::Network, 0, None, 20),
        (Part::CreditWait, 0, Some(1), 5),
        (Part::Network, 0, Some(1), 875),
        (Part::PeerWait, 1, None, 10),
        (Part::Moving, 1, None, 70),
    ];
    assert_eq!(path_of(kernel, proxies), expected);
}

#[test]
fn the_parts_add_up_whatever_the_clocks_say_and_whichever_steps_are_missing() {
    for seed in 0..500 {
        let (mut rng, mut trace) = (fastrand::Rng::with_seed(seed), ring_trace(4, 2, 12));
        let offsets_ns = [(); 4].map(|()| rng.u64(..5000));
        trace.kernel.iter_mut().for_each(|step| step.start_ns += offsets_ns[step.rank as usize]);
        trace.proxy.iter_mut().for_each(|step| step.phase_ns = step.phase_ns.map(|_| rng.u64(..4000)));
        trace.kernel.retain(|_| rng.u8(..20) > 0);
        trace.proxy.retain(|_| rng.u8(..20) > 0);
        let (start_ns, end_ns) = Trace { proxy: vec![], ..trace.clone() }.extent_ns().unwrap();
        for segments in [path::follow(&Index::new(&trace)), path::outline(&Index::new(&trace))] {
            assert_eq!(
                segments.iter().map(|segment| segment.length_ns).sum::<u64>(),
                end_ns - start_ns,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn of_nccl_only_the_late_start_and_the_wire_are_known() {
    let kernel = vec![step(0, 0, [0, 0, 0, 1000]), step(1, 300, [0, 0, 0, 650])];
    let sends = [(0, 200), (1, 250), (2, 800)]
        .map(|(number, at)| proxy(0, Direction::Send, (1, number), at, [0, 0, 150]));
    let trace = Trace { kernel, proxy: sends.into(), ..Trace::default() };
    let expected =
        [(Part::LaunchSkew, 1, None, 300), (Part::Unseen, 0, None, 450), (Part::Network, 0, Some(1), 250)];
    assert_eq!(in_order(path::outline(&Index::new(&trace))), expected);
}

#[test]
fn the_slow_rank_is_named_and_not_those_that_wait_for_it() {
    let ring = || simulated_ring(|rank, _| if rank == 2 { 2000 } else { 1000 });
    let [(2, None, evidence)] = &suspects_in(Engine::Native, [ring(), ring(), ring()])[..] else { panic!() };
    assert!(
        evidence.contains("2.00 times") && evidence.contains("90 steps") && !evidence.contains("link"),
        "{evidence}"
    );
    // The same times from NCCL would not be those of moves.
    assert_eq!(suspects_in(Engine::Nccl, [ring(), ring(), ring()]), []);
}

#[test]
fn a_link_in_a_node_is_named_only_if_its_sender_is_known_to_be_fast_otherwise() {
    let ring = || simulated_ring(|rank, index| if rank == 2 && index < 25 { 2000 } else { 1000 });
    assert!(matches!(suspects_in(Engine::Native, [ring()])[..], [(2, Some(3), _)]));
    let mut few_others = ring();
    few_others.kernel.retain(|step| step.index < 28);
    let [(2, None, evidence)] = &suspects_in(Engine::Native, [few_others])[..] else { panic!() };
    assert!(evidence.contains("write to rank 3"), "{evidence}");
}

#[test]
fn a_sender_that_is_somewhat_slow_does_not_hide_a_much_slower_link() {
    for (to_peer_ns, other_ns, expected) in [
        (13_000, 1300, vec![(2, Some(3))]),
        (16_000, 1600, vec![(2, Some(3)), (2, None)]),
        (2200, 1600, vec![(2, None)]),
    ] {
        let own_ns = |index| if index < 25 { to_peer_ns } else { other_ns };
        let ring = || simulated_ring(|rank, index| if rank == 2 { own_ns(index) } else { 1000 });
        let suspects = suspects_in(Engine::Native, [ring(), ring(), ring()]);
        assert_eq!(Vec::from_iter(suspects.iter().map(|it| (it.0, it.1))), expected);
    }
}

#[test]
fn on_the_host_a_rank_must_be_slow_in_nearly_all_cells() {
    let ring = |slow_ns| simulated_ring(move |rank, _| if rank == 2 { slow_ns } else { 1000 });
    assert_eq!(suspects_in(Engine::Native, [1200, 1700, 1700].map(ring)), []);
    assert!(matches!(suspects_in(Engine::Native, [1400, 1700, 1700].map(ring))[..], [(2, None, _)]));
}

#[test]
fn on_the_host_steps_that_lost_their_core_neither_accuse_a_rank_nor_hide_one() {
    // Three in four steps of ranks 0 and 1 are interrupted.
    let lost_ns = |rank, index| if rank < 2 && index % 4 != 1 { 50_000 } else { 0 };
    for (slow_ns, expected) in [(1000, vec![]), (2000, vec![(2, None)])] {
        let ring =
            || simulated_ring(|rank, index| lost_ns(rank, index) + if rank == 2 { slow_ns } else { 1000 });
        let suspects = suspects_in(Engine::Native, [ring(), ring(), ring()]);
        assert_eq!(Vec::from_iter(suspects.iter().map(|it| (it.0, it.1))), expected);
    }
}

#[test]
fn on_the_host_a_write_to_a_fifo_may_take_twice_that_to_a_buffer() {
    for (own_ns, expected) in [(2400, 0), (4000, 1)] {
        let mut ring = simulated_ring(|rank, _| if rank == 3 { own_ns } else { 1000 });
        ring.kernel.retain(|step| step.sent.is_some());
        ring.kernel
            .iter_mut()
            .filter(|step| step.rank != 3)
            .for_each(|step| step.operands.writes = [0, 1, 0]);
        assert_eq!(suspects_in(Engine::Native, vec![ring; 3]).len(), expected);
    }
}

#[test]
fn stalls_count_only_if_one_rank_has_them_again_and_again() {
    let stalling = |staller| {
        simulated_ring(move |rank, index| if (rank, index) == (staller, 7) { 5_000_000 } else { 1000 })
    };
    assert_eq!(suspects_in(Engine::Native, (0..3).map(|_| stalling(1))), []);
    assert_eq!(suspects_in(Engine::Native, (0..40).map(|cell| stalling(cell % 2))), []);
    let [(1, None, evidence)] = &suspects_in(Engine::Native, (0..14).map(|_| stalling(1)))[..] else {
        panic!()
    };
    assert!(evidence.contains("70.00 ms") && evidence.contains("14 of the 14"), "{evidence}");
}

/// Each of the `links` (sender, receiver, start, time on the wire, time to arrive) carries 20 messages.
fn traffic(links: &[(u32, u32, u64, u64, u64)]) -> Trace {
    let mut trace = Trace {
        kernel: (0..4).map(|rank| step(rank, 0, [0, 0, 0, 20_000_000])).collect(),
        ..Trace::default()
    };
    for &(sender, receiver, start_ns, wire_ns, trip_ns) in links {
        for (number, start_ns) in (0..20).map(|number| (number, start_ns + u64::from(number) * 1_000_000)) {
            trace.proxy.push(proxy(sender, Direction::Send, (receiver, number), start_ns, [0, 0, wire_ns]));
            trace.proxy.push(proxy(receiver, Direction::Recv, (sender, number), start_ns, [trip_ns, 0, 0]));
        }
    }
    trace
}

#[test]
fn a_slow_wire_is_found_under_nccl_and_behind_a_socket_s_buffer() {
    for (wire_ns, trip_ns, words) in [(20_000, 50_000, "takes its data"), (10_000, 100_000, "arrives")] {
        let trace = traffic(&[(1, 2, 0, wire_ns, trip_ns), (3, 0, 0, 10_000, 50_000)]);
        let [(1, Some(2), evidence)] = &suspects_in(Engine::Nccl, vec![trace; 6])[..] else {
            panic!("{words}")
        };
        assert!(evidence.contains(words) && evidence.contains("2.00 times"), "{evidence}");
    }
}

#[test]
fn long_writes_are_no_fault_in_a_link_that_delivers_on_time_where_another_is_late() {
    let others =
        [(3, 0, 200_000, 30_000, 50_000), (2, 1, 400_000, 10_000, 50_000), (0, 3, 600_000, 10_000, 50_000)];
    for (trip_ns, link) in [(50_000, (3, Some(0))), (100_000, (1, Some(2)))] {
        let trace = traffic(&[&[(1, 2, 0, 10_000, trip_ns)], &others[..]].concat());
        let suspects = suspects_in(Engine::Nccl, vec![trace; 6]);
        assert_eq!(Vec::from_iter(suspects.iter().map(|it| (it.0, it.1))), [link]);
    }
}

#[test]
fn slow_links_name_a_node_only_if_it_is_the_one_that_they_have_in_common() {
    for (senders, node) in [(&[0, 1][..], Some("alpha/1")), (&[0, 2], None), (&[1], None)] {
        let link =
            |rank| (rank, (rank + 1) % 4, 0, 10_000, if senders.contains(&rank) { 100_000 } else { 50_000 });
        let suspects = suspects_on([0, 1, 2, 3], Engine::Nccl, vec![traffic(&[0, 1, 2, 3].map(link)); 6]);
        let named =
            suspects.iter().map(|(_, _, evidence)| evidence.split_once("an end on ")?.1.split(',').next());
        assert_eq!(Vec::from_iter(named), vec![node; senders.len()], "{suspects:?}");
    }
}

#[test]
fn links_that_share_an_adapter_are_not_slow() {
    let alone = [(2, 0, 0, 10_000, 10_000), (3, 1, 500_000, 10_000, 10_000), (2, 1, 700_000, 10_000, 10_000)];
    let together = [(0, 2, 0, 20_000, 20_000), (1, 3, 0, 20_000, 20_000)];
    assert_eq!(suspects_in(Engine::Nccl, vec![traffic(&[&alone[..], &together].concat()); 6]), []);
}

#[test]
fn a_message_that_queued_behind_a_slow_link_s_is_not_blamed() {
    let (slow, behind) = ((0, 2, 0, 20_000, 50_000), (1, 3, 0, 30_000, 50_000));
    let trace = traffic(&[slow, behind, (2, 0, 0, 10_000, 50_000), (3, 1, 500_000, 10_000, 50_000)]);
    assert!(matches!(suspects_in(Engine::Native, [trace])[..], [(0, Some(2), _)]));
}

#[test]
fn launch_skew_is_the_limit_only_if_the_untraced_time_has_it_too() {
    // The rows of `measured` take 8 us.
    for (skew_ns, limit) in [(5_000, Part::LaunchSkew), (50_000, Part::Moving)] {
        let trace = Trace {
            kernel: vec![step(0, 0, [0, 0, 0, 10]), step(1, skew_ns, [0, 0, 0, 3_000])],
            ..Trace::default()
        };
        let segments = path::follow(&Index::new(&trace));
        let operation = TracedOperation { cell: 0, index: 0, start_ns: 0, end_ns: 0, left_out: 0, trace };
        assert_eq!(Breakdown::new(&operation, &measured(0, Vec::new()).row, &segments, 0).limited_by, limit);
    }
}
