//! One rank's part in a test: warm-up, the timed loop and the checks.

use std::time::{Duration, Instant};

use collbench_comm::Call;
use collbench_comm::device::cuda::CudaGraph;
use collbench_comm::device::{Marks, Pattern};
use collbench_comm::job::Job;
use collbench_core::Result;
use collbench_core::collective::{Collective, DataType, Placement, ReduceOp};
use collbench_run::Launch;
use serde::{Deserialize, Serialize};

use super::launch_order::LaunchOrder;
use super::test::{Average, Blocking, PerfTest, Variant};
use crate::engine::{Batch, EngineRank};
use crate::sweep::workload::PatternCache;
use crate::sweep::workload::{CallBuffers, CellWorkload, Checker};

/// Iterations move through the buffers as far as there is room, but through no more than this many places.
const MAX_SETS: u64 = 32;
/// A wait spins for this long. After that, the sleeps of an ordinary wait add under 1%.
const SPIN_TIME: Duration = Duration::from_millis(10);

/// One size's results. With several groups, the sizes are those of this rank's.
#[derive(Clone)]
pub struct PerfRow {
    pub bytes: u64,
    pub count: u64,
    pub dtype: DataType,
    pub op: Option<ReduceOp>,
    pub root: Option<u32>,
    /// Out of place, and in place.
    pub measurements: [Measurement; 2],
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Measurement {
    /// Of one operation, as is the next.
    pub time_us: f64,
    pub enqueue_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    /// Wrong elements over all ranks. `None` if nothing was checked.
    pub wrong: Option<u64>,
    /// The threads that found any.
    pub failed_threads: u32,
    /// Each iteration's time on its slowest rank, if those were taken.
    pub iterations_us: Vec<f64>,
    /// The same for each process's ranks.
    pub process_iterations_us: Vec<Vec<f64>>,
}

/// What one rank saw. The times are of one operation.
#[derive(Default, Serialize, Deserialize)]
struct RankSample {
    time_us: f64,
    enqueue_us: f64,
    iterations_us: Vec<f64>,
    wrong: u64,
}

pub struct Resources<'a> {
    pub test: &'a PerfTest,
    /// All groups start together, and their times are combined.
    pub world: &'a Job,
    pub group: &'a Job,
    pub patterns: &'a PatternCache,
    pub launch_order: &'a LaunchOrder,
}

pub struct PerfRank<'a, E: EngineRank> {
    /// A tiny operation, from which ranks leave more evenly than from a round of messages.
    barrier: Batch<E>,
    engine: E,
    options: E::Options,
    resources: Resources<'a>,
    salt: u64,
}

/// A workload that is ready to launch on each of its sets of buffers.
struct Loaded<E: EngineRank> {
    checker: Checker,
    first_set: Vec<CallBuffers>,
    operations: Vec<E::Operation>,
    launches: Vec<Batch<E>>,
}

impl<'a, E: EngineRank> PerfRank<'a, E> {
    pub fn new(mut engine: E, options: E::Options, resources: Resources<'a>) -> Result<Self> {
        // nccl-tests times a graph's first launch, which uploads it.
        CudaGraph::defer_uploads(engine.stream());
        let byte = resources.world.all_ok(engine.stream().device().alloc(1))?;
        let barrier = engine.prepare(
            &[Call::all_reduce(&byte, &byte, 1, DataType::U8, ReduceOp::Sum)],
            &options,
            false,
        )?;
        Ok(Self {
            barrier: Batch::new(&mut engine, vec![barrier], Launch::Eager)?,
            engine,
            options,
            resources,
            salt: 0,
        })
    }

    pub fn run(mut self, variants: &[Variant], mut report: impl FnMut(PerfRow)) -> Result<()> {
        let (test, ranks) = (self.resources.test, self.resources.group.ranks());
        for &variant in variants {
            self.warm_up(variant)?;
            let cycles = 0..test.cycles.map_or(u64::MAX, u64::from);
            for size in cycles.flat_map(|_| test.sizes()) {
                let [out, in_place] =
                    [Placement::Out, Placement::In].map(|each| test.workload(variant, size, each, ranks));
                let measurements = [self.measure(&out)?, self.measure(&in_place)?];
                let (dtype, op, root) = variant;
                report(PerfRow { bytes: out.bytes(), count: out.count, dtype, op, root, measurements });
            }
        }
        self.host_barrier()
    }

    /// NCCL connects when a size first needs it, so every doubling is run.
    fn warm_up(&mut self, variant: Variant) -> Result<()> {
        let test = self.resources.test;
        let doublings = std::iter::successors(Some(test.min_bytes.max(1)), |size| size.checked_mul(2));
        for size in doublings.take_while(|&size| size <= test.max_bytes && test.warm_ups > 0) {
            let loaded =
                self.load(&test.workload(variant, size, Placement::Out, self.resources.group.ranks()), 1)?;
            (0..test.warm_ups).try_for_each(|_| self.engine.launch(&loaded.launches[0]))?;
            self.wait()?;
        }
        Ok(())
    }

    fn measure(&mut self, workload: &CellWorkload) -> Result<Measurement> {
        let test = self.resources.test;
        let loaded = self.load(workload, test.iterations.into())?;
        self.engine.launch(&loaded.launches[0])?;
        self.wait()?;
        let mut sample =
            if test.graph_launches > 0 { self.time_graph(&loaded)? } else { self.time_loop(&loaded)? };
        let is_checked = test.checks > 0 && !overwrites_its_input(workload);
        if is_checked {
            sample.wrong = self.check(&loaded)?;
        }
        self.resources.world.reduce(&sample, |samples| combine(&samples, test, workload, is_checked))
    }

    fn load(&mut self, workload: &CellWorkload, iterations: u64) -> Result<Loaded<E>> {
        let Resources { world, group, patterns, .. } = &self.resources;
        let (engine, rank) = (&mut self.engine, group.rank());
        // No rank may allocate while another's kernel waits for it.
        world.all_ok(Ok(()))?;
        // The library refuses calls whose result is undefined. They move the same bytes between separate buffers.
        let is_refused =
            E::REFUSES_RACES && overwrites_its_input(workload) && workload.collective != Collective::AllToAll;
        let workload = &CellWorkload {
            placement: if is_refused { Placement::Out } else { workload.placement },
            ..workload.clone()
        };
        let checker = workload.checker(rank, None, patterns, engine.stream())?;
        let count = (engine.arena().bytes() / workload.set_bytes()).min(iterations).clamp(1, MAX_SETS);
        let mut sets = (0..count)
            .map(|set| workload.call_buffers(engine.arena(), rank, set))
            .collect::<Result<Vec<_>>>()?;
        let mut operations = Vec::new();
        for set in &sets {
            checker.initialize(set, self.salt, engine.stream())?;
            operations.push(engine.prepare(&workload.calls(set, rank), &self.options, false)?);
        }
        let launches =
            operations.iter().map(|operation| Batch::new(engine, vec![operation.clone()], Launch::Eager));
        let launches = world.all_ok(launches.collect())?;
        Ok(Loaded { checker, first_set: sets.swap_remove(0), operations, launches })
    }

    fn time_loop(&mut self, loaded: &Loaded<E>) -> Result<RankSample> {
        let test = self.resources.test;
        let marked = if test.times_each_iteration { test.iterations as usize } else { 0 };
        let marks = Marks::new(self.engine.stream().device(), 2 * marked)?;
        let (began, mut untimed) = (self.start_together()?, Duration::ZERO);
        for (iteration, launch) in (0..test.iterations as usize).zip(loaded.launches.iter().cycle()) {
            let is_marked = iteration < marked;
            is_marked.then(|| marks.queue(2 * iteration, self.engine.stream())).transpose()?;
            self.engine.launch(launch)?;
            is_marked.then(|| marks.queue(2 * iteration + 1, self.engine.stream())).transpose()?;
            if test.blocking != Blocking::Nothing {
                self.wait()?;
            }
            if matches!(test.blocking, Blocking::WaitAndBarrier | Blocking::WaitAndUntimedBarrier) {
                let arrived = Instant::now();
                self.host_barrier()?;
                untimed += arrived.elapsed() * u32::from(test.blocking == Blocking::WaitAndUntimedBarrier);
            }
        }
        let mut sample = self.finish(began + untimed, test.iterations.into())?;
        let time_us = |iteration| marks.between(2 * iteration, 2 * iteration + 1).as_secs_f64() * 1e6;
        sample.iterations_us =
            (0..marked).map(|iteration| time_us(iteration) / f64::from(test.aggregate)).collect();
        Ok(sample)
    }

    fn time_graph(&mut self, loaded: &Loaded<E>) -> Result<RankSample> {
        let test = self.resources.test;
        self.host_barrier()?;
        let operations = loaded.operations.iter().cycle().take(test.iterations as usize).cloned().collect();
        let graph = Batch::new(&mut self.engine, operations, Launch::Graph)?;
        let began = self.start_together()?;
        for _ in 0..test.graph_launches {
            self.resources.launch_order.in_turn(test.timeout, || self.engine.launch(&graph))?;
        }
        self.finish(began, u64::from(test.iterations) * u64::from(test.graph_launches))
    }

    fn start_together(&mut self) -> Result<Instant> {
        self.host_barrier()?;
        self.engine.launch(&self.barrier)?;
        self.wait()?;
        Ok(Instant::now())
    }

    /// Waits for the iterations that have just been queued.
    fn finish(&mut self, began: Instant, iterations: u64) -> Result<RankSample> {
        let operations = iterations as f64 * f64::from(self.resources.test.aggregate);
        let so_far_us = || began.elapsed().as_secs_f64() * 1e6 / operations;
        let enqueue_us = so_far_us();
        self.wait()?;
        Ok(RankSample { time_us: so_far_us(), enqueue_us, ..RankSample::default() })
    }

    /// The wrong elements of the first check that finds any.
    fn check(&mut self, loaded: &Loaded<E>) -> Result<u64> {
        let mut wrong = 0;
        for _ in 0..self.resources.test.checks {
            self.salt += 1;
            self.host_barrier()?;
            let expectation =
                loaded.checker.initialize(&loaded.first_set, self.salt, self.engine.stream())?;
            self.engine.launch(&loaded.launches[0])?;
            self.wait()?;
            // SAFETY: the expectation is what `Checker::initialize` filled on this stream.
            let found = unsafe { Pattern::compare(self.engine.stream(), &expectation)? }.iter().sum();
            wrong = if wrong > 0 { wrong } else { found };
        }
        Ok(wrong)
    }

    fn wait(&mut self) -> Result<()> {
        let (stream, began) = (self.engine.stream(), Instant::now());
        // On the host, spinning would take a core from the work.
        while stream.device().gpu().is_some()
            && began.elapsed() < SPIN_TIME
            && !stream.is_idle(Duration::ZERO)?
        {
            std::thread::yield_now();
        }
        self.engine.wait()
    }

    fn host_barrier(&self) -> Result<()> {
        self.resources.world.all_ok(Ok(()))
    }
}

/// Whether receives land on what is still being sent. nccl-tests times such calls, and cannot check them.
fn overwrites_its_input(workload: &CellWorkload) -> bool {
    workload.placement == Placement::In
        && matches!(workload.collective, Collective::AllToAll | Collective::AllToAllV | Collective::SendRecv)
}

fn combine(
    samples: &[RankSample],
    test: &PerfTest,
    workload: &CellWorkload,
    is_checked: bool,
) -> Measurement {
    // One of nccl-tests' threads has finished when all of its GPUs have.
    let threads = || samples.chunks(test.gpus_per_thread as usize);
    let average = |pick: fn(&RankSample) -> f64| {
        let mut times = threads().map(|ranks| ranks.iter().map(pick).fold(0.0, f64::max));
        match test.average {
            Average::First => times.next().unwrap_or_default(),
            Average::Mean => times.sum::<f64>() / threads().len() as f64,
            Average::Least => times.fold(f64::INFINITY, f64::min),
            Average::Most => times.fold(0.0, f64::max),
        }
    };
    let slowest = |ranks: &[RankSample]| {
        let of = |iteration| ranks.iter().map(|sample| sample.iterations_us[iteration]).fold(0.0, f64::max);
        Vec::from_iter((0..ranks[0].iterations_us.len()).map(of))
    };
    let time_us = average(|sample| sample.time_us);
    let algbw_gb_s = workload.bytes() as f64 / time_us / 1e3;
    Measurement {
        time_us,
        enqueue_us: average(|sample| sample.enqueue_us),
        algbw_gb_s,
        busbw_gb_s: algbw_gb_s * workload.collective.bus_factor(workload.ranks),
        wrong: is_checked.then(|| samples.iter().map(|sample| sample.wrong).sum()),
        failed_threads: threads().filter(|ranks| ranks.iter().any(|sample| sample.wrong > 0)).count() as u32,
        iterations_us: slowest(samples),
        process_iterations_us: samples
            .chunks((test.threads * test.gpus_per_thread) as usize)
            .map(slowest)
            .collect(),
    }
}
