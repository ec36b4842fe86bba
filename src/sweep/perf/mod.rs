//! nccl-tests' measurement, with either engine: the mean time of a fixed number of operations, on the host's clock.
//!
//! NCCL runs in this process, with the user's environment as it is and with none of our plugins.

mod places;
mod split;
mod timing;
mod traffic;
mod turns;

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_comm::{Config, Options};
use collbench_core::collective::{Collective, DataType, Placement, ReduceOp};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Launch};
pub use places::{Places, RankPlace};
pub use split::Split;
pub use timing::{Average, Blocking, Half, Line};
use timing::{Resources, Tester};
pub use traffic::Traffic;

use super::tables::Tables;
use super::workload::Workload;
use crate::engine::Native;
use crate::engine::nccl::{self, Api, Library, Nccl, Shape, Source};
use turns::Turn;

/// After a process is lost, the ranks here get this long to end by themselves.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// What nccl-tests' flags and variables ask for.
#[derive(Clone)]
pub struct Test {
    pub collective: Collective,
    /// `None` is the native engine.
    pub library: Option<Library>,
    pub threads: u32,
    pub gpus_per_thread: u32,
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub step_bytes: u64,
    /// Above 1, it replaces `step_bytes`.
    pub step_factor: u64,
    pub iterations: u32,
    pub warm_ups: u32,
    pub aggregate: u32,
    /// `None` repeats for ever.
    pub cycles: Option<u32>,
    pub checks: u32,
    pub dtypes: Vec<DataType>,
    pub ops: Vec<ReduceOp>,
    /// `None` is every rank.
    pub root: Option<u32>,
    pub average: Average,
    pub blocking: Blocking,
    /// 0 launches eagerly.
    pub graph_launches: u32,
    pub times_each_iteration: bool,
    pub timeout: Duration,
    pub buffers: Buffers,
    pub cta_policy: Option<u32>,
    pub unalign: u64,
    pub split: Option<Split>,
    pub traffic: Traffic,
}

/// What the ranks' threads tell the one that prints.
enum News {
    Line(Box<Line>),
    RankEnded(Result<()>),
    ProcessLost,
}

impl Test {
    /// Runs the test, and hands each line to `report` as it is measured, in every process.
    ///
    /// After an error, ranks may be left waiting inside NCCL. The caller must then end the process.
    pub fn run(
        &self,
        processes: &Job,
        places: &Places,
        config: &Config,
        mut report: impl FnMut(&Line) -> Result<()>,
    ) -> Result<()> {
        let api = self.library.as_ref().map(|library| Api::open(&library.path).map(Arc::new)).transpose()?;
        let (sender, news) = channel();
        let jobs = processes.expand(places.devices.len() as u32)?;
        let (lost, tables) = (sender.clone(), Arc::new(Tables::default()));
        processes.on_abort(move || _ = lost.send(News::ProcessLost));
        let turns = (0..self.threads).flat_map(|_| Turn::deal(self.gpus_per_thread));
        for (at, ((world, device), turn)) in jobs.into_iter().zip(&places.devices).zip(turns).enumerate() {
            let rank = Rank {
                test: self.clone(),
                places: places.clone(),
                device: device.clone(),
                config: Config { timeout: self.timeout, ..config.clone() },
                api: api.clone(),
                tables: tables.clone(),
                turn,
                reporter: (at == 0).then(|| sender.clone()),
            };
            let sender = sender.clone();
            std::thread::spawn(move || sender.send(News::RankEnded(rank.run(&world))));
        }
        let (mut running, mut patience) = (places.devices.len(), Duration::MAX);
        while running > 0 {
            match news.recv_timeout(patience) {
                Ok(News::Line(line)) => report(&line)?,
                Ok(News::RankEnded(outcome)) => running -= outcome.map(|()| 1)?,
                Ok(News::ProcessLost) => patience = LAST_WORDS,
                Err(_) => {
                    return Err(processes
                        .failure()
                        .unwrap_or(Error::Failed("another process has failed".into())));
                }
            }
        }
        Ok(())
    }

    /// The sizes of the table's lines.
    fn sizes(&self) -> impl Iterator<Item = u64> {
        let next = |&size: &u64| match self.step_factor {
            2.. => size.checked_mul(self.step_factor),
            _ => size.checked_add(self.step_bytes),
        };
        std::iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= self.max_bytes)
    }

    fn workload(&self, (dtype, op, root): Variant, size: u64, placement: Placement, ranks: u32) -> Workload {
        let collective = self.collective;
        let count = collective.count_for_size(size, dtype, ranks);
        let matrix = (collective == Collective::AllToAllV).then(|| self.traffic.counts(ranks, count, dtype));
        let count = if matrix.is_some() && self.traffic.is_from_file() { 0 } else { count };
        let (aggregate, unalign) = (self.aggregate, self.unalign);
        Workload {
            collective,
            dtype,
            op,
            root,
            placement,
            aggregate,
            ranks,
            count,
            matrix,
            rotates: true,
            unalign,
        }
    }

    /// Each type, operation and root, in the table's order.
    fn variants(&self, roots: u32) -> Vec<Variant> {
        let ops =
            if self.collective.reduces() { self.ops.iter().copied().map(Some).collect() } else { vec![None] };
        let roots: Vec<_> = match self.collective.has_root() {
            true => self.root.map_or(0..roots, |root| root..root + 1).map(Some).collect(),
            false => vec![None],
        };
        let with_op = self.dtypes.iter().flat_map(|&dtype| ops.iter().map(move |&op| (dtype, op)));
        with_op.flat_map(|(dtype, op)| roots.iter().map(move |&root| (dtype, op, root))).collect()
    }

    /// Room for one out-of-place set of the largest size.
    fn arena_bytes(&self, ranks: u32) -> u64 {
        let largest = |variant| self.workload(variant, self.max_bytes, Placement::Out, ranks).set_bytes();
        self.variants(1).into_iter().map(largest).max().unwrap_or(0)
    }

    fn launch(&self) -> Launch {
        if self.graph_launches > 0 { Launch::Graph } else { Launch::Eager }
    }
}

type Variant = (DataType, Option<ReduceOp>, Option<u32>);

/// What one rank's thread owns.
struct Rank {
    test: Test,
    places: Places,
    device: Device,
    config: Config,
    api: Option<Arc<Api>>,
    tables: Arc<Tables>,
    turn: Turn,
    reporter: Option<Sender<News>>,
}

impl Rank {
    fn run(self, world: &Job) -> Result<()> {
        let (test, places) = (&self.test, &self.places);
        let group = world.split(places.ranks[world.rank() as usize].group)?;
        let (variants, arena_bytes) =
            (test.variants(places.smallest_group()), test.arena_bytes(group.ranks()));
        let resources =
            |arena| Resources { test, world, group: &group, arena, tables: &self.tables, turn: &self.turn };
        // Sending fails only when the process is ending anyway.
        let report =
            |line| _ = self.reporter.as_ref().map(|reporter| reporter.send(News::Line(Box::new(line))));
        let Some(api) = &self.api else {
            let engine = Native::new(&group, &self.device, &self.config)?;
            let arena = world.all_ok(self.device.alloc(arena_bytes))?;
            return Tester::new(engine, Options::default(), resources(arena))?.run(&variants, report);
        };
        let engine =
            Nccl::new(api.clone(), &self.device, group.rank(), group.ranks(), arena_bytes, Source::Nccl);
        let mut engine = world.all_ok(engine)?.with_timeout(test.timeout);
        let shape = Shape {
            least_channels: None,
            most_channels: places.most_channels,
            buffers: test.buffers,
            launch: test.launch(),
            cta_policy: test.cta_policy,
            nvlink_centric: true,
            is_profiled: false,
        };
        engine.connect(shape, &group.broadcast(|| engine.invitation())??)?;
        let arena = engine.arena().clone();
        Tester::new(engine, nccl::Options { shape, rule: None }, resources(arena))?.run(&variants, report)
    }
}
