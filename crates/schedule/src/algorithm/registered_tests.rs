//! Rings over registered buffers: their addresses against NCCL's, and their proof.

use std::sync::Arc;

use collbench_core::collective::{Algorithm, Collective, Placement, Protocol};
use collbench_core::event::Direction;
use collbench_testing::golden::{self, GoldenRow};
use collbench_topology::Channels;

use super::{Builder, NCCL_SLOTS_PER_SLICE, Registered, handshake, reduce};
use crate::verify::prove_schedules;
use crate::{BufferKind, Lane, MAX_MESSAGE_BYTES, Place, Schedule, Shape, Step, ZeroCopyTransfer};

/// A message's buffer, offset and length.
type Address = (BufferKind, u64, u64);

fn ring(shape: Shape, channels: &Channels, zero_copy: bool, scales: bool) -> Schedule {
    let everywhere = channels.wiring.nodes().len() == 1;
    let registered = Some(Registered { everywhere, scales, message_bytes: MAX_MESSAGE_BYTES });
    let builder = Builder { registered, ..Builder::new(shape, channels, zero_copy && !everywhere) };
    builder.build(Algorithm::Ring).unwrap()
}

fn shape(collective: Collective, ranks: u32, block_bytes: u64, slot_bytes: u64) -> Shape {
    let (rank, root, placement, protocol) = (0, ranks / 2, Placement::Out, Protocol::Simple);
    Shape {
        collective,
        rank,
        ranks,
        root,
        block_bytes,
        element_bytes: 4,
        placement,
        protocol,
        channels: 1,
        slot_bytes,
    }
}

/// The schedule of a case, whose one channel has a part in the middle of the buffers.
fn schedule_of(case: &GoldenRow) -> Schedule {
    let number = |column| case.number(column).max(0) as u64;
    let order = Vec::from_iter(case.text("ring").split(' ').map(|rank| rank.parse::<usize>().unwrap()));
    let slot_bytes = number("slice_bytes") / number("slice_steps") * NCCL_SLOTS_PER_SLICE;
    let collective = case.text("collective").parse().unwrap();
    let shape = Shape {
        rank: order[number("ring_index") as usize] as u32,
        root: number("root") as u32,
        element_bytes: number("elem_size"),
        ..shape(collective, order.len() as u32, number("channel_bytes"), slot_bytes)
    };
    let mut schedule = ring(shape, &Channels::of_ring(order), false, false);
    for layout in schedule.lanes[0].loops.iter_mut().map(|each| &mut each.layout) {
        for grid in [&mut layout.input, &mut layout.output] {
            grid.base += number("grid_offset");
            if collective == Collective::AllGather {
                grid.chunk_stride = number("rank_bytes");
            }
        }
    }
    schedule
}

/// The messages of two launches, as a proxy looks them up.
fn addresses(schedule: &Schedule, direction: Direction) -> Vec<Address> {
    let mut address_tables =
        schedule.address_tables().into_iter().filter(|(link, _)| link.direction == direction);
    let Some((_, address_table)) = address_tables.next() else { return Vec::new() };
    let entries = (1..=2 * address_table.messages()).map(|number| address_table.entry(number).unwrap());
    entries.map(|entry| (entry.buffer.1, entry.offset, entry.bytes)).collect()
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_ring_addresses_are_nccls() {
    let (cases, rows) = (golden::rows("ring_address_cases.csv"), golden::rows("ring_addresses.csv"));
    for case in &cases {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for row in rows.iter().filter(|row| row.text("case") == case.text("case")) {
            let buffer = if row.text("send_buffer") == "in" { BufferKind::Input } else { BufferKind::Output };
            let [sent, received] = [row.number("send_size"), row.number("recv_size")];
            sends.extend((sent > 0).then(|| (buffer, row.number("send_offset") as u64, sent as u64)));
            // For an all-gather NCCL states a capacity. What arrives is as long as what the rank sends in that step.
            let is_capacity = case.text("collective") == "all_gather";
            assert!(!is_capacity || sent <= received, "{row:?}");
            let received = if is_capacity { sent } else { received };
            let offset = row.number("recv_offset") as u64;
            receives.extend((received > 0).then_some((BufferKind::Output, offset, received as u64)));
        }
        let schedule = schedule_of(case);
        assert_eq!(addresses(&schedule, Direction::Send), sends.repeat(2), "{case:?}");
        assert_eq!(addresses(&schedule, Direction::Recv), receives.repeat(2), "{case:?}");
    }
    assert_eq!((cases.len(), rows.len()), (110, 1336));
}

/// Spells out a lane's zero-copy transfers for the verifier. A handshake comes first, and then each transfer is a
/// write into the peer's output and a signal.
fn spell_out(lane: &mut Lane, rank: u32, needs_handshake: bool) {
    let peers = |direction| {
        let zero_copy_transfers =
            lane.loops.iter().flat_map(|each| each.steps.iter()).flat_map(|step| &step.zero_copy_transfers);
        Vec::from_iter(
            zero_copy_transfers
                .filter(|transfer| transfer.direction == direction)
                .map(|transfer| transfer.peer)
                .take(1),
        )
    };
    let opening = handshake(peers(Direction::Recv), peers(Direction::Send));
    let write = |&ZeroCopyTransfer { peer, buffer, index, extent, .. }: &ZeroCopyTransfer| {
        let target = Place::Chunk { rank: peer, buffer: BufferKind::Output, index: extent };
        let source = Place::Chunk { rank, buffer, index };
        let source = if buffer == BufferKind::Input { source.scaled() } else { source.plain() };
        Step {
            sends: vec![peer],
            moves: vec![reduce([source], [target]).of_extent(extent)],
            ..Step::default()
        }
    };
    let steps = |step: &Step| {
        let nearby = step
            .sends
            .iter()
            .copied()
            .filter(|&peer| step.zero_copy_transfer(Direction::Send, peer).is_none());
        let sent = step.zero_copy_transfers.iter().filter(|transfer| transfer.direction == Direction::Send);
        Vec::from_iter([Step { sends: nearby.collect(), ..step.clone() }].into_iter().chain(sent.map(write)))
    };
    for each in &mut lane.loops {
        each.steps = Arc::from_iter(each.steps.iter().flat_map(steps));
    }
    lane.loops.splice(..0, needs_handshake.then_some(opening));
}

fn is_proven(shape: Shape, nodes: u32, zero_copy: bool, needs_handshake: bool) -> bool {
    let (channels, scales) = (Channels::even(shape.ranks, nodes), zero_copy && shape.collective.reduces());
    let schedule = |rank| {
        let mut schedule = ring(Shape { rank, ..shape }, &channels, zero_copy, scales);
        schedule.lanes.iter_mut().for_each(|lane| spell_out(lane, rank, needs_handshake));
        schedule
    };
    prove_schedules(&Vec::from_iter((0..shape.ranks).map(schedule)), &shape, scales).is_ok()
}

#[test]
fn zero_copy_rings_hold_with_any_mix_of_links() {
    for collective in [Collective::AllReduce, Collective::AllGather, Collective::Broadcast] {
        for (ranks, nodes) in [(2, 1), (2, 2), (3, 2), (4, 2), (5, 3), (6, 6)] {
            for (&placement, zero_copy) in Placement::ALL.iter().flat_map(|it| [(it, false), (it, true)]) {
                let shape = Shape { placement, ..shape(collective, ranks, 5 * 512 * u64::from(ranks), 512) };
                let holds = Algorithm::Ring.needs_slots(collective, placement).is_none();
                assert_eq!(is_proven(shape, nodes, zero_copy, true), holds, "{nodes} nodes, {shape:?}");
                assert!(!is_proven(shape, nodes, zero_copy, false), "{nodes} nodes, {shape:?}");
            }
        }
    }
}
