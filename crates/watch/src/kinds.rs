//! Puts NCCL's names for a call into ours, and sorts calls into the kinds that metrics count.

use std::collections::HashMap;

use collbench_core::collective::{AlgorithmId, Collective, DataType, Protocol};
use collbench_profiler::watch::{Call, Member, Part};
use collbench_records::Operation;
use collbench_run::Used;

use crate::benchmark::{Benchmark, RuleUse};

/// The sizes of all-to-all-v never repeat, so what is remembered is forgotten at this count.
const MOST_LIKES: usize = 1 << 16;

/// The calls of one communicator that are counted together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub collective: Option<Collective>,
    /// The power of two that their size does not exceed.
    pub size_class: u64,
    pub algorithm: Option<AlgorithmId>,
    pub protocol: Option<Protocol>,
    pub channels: Option<u32>,
    pub rule: RuleUse,
}

/// What is known of all calls that are exactly alike.
pub struct Like {
    pub operation: Operation,
    pub dtype: Option<DataType>,
    pub bytes: Option<u64>,
    pub kind: Kind,
    bus_bytes: f64,
    benchmark_us: Option<f64>,
    /// On any of this watcher's ranks.
    fastest_us: f64,
}

/// The times are of the calls that NCCL timed.
#[derive(Default)]
pub struct Tally {
    pub calls: u64,
    pub timed_calls: u64,
    pub gpu_us: f64,
    pub bus_bytes: f64,
    /// The calls that the sweep has a time for: their count, that time, and their own.
    pub compared_calls: u64,
    pub benchmark_us: f64,
    pub compared_us: f64,
    /// The number of the last call, in the process.
    pub last_call: usize,
}

pub struct Kinds {
    benchmark: Benchmark,
    /// By the communicator's hash and all that NCCL says of the call.
    likes: HashMap<String, Like>,
}

impl Kinds {
    pub fn new(benchmark: Benchmark) -> Self {
        Self { benchmark, likes: HashMap::new() }
    }

    pub fn of(&mut self, member: &Member, call: &Call, part: &Part) -> &mut Like {
        if self.likes.len() >= MOST_LIKES {
            self.likes.clear();
        }
        let Call { algorithm, protocol, channels, shares_launch, .. } = call;
        let key = format!("{} {algorithm} {protocol} {channels} {shares_launch} {part:?}", member.hash);
        self.likes.entry(key).or_insert_with(|| Like::of(member, call, part, &self.benchmark))
    }
}

impl Like {
    fn of(member: &Member, call: &Call, part: &Part, benchmark: &Benchmark) -> Self {
        use Collective::{AllGather, Broadcast, ReduceScatter};
        let operation = match part.function {
            "Send" => Operation::Send(part.peer),
            "Recv" => Operation::Recv(part.peer),
            name => name.parse().map_or(Operation::Unknown, Operation::Collective),
        };
        let collective = operation.collective();
        let dtype: Option<DataType> = part.dtype.trim_start_matches("nccl").parse().ok();
        let blocks = if matches!(collective, Some(AllGather | ReduceScatter)) { member.ranks } else { 1 };
        let bytes = dtype.and_then(|dtype| part.count.checked_mul(dtype.bytes() * u64::from(blocks)));
        // NCCL has turned these into bytes.
        let dtype = dtype.filter(|_| !matches!(collective, Some(AllGather | Broadcast)));
        let used = Used::of_nccl(call.algorithm, call.protocol, call.channels, 0);
        let sized = collective.zip(bytes);
        // NCCL asks a tuner about the sum of a launch's like calls, and divides the channels among them.
        let alone = sized.filter(|_| !call.shares_launch);
        Self {
            operation,
            dtype,
            bytes,
            bus_bytes: sized.map_or(0.0, |(it, bytes)| bytes as f64 * it.bus_factor(member.ranks)),
            benchmark_us: sized.and_then(|(it, bytes)| benchmark.time_us(member, it, bytes, dtype, &used)),
            fastest_us: f64::INFINITY,
            kind: Kind {
                collective,
                size_class: bytes.and_then(u64::checked_next_power_of_two).unwrap_or(0),
                rule: alone.map_or(RuleUse::None, |(it, bytes)| benchmark.rule_use(member, it, bytes, &used)),
                algorithm: used.algorithm,
                protocol: used.protocol,
                channels: used.channels,
            },
        }
    }

    /// The shortest time so far, which is nearest to the transfer alone.
    pub fn fastest_with(&mut self, duration_us: f64) -> f64 {
        self.fastest_us = self.fastest_us.min(duration_us);
        self.fastest_us
    }
}

impl Tally {
    pub fn add(&mut self, like: &Like, number: usize, is_new: bool, duration_us: Option<f64>) {
        self.calls += u64::from(is_new);
        self.last_call = self.last_call.max(number);
        let Some(duration_us) = duration_us else { return };
        self.timed_calls += 1;
        self.gpu_us += duration_us;
        self.bus_bytes += like.bus_bytes;
        if let Some(benchmark_us) = like.benchmark_us {
            self.compared_calls += 1;
            self.benchmark_us += benchmark_us;
            self.compared_us += duration_us;
        }
    }
}
