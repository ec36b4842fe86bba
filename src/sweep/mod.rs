//! The sweep: it plans cells, and then checks, times and traces each on all ranks.

pub mod agreement;
mod conflicts;
mod engines;
mod expected;
mod fault;
mod history;
pub mod inputs;
mod layout;
mod lockstep;
mod manifest;
mod measure;
mod outline;
mod overlap;
mod overrides;
pub mod perf;
mod plan;
pub mod rdma;
mod recorder;
mod request;
mod runner;
mod runners;
mod setup;
mod split_job;
pub mod stages;
mod statistics;
mod tables;
#[cfg(test)]
mod tests;
mod timeline;
pub mod tuning;
pub mod worker;
mod workload;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use collbench_comm::device::Device;
use collbench_comm::device::cuda::Cublas;
use collbench_comm::job::Job;
use collbench_comm::{Config, precompile};
use collbench_core::collective::{Protocol, size};
use collbench_core::threads::{lock, on_threads};
use collbench_core::{Error, Result};
use collbench_run::{InputFiles, Journal, Measured, StoredLinks, StoredTopology, TraceMode};
use collbench_schedule::flat::Reduction;
pub use fault::Fault;
pub use history::History;
pub use layout::Layout;
use lockstep::Lockstep;
pub use manifest::manifest;
pub use measure::MAX_BATCH;
use measure::Measurer;
use plan::{COPYING, Turn};
pub use plan::{Group, Plan};
pub use recorder::Recorder;
pub use request::{AlgorithmSet, MachineRequest, Method, PlantedFaults, Request, Requirement};
use runner::{Runner, RunnerResources};
use runners::Runners;
pub use setup::Setup;

use crate::engine::Native;
use split_job::SplitJob;
use tables::Tables;
use timeline::Timeline;
use worker::{WorkerRank, Workers};

/// A plan, and this process's share of the ranks that will measure it.
pub struct Sweep {
    pub plan: Plan,
    pub layout: Layout,
    /// The native engine's links between all ranks. Only process 0 has them, and only if the job is not split.
    pub links: Vec<StoredLinks>,
    pub topologies: Vec<StoredTopology>,
    /// Only process 0 has them.
    pub input_files: InputFiles,
    /// That of the run's earlier parts, which every process must be given.
    pub history: History,
    /// Only process 0 has one.
    pub journal: Option<Arc<Journal>>,
    ranks: Ranks,
}

enum Ranks {
    Whole(Whole),
    SplitJob(Box<SplitJob>),
}

/// This process's ranks of a job that is one communicator.
struct Whole {
    /// One for each rank. There are none if the plan has no native cell.
    natives: Vec<Mutex<Runner<Native>>>,
    workers: Arc<Workers>,
    jobs: Vec<Job>,
}

impl Sweep {
    /// Does everything that can fail before measuring: it compares the processes' plans, checks memory, compiles
    /// and connects the ranks. Every process calls this, with the job in which each is one rank.
    pub fn new(processes: &Job, plan: Plan, layout: Layout, config: &Config) -> Result<Self> {
        let jobs = processes.expand(layout.devices.len() as u32)?;
        processes.compare(&plan.facts())?;
        let input_files = inputs::gather(processes, &plan.request)?;
        processes.all_ok(check_memory(&plan, &layout).map_err(|error| processes.blame(error)))?;
        let gpu = layout.devices[0].gpu().filter(|_| plan.totals.needs_native());
        let compiled = gpu.map(|gpu| precompile(&plan.kernels(), gpu.architecture)).transpose();
        processes.all_ok(compiled.map_err(|error| processes.blame(error)))?;
        let cublas = layout.devices[0].gpu().and(plan.product()).map(|_| Cublas::get()).transpose();
        processes.all_ok(cublas.map_err(|error| processes.blame(error)))?;

        let mut links = Vec::new();
        let (topologies, ranks) = if plan.request.is_split() {
            let split_job = SplitJob::new(&jobs, config);
            (split_job.survey(&plan, &layout)?, Ranks::SplitJob(split_job.into()))
        } else {
            let whole = Whole::connect(&plan, &layout, jobs, config, &mut links)?;
            (whole.survey(&plan, &layout)?, Ranks::Whole(whole))
        };
        Ok(Self {
            plan,
            layout,
            links,
            topologies,
            input_files,
            history: History::default(),
            journal: None,
            ranks,
        })
    }

    /// Measures every cell. On process 0, `record` gets the candidates of each turn when it ends, while nothing is being
    /// timed. A turn during which the job failed is not recorded, since its rows would only describe the failure.
    pub fn run(&self, record: impl FnMut(&Group, Vec<Measured>) -> Result<()> + Send) -> Result<()> {
        let record = Mutex::new(record);
        let record = |group: &Group, measured| lock(&record)(group, measured);
        match &self.ranks {
            Ranks::Whole(whole) => whole.run(self, &record),
            Ranks::SplitJob(split_job) => split_job.run(self, &record),
        }
    }

    /// A round's turns that have no rows yet.
    fn turns_left(&self, round: usize) -> impl Iterator<Item = Turn> {
        self.plan.turns_of(round).filter(|turn| !self.history.is_done(turn))
    }

    /// Has the journal name the cell at work, if this is the job's rank 0.
    fn note(&self, job: &Job, cell: Option<u32>) {
        self.journal.iter().filter(|_| job.rank() == 0).for_each(|journal| journal.note(cell));
    }

    /// Passes on the outcome of the round that ends a turn. Only a crash leaves the cell in the journal.
    fn survive<T>(&self, job: &Job, round: Result<T>) -> Result<T> {
        if round.is_ok() || job.was_interrupted() {
            self.note(job, None);
        }
        round
    }

    fn start_timeline(&self, job: &Job) -> Result<Option<Timeline>> {
        if self.plan.request.method.trace == TraceMode::Steps { Timeline::start(job) } else { Ok(None) }
    }
}

impl Whole {
    fn connect(
        plan: &Plan,
        layout: &Layout,
        jobs: Vec<Job>,
        config: &Config,
        links: &mut Vec<StoredLinks>,
    ) -> Result<Self> {
        let (mut natives, tables, fault) = (Vec::new(), Arc::default(), plan.request.planted.fault);
        if plan.totals.needs_native() {
            let equip =
                |at: usize, job: &Job| native_runner(plan, job, &layout.devices[at], config, &tables, fault);
            for (runner, gathered) in on_ranks(&jobs, equip)? {
                natives.push(Mutex::new(runner));
                links.extend(gathered);
            }
        }
        let worker_ranks = Vec::from_iter(jobs.iter().enumerate().map(|(at, job)| (at, job.rank(), job)));
        Ok(Self { natives, workers: workers(plan, layout, &worker_ranks, fault), jobs })
    }

    fn survey(&self, plan: &Plan, layout: &Layout) -> Result<Vec<StoredTopology>> {
        let outline = self.natives.first().map(|runner| lock(runner).engine.outline()).transpose()?;
        let of_nccl =
            on_ranks(&self.jobs, |at, job| plan.nccl_topology(job, &layout.devices[at]))?.swap_remove(0);
        Ok(outline.map(|outline| plan.native_topology(outline)).into_iter().chain(of_nccl).collect())
    }

    fn run(
        &self,
        sweep: &Sweep,
        record: &(impl Fn(&Group, Vec<Measured>) -> Result<()> + Sync),
    ) -> Result<()> {
        let run_rank = |at: usize, job: &Job| {
            let mut native = self.natives.get(at).map(lock);
            let (plan, native, workers) = (&sweep.plan, native.as_deref_mut(), &*self.workers);
            let (gpu, at_cell) = (sweep.layout.devices[at].ordinal(), &|cell| sweep.note(job, Some(cell)));
            let mut measurer =
                Measurer::new(Runners { plan, job, native, workers, gpu, at_cell }, Lockstep::default());
            let (mut history, mut timeline) = (sweep.history.clone(), sweep.start_timeline(job)?);
            for group in sweep.turns_left(0).flatten() {
                let (mut measured, usable) = measurer.measure(&group, |cell| history.objection(cell));
                sweep.survive(job, job.all_ok(Ok(())))?;
                let traces = measured.iter_mut().flat_map(|each| &mut each.traces);
                timeline.as_mut().map(|timeline| timeline.align(job, traces)).transpose()?;
                measured.iter_mut().for_each(|each| history.settle(&mut each.row));
                job.broadcast(|| record(&group, measured))??;
                usable?;
            }
            Ok(())
        };
        on_ranks(&self.jobs, run_rank).map(drop)
    }
}

/// Runs `work` on a thread for each rank. One that fails or panics ends the waits of all the others.
fn on_ranks<T: Send>(jobs: &[Job], work: impl Fn(usize, &Job) -> Result<T> + Sync) -> Result<Vec<T>> {
    let run = |(at, job): (usize, &Job)| {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(at, job)))
            .unwrap_or_else(|_| Err(Error::Failed(format!("rank {} has panicked", job.rank()))));
        outcome.inspect_err(|error| job.abort_flag().fail(error.clone()))
    };
    on_threads(jobs.iter().enumerate(), run).into_iter().collect()
}

fn check_memory(plan: &Plan, layout: &Layout) -> Result<()> {
    let product_bytes: u64 = plan.product().iter().flat_map(|shape| shape.matrix_bytes()).sum();
    for (device, &sharing) in layout.devices.iter().zip(&layout.sharing) {
        let needed = (plan.totals.arena_bytes + product_bytes / u64::from(sharing))
            .saturating_mul(plan.totals.arenas());
        if let Some(free) = device.free_bytes().filter(|&free| needed.saturating_mul(sharing.into()) > free) {
            let [needed, free] = [needed, free].map(|bytes| size::format(bytes >> 20 << 20));
            let beside = plan.product().map_or(String::new(), |shape| format!(", with --overlap {shape},"));
            let advice =
                if plan.request.grid.engine.len() > 1 { ". One --engine alone needs less" } else { "" };
            return Err(Error::Invalid(format!(
                "the largest size{beside} needs {needed} for each of {sharing} ranks on {device:?}, which has {free} free{advice}"
            )));
        }
    }
    Ok(())
}

/// A rank's runner, and on rank 0 every rank's links.
fn native_runner(
    plan: &Plan,
    job: &Job,
    device: &Device,
    config: &Config,
    tables: &Arc<Tables>,
    fault: Option<Fault>,
) -> Result<(Runner<Native>, Vec<StoredLinks>)> {
    let (engine, request) = (Native::new(job, device, config)?, &plan.request);
    let links = job.gather(&StoredLinks::of(job.rank(), engine.transports()))?.concat();
    let resources = RunnerResources {
        rank: job.rank(),
        arena: job.all_ok(device.alloc(plan.totals.arena_bytes).map_err(|error| job.blame(error)))?,
        tables: tables.clone(),
        files: request.files.clone(),
        fault: fault.filter(|_| job.rank() + 1 == job.ranks()),
    };
    Ok((Runner::new(engine, resources), links))
}

/// The workers of a communicator's ranks in this process. Each of those is its position here, its rank in the whole job,
/// and its end of the communicator's job, whose abort flag kills them.
fn workers(plan: &Plan, layout: &Layout, ranks: &[(usize, u32, &Job)], fault: Option<Fault>) -> Arc<Workers> {
    let (request, (.., job)) = (&plan.request, ranks[0]);
    let worker_rank = |&(at, in_whole, job): &(usize, u32, &Job)| WorkerRank {
        rank: job.rank(),
        gpu: layout.devices[at].ordinal(),
        virtual_node: (request.machine.virtual_nodes > 1).then(|| layout.ranks[in_whole as usize].node),
    };
    let worker_ranks = ranks.iter().map(worker_rank).collect();
    let workers = Arc::new(Workers::new(
        worker_ranks,
        job.ranks(),
        plan.totals.arena_bytes,
        request.method.timeout,
        fault,
    ));
    let watched = Arc::downgrade(&workers);
    // On a thread of its own, since killing may have to wait for a worker that is being started.
    job.on_abort(move || drop(std::thread::spawn(move || watched.upgrade().map(|it| it.kill_all()))));
    workers
}

impl Plan {
    /// The kernels that the cells may need, as protocol, reduction and whether traced.
    fn kernels(&self) -> Vec<(Protocol, Reduction, bool)> {
        let tracings: &[bool] =
            if self.request.method.trace == TraceMode::Off { &[false] } else { &[false, true] };
        let each = |&(protocol, reduction)| tracings.iter().map(move |&traced| (protocol, reduction, traced));
        [(Protocol::Ll, COPYING, false)]
            .into_iter()
            .chain(self.totals.kernels.iter().flat_map(each))
            .collect()
    }
}
