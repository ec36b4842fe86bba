//! Made-up rows and traces for tests.

use collbench_core::collective::{Backend, Collective, DataType, Protocol, ReduceOp, Transport};
use collbench_core::event::{Direction, KernelStep, Message, ProxyStep, Trace};

use super::{Cell, Engine, Measured, RankDevice, Row, RunInfo, Status, Timing, Used};

pub const START_NS: u64 = 1_800_000_000_000_000_000;

/// Four ranks on two virtual nodes.
pub fn manifest(cells: u32) -> RunInfo {
    let device = |rank| RankDevice {
        rank,
        node: rank / 2,
        host: "alpha".into(),
        name: "cpu".into(),
        ordinal: None,
        nic: None,
    };
    RunInfo {
        command: vec!["collbench".into(), "sweep".into()],
        versions: [("collbench".into(), "1.2.3".into())].into(),
        hosts: vec!["alpha".into()],
        devices: (0..4).map(device).collect(),
        transports: vec!["shm".into(), "tcp".into()],
        cells,
        virtual_nodes: true,
        ..RunInfo::default()
    }
}

/// An `ok` all-reduce of `number + 1` KiB on four ranks, in 8 µs.
pub fn measured(number: u32, traces: Vec<Trace>) -> Measured {
    let bytes = u64::from(number + 1) * 1024;
    let cell = Cell {
        number,
        engine: Engine::Native,
        backend: Backend::Cpu,
        collective: Collective::AllReduce,
        algorithm: "ring".into(),
        protocol: Some(Protocol::Ll),
        channels: Some(2),
        ranks: 4,
        nodes: 2,
        dtype: DataType::F32,
        op: Some(ReduceOp::Sum),
        bytes,
        count: bytes / 4,
        ..Cell::default()
    };
    let (protocol, transport) = (Protocol::Ll, Transport::Tcp);
    let row = Row {
        cell,
        location: Default::default(),
        shared_gpu: false,
        virtual_nodes: true,
        used: Used {
            algorithm: Some("ring".into()),
            protocol: Some(protocol),
            channels: Some(2),
            threads: None,
            transport: Some(transport),
            ..Used::default()
        },
        status: Status::Ok,
        note: String::new(),
        timing: Some(Timing {
            samples: 6,
            median_us: 8.0,
            low_us: 7.5,
            high_us: 8.5,
            min_us: 7.0,
            max_us: 9.0,
        }),
        spare_cores: None,
        wrong: Some(0),
        trace_id: None,
        overlap: None,
    };
    Measured { row, traces, tracing_cost: None }
}

/// A ring on two nodes. Each rank and channel takes `steps` kernel steps of 1 µs, and each message
/// between the nodes has a proxy step of 3 µs at both ends.
pub fn ring_trace(ranks: u32, channels: u32, steps: u32) -> Trace {
    let mut trace = Trace::default();
    for (rank, channel) in (0..ranks).flat_map(|rank| (0..channels).map(move |channel| (rank, channel))) {
        let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        for number in 0..steps {
            let start_ns = START_NS + u64::from(number) * 1000;
            trace.kernel.push(KernelStep {
                rank,
                channel,
                lane: channel,
                index: number,
                received: number.checked_sub(1).map(|number| Message { peer: previous, number }),
                sent: Some(Message { peer: next, number }),
                bytes: 512,
                start_ns,
                phase_ns: if number == 0 { [0, 0, 100, 900] } else { [0, 300, 100, 600] },
                operands: Default::default(),
            });
            for (direction, peer) in [(Direction::Send, next), (Direction::Recv, previous)] {
                if peer * 2 / ranks != rank * 2 / ranks {
                    let (message, phase_ns) = (Message { peer, number }, [1500, 500, 1000]);
                    trace.proxy.push(ProxyStep {
                        rank,
                        channel,
                        direction,
                        message,
                        bytes: 1024,
                        start_ns,
                        phase_ns,
                    });
                }
            }
        }
    }
    trace
}
