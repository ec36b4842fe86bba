//! Random cells through the library's public interface, each checked exactly, on the host and on a GPU.

use std::collections::{BTreeMap, BTreeSet};

use collbench_comm::device::{Device, Pattern};
use collbench_comm::job::Job;
use collbench_comm::{Choice, Communicator, Config, Graph, Options, TestHooks, precompile};
use collbench_core::collective::{Algorithm, Collective, DataType, Placement, Protocol, ReduceOp, Transport};
use collbench_core::threads::on_threads;
use collbench_core::{Error, Result};
use collbench_run::Matrix;
use collbench_schedule::flat::Reduction;
use fastrand::Rng;

use super::workload::CellWorkload;
use super::workload::PatternCache;

#[derive(Clone)]
struct Trial {
    workload: CellWorkload,
    algorithm: Algorithm,
    options: Options,
    graph: bool,
}

impl Trial {
    /// A trial that the algorithm serves, with a count from `counts`.
    fn random(rng: &mut Rng, ranks: u32, nodes: u32, counts: &[u64], channels: &[u32]) -> Self {
        let (collective, algorithm, protocol) = loop {
            let drawn = (pick(rng, Collective::ALL), pick(rng, &Algorithm::NATIVE), pick(rng, Protocol::ALL));
            if drawn.1.refusal(drawn.0, Some(drawn.2), nodes).is_none() {
                break drawn;
            }
        };
        let (dtype, count) = (pick(rng, DataType::ALL), pick(rng, counts));
        let skewed = Matrix::Skewed { skew: 1.0, seed: rng.u64(..) };
        let pairwise = matches!(collective, Collective::SendRecv | Collective::AllToAllV);
        let workload = CellWorkload {
            collective,
            dtype,
            op: collective.reduces().then(|| pick(rng, ReduceOp::ALL)),
            root: collective.has_root().then(|| rng.u32(..ranks)),
            placement: if pairwise { Placement::Out } else { pick(rng, Placement::ALL) },
            aggregate: pick(rng, &[1, 1, 3]),
            ranks,
            count,
            matrix: (collective == Collective::AllToAllV)
                .then(|| skewed.counts(ranks, count * dtype.bytes() * u64::from(ranks), dtype)),
            rotates: true,
            has_fixed_batch: false,
            unalign: pick(rng, &[0, 0, 1]),
        };
        let options = Options {
            algorithm: Choice::BuiltIn(algorithm),
            protocol: Some(protocol),
            channels: Some(pick(rng, channels)),
            threads: None,
            zero_copy: rng.bool(),
            registered: false,
            traced: rng.bool(),
        };
        Self { workload, algorithm, options, graph: rng.bool() }
    }

    /// The reasons for which one GPU may refuse it.
    fn allowed_skips(&self) -> impl Iterator<Item = &'static str> {
        let several_lanes = matches!(self.algorithm, Algorithm::Tree | Algorithm::CollNetChain)
            || self.workload.collective.is_point_to_point();
        let too_many_blocks =
            self.options.channels.is_some_and(|channels| self.workload.ranks * channels > 128);
        let too_few_threads = several_lanes && self.options.threads == Some(96);
        [
            too_many_blocks.then_some("would not all be resident"),
            too_few_threads.then_some("lanes needs at least"),
        ]
        .into_iter()
        .flatten()
    }

    /// Its value on each axis that applies to it.
    fn axes(&self) -> BTreeMap<&'static str, String> {
        let (workload, options) = (&self.workload, &self.options);
        let values = [
            ("collective", Some(workload.collective.to_string())),
            ("algorithm", Some(self.algorithm.to_string())),
            ("protocol", options.protocol.map(|protocol| protocol.to_string())),
            ("dtype", Some(workload.dtype.to_string())),
            ("op", workload.op.map(|op| op.to_string())),
            ("root", workload.root.map(|root| root.to_string())),
            ("placement", Some(workload.placement.to_string())),
            ("aggregate", Some(workload.aggregate.to_string())),
            ("ranks", Some(workload.ranks.to_string())),
            ("count", Some(workload.count.to_string())),
            ("unalign", Some(workload.unalign.to_string())),
            ("channels", Some(format!("{:?}", options.channels))),
            ("threads", Some(format!("{:?}", options.threads))),
            ("zero copy", Some(options.zero_copy.to_string())),
            ("traced", Some(options.traced.to_string())),
            ("graph", Some(self.graph.to_string())),
        ];
        values.into_iter().filter_map(|(axis, value)| Some((axis, value?))).collect()
    }

    /// Runs it twice on one rank, and returns the differences found.
    fn run(
        &self,
        communicator: &mut Communicator,
        job: &Job,
        stream: &mut collbench_comm::device::Stream,
        patterns: &PatternCache,
        salt: u64,
    ) -> Result<u64> {
        let (workload, rank) = (&self.workload, communicator.rank());
        let call_buffers = workload.call_buffers(&stream.device().alloc(workload.arena_bytes())?, rank, 0)?;
        let checker = workload.checker(rank, None, patterns, stream)?;
        let prepared = communicator.prepare(&workload.calls(&call_buffers, rank), &self.options)?;
        let graph = job.all_ok(
            self.graph.then(|| Graph::capture(std::slice::from_ref(&prepared), stream)).transpose(),
        )?;
        let mut differences = 0;
        for round in 0..2 {
            let expectation = checker.initialize(&call_buffers, 2 * salt + round, stream)?;
            match &graph {
                Some(graph) => graph.launch(stream)?,
                None => prepared.launch(stream)?,
            }
            // SAFETY: the expectation is what `Checker::initialize` filled on this stream.
            differences += unsafe { Pattern::compare(stream, &expectation)? }.iter().sum::<u64>();
        }
        if self.options.traced {
            let trace = prepared.trace()?;
            assert_eq!(trace.dropped, 0);
            assert!(
                trace
                    .kernel
                    .windows(2)
                    .all(|pair| pair[0].lane != pair[1].lane || pair[0].end_ns() == pair[1].start_ns)
            );
        }
        Ok(job.all_gather(&differences)?.iter().sum())
    }
}

fn pick<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

/// Runs the trials on one communicator. Each must be exact, or else refused as unsupported, with the reason.
fn run(
    devices: &[Device],
    config: &Config,
    trials: &[Trial],
    patterns: &PatternCache,
) -> Vec<Option<String>> {
    let jobs = Job::local(devices.len() as u32, 2 * config.timeout);
    let ranks = Communicator::local(devices, config).unwrap().into_iter().zip(jobs);
    let mut outcomes = on_threads(ranks, |(mut communicator, job)| {
        let mut stream = job.all_ok(communicator.device().stream()).unwrap();
        let outcome = |(trial, salt): (&Trial, u64)| match trial.run(
            &mut communicator,
            &job,
            &mut stream,
            patterns,
            salt,
        ) {
            Ok(0) => None,
            Err(Error::Unsupported(reason)) => Some(reason),
            other => panic!("{other:?} from {:?} with {config:?}", trial.axes()),
        };
        trials.iter().zip(0..).map(outcome).collect::<Vec<_>>()
    });
    outcomes.swap_remove(0)
}

/// The values that each axis takes.
fn values<'a>(trials: impl IntoIterator<Item = &'a Trial>) -> BTreeMap<&'static str, BTreeSet<String>> {
    let mut values: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (axis, value) in trials.into_iter().flat_map(Trial::axes) {
        values.entry(axis).or_default().insert(value);
    }
    values
}

#[test]
fn random_cells_are_exact_under_shuffled_lanes_and_small_slots() {
    let (mut rng, patterns, mut all) = (Rng::with_seed(2027), PatternCache::default(), Vec::new());
    for ranks in (1..=17).chain([32, 64]) {
        for nodes in 1..=ranks.min(4) {
            let fifo_bytes = 8 * pick(&mut rng, &[256, 512, 2048, 16384]);
            let config = Config {
                virtual_nodes: nodes,
                ll_fifo_bytes: Some(fifo_bytes),
                ll128_fifo_bytes: Some(fifo_bytes),
                simple_fifo_bytes: Some(fifo_bytes),
                fifo_budget_bytes: pick(&mut rng, &[1 << 18, 1 << 30]),
                test_hooks: TestHooks { ll_flag_bits: 4, ..TestHooks::default() },
                ..Config::default()
            };
            // The work grows with the square of the ranks, so the long counts and many channels go to the few.
            let longest = 160_000 / u64::from(ranks * ranks).max(4);
            let trial = |_| {
                let counts = [
                    0,
                    1,
                    rng.u64(2..40),
                    rng.u64(..longest / 8),
                    rng.u64(..longest) | 1,
                    rng.u64(..longest) / 64 * 64,
                ];
                let channels = [1, 2, rng.u32(3..=63), 64];
                Trial::random(&mut rng, ranks, nodes, &counts, &channels)
            };
            let trials: Vec<Trial> = (0..(160 / ranks).clamp(5, 30)).map(trial).collect();
            let devices = vec![Device::cpu_shuffled(rng.u64(..)); ranks as usize];
            assert_eq!(run(&devices, &config, &trials, &patterns).into_iter().flatten().next(), None);
            all.extend(trials);
        }
    }
    let values = values(&all);
    let covered = ["collective", "algorithm", "protocol", "dtype", "op", "placement", "ranks"]
        .map(|axis| values[axis].len());
    assert_eq!(covered, [10, 6, 3, 12, 6, 2, 19]);
}

/// Trials with registered buffers, of which most have a zero-copy form. Slots are small, so that passes are many.
fn run_registered(device: &Device, config: &Config, shapes: &[(u32, u32)], trials_each: usize) {
    let (mut rng, patterns) = (Rng::with_seed(12), PatternCache::default());
    for &(ranks, nodes) in shapes {
        let fifo_bytes = Some(8 * pick(&mut rng, &[256, 2048]));
        let config = Config {
            virtual_nodes: nodes,
            ll_fifo_bytes: fifo_bytes,
            ll128_fifo_bytes: fifo_bytes,
            simple_fifo_bytes: fifo_bytes,
            test_hooks: TestHooks { ll_flag_bits: 4, ..config.test_hooks },
            ..config.clone()
        };
        let draw = || {
            let counts = [0, 1, rng.u64(2..40), rng.u64(..2000), rng.u64(..9000) | 1];
            let mut trial = Trial::random(&mut rng, ranks, nodes, &counts, &[1, 2, 5]);
            let CellWorkload { collective, placement, .. } = trial.workload;
            let has_parcels = trial.algorithm.needs_slots(collective, placement).is_none()
                && trial.options.protocol == Some(Protocol::Simple);
            (trial.options.registered, trial.options.zero_copy) = (true, true);
            (has_parcels || rng.u8(..12) == 0).then_some(trial)
        };
        let trials = Vec::from_iter(std::iter::repeat_with(draw).flatten().take(trials_each));
        let devices = vec![device.clone(); ranks as usize];
        assert_eq!(run(&devices, &config, &trials, &patterns).into_iter().flatten().next(), None);
    }
}

fn on_fabric(trusts_fabric_order: bool) -> Config {
    let test_hooks = TestHooks { fabric_provider: Some("tcp"), trusts_fabric_order, ..TestHooks::default() };
    Config { transport: Some(Transport::Fabric), registers_gpu_memory: true, test_hooks, ..Config::default() }
}

#[test]
fn random_cells_are_exact_with_registered_buffers() {
    run_registered(&Device::cpu_shuffled(5), &Config::default(), &[(2, 2), (3, 3), (5, 2), (6, 3)], 60);
    let all_tcp = Config { transport: Some(Transport::Tcp), ..Config::default() };
    run_registered(&Device::cpu(), &all_tcp, &[(4, 1)], 40);
}

#[test]
fn random_cells_are_exact_with_a_proxy_for_each_rank() {
    let test_hooks = TestHooks { shares_host_proxies: false, ..TestHooks::default() };
    run_registered(&Device::cpu(), &Config { test_hooks, ..Config::default() }, &[(5, 2)], 40);
}

#[test]
#[ignore = "needs libfabric"]
fn real_fabric_is_exact_whether_or_not_it_keeps_order() {
    run_registered(&Device::cpu(), &on_fabric(true), &[(2, 1), (5, 3)], 50);
    run_registered(&Device::cpu(), &on_fabric(false), &[(4, 2)], 50);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cells_with_registered_buffers_are_staged_over_tcp() {
    run_registered(&Device::cuda(0).unwrap(), &Config::default(), &[(4, 2)], 30);
}

#[test]
#[ignore = "needs a GPU and libfabric"]
fn gpu_cells_are_exact_over_a_fabric() {
    run_registered(&Device::cuda(0).unwrap(), &on_fabric(true), &[(2, 2), (4, 2)], 30);
}

#[test]
#[ignore = "needs a GPU, and an adapter that can address it"]
fn gpu_direct_cells_are_exact_over_a_fabric() {
    let config = Config { test_hooks: TestHooks::default(), virtual_nodes: 2, ..on_fabric(true) };
    let gpu = Device::cuda(0).unwrap();
    let fabric =
        Communicator::local(&[gpu.clone(), gpu.clone()], &config).unwrap()[0].outline().fabric.clone();
    let gpu_memory = fabric.unwrap().gpu_memory.unwrap();
    assert!(gpu_memory.starts_with("registered"), "{gpu_memory}");
    run_registered(&gpu, &config, &[(2, 2), (4, 2)], 30);
}

/// A trial for each type, operation and protocol.
fn every_reduction(rng: &mut Rng, ranks: u32, nodes: u32, counts: &[u64], channels: &[u32]) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (&dtype, &op) in
        DataType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (dtype, op)))
    {
        for &protocol in Protocol::ALL {
            let suits =
                |trial: &Trial| trial.workload.op.is_some() && trial.options.protocol == Some(protocol);
            let mut trial = std::iter::repeat_with(|| Trial::random(rng, ranks, nodes, counts, channels))
                .find(suits)
                .unwrap();
            (trial.workload.dtype, trial.workload.op) = (dtype, Some(op));
            trials.push(trial);
        }
    }
    trials
}

#[test]
fn every_type_is_exact_with_every_operation_and_protocol() {
    let trials = every_reduction(&mut Rng::with_seed(1), 3, 1, &[1001, 9000], &[2]);
    assert_eq!(
        run(&vec![Device::cpu(); 3], &Config::default(), &trials, &PatternCache::default())
            .into_iter()
            .flatten()
            .next(),
        None
    );
}

#[test]
fn every_root_is_exact_and_64_channels_are_used() {
    let mut rng = Rng::with_seed(3);
    let mut trials = Vec::new();
    for collective in Collective::ALL.iter().filter(|collective| collective.has_root()) {
        for root in 0..7 {
            let suits =
                |trial: &Trial| trial.workload.collective == *collective && trial.workload.root == Some(root);
            trials.extend(
                std::iter::repeat_with(|| Trial::random(&mut rng, 7, 2, &[150_001], &[64])).find(suits),
            );
        }
    }
    let config = Config { virtual_nodes: 2, ..Config::default() };
    assert_eq!(
        run(&vec![Device::cpu_shuffled(3); 7], &config, &trials, &PatternCache::default())
            .into_iter()
            .flatten()
            .next(),
        None
    );
}

/// The pairs of values of two axes that occur together in trials that are sure to run.
fn pairs<'a>(trials: impl IntoIterator<Item = &'a Trial>) -> BTreeSet<[(&'static str, String); 2]> {
    let of = |trial: &Trial| {
        let axes: Vec<_> = trial.axes().into_iter().collect();
        Vec::from_iter(
            (0..axes.len())
                .flat_map(|second| (0..second).map(move |first| (first, second)))
                .map(|(a, b)| [axes[a].clone(), axes[b].clone()]),
        )
    };
    trials.into_iter().filter(|trial| trial.allowed_skips().next().is_none()).flat_map(of).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cells_are_exact_for_every_pair_of_values() {
    const COUNTS: [u64; 7] = [0, 1, 7, 250, 4099, 33_333, 262_144];
    const CHANNELS: [u32; 5] = [1, 2, 5, 16, 32];
    let (mut rng, patterns, gpu) = (Rng::with_seed(9), PatternCache::default(), Device::cuda(0).unwrap());
    let draw = |rng: &mut Rng, ranks, nodes| {
        let mut trial = Trial::random(rng, ranks, nodes, &COUNTS, &CHANNELS);
        trial.options.threads = pick(rng, &[None, None, Some(96), Some(288), Some(640)]);
        trial
    };
    let shapes = [(3, 1), (8, 1), (3, 3), (8, 2)];
    let mut batches =
        shapes.map(|(ranks, nodes)| Vec::from_iter((0..500).map(|_| draw(&mut rng, ranks, nodes))));
    for (batch, ranks) in batches.iter_mut().zip([3, 8]) {
        batch.extend(every_reduction(&mut rng, ranks, 1, &COUNTS[4..], &CHANNELS[..4]));
    }
    // Many more draws show which pairs can occur at all. Those that hold a new one are added.
    let mut covered = pairs(batches.iter().flatten());
    for at in (0..shapes.len()).cycle().take(60_000) {
        let trial = draw(&mut rng, shapes[at].0, shapes[at].1);
        let known = covered.len();
        covered.extend(pairs([&trial]));
        batches[at].extend((covered.len() > known).then_some(trial));
    }

    let kernel = |trial: &Trial| {
        Some((
            trial.options.protocol?,
            Reduction { dtype: trial.workload.dtype, op: trial.workload.op? },
            trial.options.traced,
        ))
    };
    precompile(&Vec::from_iter(batches.iter().flatten().filter_map(kernel)), gpu.gpu().unwrap().architecture)
        .unwrap();
    let (mut exact, mut skipped) = (0, 0);
    for (trials, (ranks, nodes)) in batches.iter().zip(shapes) {
        let config = Config {
            virtual_nodes: nodes,
            test_hooks: TestHooks { ll_flag_bits: 5, ..TestHooks::default() },
            timeout: std::time::Duration::from_secs(10),
            ..Config::default()
        };
        for (reason, trial) in
            run(&vec![gpu.clone(); ranks as usize], &config, trials, &patterns).into_iter().zip(trials)
        {
            let allowed = |reason: &String| trial.allowed_skips().any(|allowed| reason.contains(allowed));
            assert!(reason.iter().all(allowed), "{reason:?} from {:?}", trial.axes());
            *if reason.is_some() { &mut skipped } else { &mut exact } += 1;
        }
    }
    println!("{exact} cells exact and {skipped} skipped, covering {} pairs of values", covered.len());
    assert!(exact > 2000 && skipped < exact / 5);
}
