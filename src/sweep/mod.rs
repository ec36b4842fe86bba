//! The sweep: it plans cells, and then checks, times and traces each on all ranks.

mod expected;
mod fault;
mod matrix;
mod measure;
mod plan;
mod request;
mod station;
mod stations;
mod statistics;
mod steering;
mod tables;
#[cfg(test)]
mod tests;
pub mod worker;
mod workload;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use fault::Fault;
pub use matrix::Matrix;
use measure::Measurer;
pub use plan::{Group, Plan};
pub use request::{Contender, Request, TraceMode};
use station::{Outfit, Station};
use stations::Stations;
use tables::Tables;
use worker::{Seat, Workers};

use crate::collective::{DataType, Protocol, ReduceOp, size};
use crate::comm::Config;
use crate::device::Device;
use crate::engine::{Factory, Native};
use crate::error::{Error, Result};
use crate::executor::cuda::precompile;
use crate::job::Job;
use crate::run::{Cell, Engine, Measured, Status};
use crate::schedule::flat::Reduction;
use crate::topology::Wiring;
use crate::{lock, on_threads};

/// A rank waits this much longer than the time-out for the others, which may be exporting or compiling.
const PATIENCE: Duration = Duration::from_secs(600);
/// A setting's remaining sizes are skipped after this many time-outs.
const MAX_TIMEOUTS: u32 = 2;

/// A plan, and the ranks that will measure it.
pub struct Sweep {
    pub plan: Plan,
    pub devices: Vec<Device>,
    /// `None` if the plan has no native cell.
    pub factory: Option<Arc<Factory>>,
    workers: Workers,
}

impl Sweep {
    /// Does everything that can fail before measuring: it connects the ranks, checks memory and compiles.
    pub fn new(plan: Plan, devices: Vec<Device>, config: Config) -> Result<Self> {
        let needed = plan.memory_per_rank().saturating_mul(plan.arenas());
        for device in &devices {
            let sharing = devices.iter().filter(|other| other.ordinal() == device.ordinal()).count() as u64;
            if let Some(free) = device.free_bytes().filter(|&free| needed.saturating_mul(sharing) > free) {
                let [needed, free] = [needed, free].map(|bytes| size::format(bytes >> 20 << 20));
                return Err(Error::Invalid(format!(
                    "the largest size needs {needed} for each of {sharing} ranks on {device:?}, which has {free} free"
                )));
            }
        }
        if let Some(gpu) = devices[0].gpu().filter(|_| plan.needs_native()) {
            precompile(&plan.kernels(), gpu.architecture)?;
        }
        let factory = plan.needs_native().then(|| Factory::new(devices.clone(), config)).transpose()?;
        let (request, wiring) = (&plan.request, Wiring::even(plan.ranks, plan.request.virtual_nodes));
        let seat = |(device, rank): (&Device, u32)| Seat {
            rank,
            gpu: device.ordinal(),
            virtual_node: (request.virtual_nodes > 1).then(|| wiring.node_of(rank)),
        };
        let seats = devices.iter().zip(0..).map(seat).collect();
        let workers = Workers::new(seats, plan.ranks, plan.memory_per_rank(), request.timeout, request.fault);
        Ok(Self { plan, devices, factory, workers })
    }

    /// Measures every cell. `record` gets each group of rivals when it ends, while nothing is being timed.
    pub fn run(&self, record: impl FnMut(&Group, Vec<Measured>) -> Result<()> + Send) -> Result<()> {
        let (record, tables) = (Mutex::new(record), Arc::default());
        let jobs = Job::local(self.plan.ranks, self.plan.request.timeout.saturating_add(PATIENCE));
        let run_rank = |job: Job| {
            let native = self
                .factory
                .as_ref()
                .map(|factory| self.native_station(factory, &job, &tables))
                .transpose()?;
            let mut measurer =
                Measurer::new(Stations { plan: &self.plan, job: &job, native, workers: &self.workers });
            let mut timeouts: HashMap<String, u32> = HashMap::new();
            for group in &self.plan.groups {
                let given_up = |cell: &Cell| {
                    let count = timeouts.get(&setting(cell)).filter(|&&count| count >= MAX_TIMEOUTS);
                    count.map(|_| "this setting has timed out twice".into())
                };
                let (measured, usable) = measurer.measure(group, given_up);
                for each in measured.iter().filter(|each| each.row.status == Status::Timeout) {
                    *timeouts.entry(setting(&each.row.cell)).or_default() += 1;
                }
                job.broadcast(|| lock(&record)(group, measured))??;
                usable?;
            }
            Ok(())
        };
        on_threads(jobs, run_rank).into_iter().collect()
    }

    fn native_station(
        &self,
        factory: &Arc<Factory>,
        job: &Job,
        tables: &Arc<Tables>,
    ) -> Result<Station<Native>> {
        let (engine, request) = (Native::new(factory.clone(), job)?, &self.plan.request);
        let outfit = Outfit {
            rank: job.rank(),
            arena: job.all_ok(engine.stream.device().alloc(self.plan.memory_per_rank()))?,
            tables: tables.clone(),
            files: request.files.clone(),
            fault: request.fault.filter(|_| job.rank() + 1 == job.ranks()),
        };
        Ok(Station::new(engine, outfit))
    }
}

/// A cell without its size.
fn setting(cell: &Cell) -> String {
    format!("{:?}", Cell { number: 0, bytes: 0, count: 0, ..cell.clone() })
}

impl Plan {
    /// The kernels that the cells may need, as protocol, reduction and whether traced.
    fn kernels(&self) -> Vec<(Protocol, Reduction, bool)> {
        let copying = Reduction { dtype: DataType::F32, op: ReduceOp::Sum };
        let mut kernels = vec![(Protocol::Ll, copying, false)];
        for cell in self
            .cells()
            .filter(|planned| planned.skip.is_none() && planned.cell.engine == Engine::Native)
            .map(|planned| &planned.cell)
        {
            let reduction = cell.op.map_or(copying, |op| Reduction { dtype: cell.dtype, op });
            for protocol in
                cell.protocol.map_or(vec![Protocol::Ll, Protocol::Simple], |protocol| vec![protocol])
            {
                for kernel in [false, self.request.trace == TraceMode::Steps]
                    .map(|traced| (protocol, reduction, traced))
                {
                    if !kernels.contains(&kernel) {
                        kernels.push(kernel);
                    }
                }
            }
        }
        kernels
    }
}
