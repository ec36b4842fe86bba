//! nccl-tests' measurement, with either engine: the mean time of a fixed number of operations, on the host's clock.
//!
//! The devices, engines, buffers and expected values are a sweep's. Only the timing is nccl-tests' own. NCCL runs in this
//! process, with the user's environment as it is and with none of our plugins.

mod places;
mod split;
mod test;
mod timing;
mod traffic;
mod turns;

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_comm::{Config, Options};
use collbench_core::{Error, Result};
use collbench_run::Launch;

use super::workload::Tables;
use crate::engine::Native;
use crate::engine::nccl::{self, Api, Nccl, Shape, Source};
pub use places::Places;
pub use split::Split;
pub use test::{Average, Blocking, Test};
pub use timing::{Half, Line};
use timing::{Resources, Tester};
pub use traffic::Traffic;
use turns::Turn;

/// After a process is lost, the ranks here get this long to end by themselves.
const GRACE: Duration = Duration::from_secs(1);

/// What the ranks' threads tell the one that prints.
enum News {
    Line(Box<Line>),
    RankEnded(Result<()>),
    ProcessLost,
}

/// What this process's ranks have in common. Their threads may outlive [`run`].
struct Shared {
    test: Test,
    places: Places,
    config: Config,
    /// `None` is the native engine.
    api: Option<Arc<Api>>,
    tables: Tables,
}

/// Runs the test, and hands each row to `report` as it is measured, in every process.
///
/// After an error, ranks may be left waiting inside NCCL. The caller must then end the process.
pub fn run(
    processes: &Job,
    test: &Test,
    places: &Places,
    config: Config,
    mut report: impl FnMut(&Line) -> Result<()>,
) -> Result<()> {
    let shared = Arc::new(Shared {
        test: test.clone(),
        places: places.clone(),
        config: Config { timeout: test.timeout, ..config },
        api: test.library.as_ref().map(|library| Api::open(&library.path).map(Arc::new)).transpose()?,
        tables: Tables::default(),
    });
    let jobs = processes.expand(places.devices.len() as u32)?;
    let (sender, events) = channel();
    let lost = sender.clone();
    processes.on_abort(move || _ = lost.send(News::ProcessLost));
    let turns = (0..test.threads).flat_map(|_| Turn::deal(test.gpus_per_thread));
    for (local_rank, (world, turn)) in jobs.into_iter().zip(turns).enumerate() {
        let (shared, sender) = (shared.clone(), sender.clone());
        std::thread::spawn(move || {
            // Sending fails only when the process is ending anyway.
            let report = |line| _ = (local_rank == 0).then(|| sender.send(News::Line(Box::new(line))));
            sender.send(News::RankEnded(shared.run_rank(
                &world,
                &shared.places.devices[local_rank],
                &turn,
                report,
            )))
        });
    }
    let (mut running, mut longest_wait) = (places.devices.len(), Duration::MAX);
    while running > 0 {
        match events.recv_timeout(longest_wait) {
            Ok(News::Line(line)) => report(&line)?,
            Ok(News::RankEnded(outcome)) => running -= outcome.map(|()| 1)?,
            Ok(News::ProcessLost) => longest_wait = GRACE,
            Err(_) => {
                return Err(processes.failure().unwrap_or(Error::Failed("another process has failed".into())));
            }
        }
    }
    Ok(())
}

impl Shared {
    fn run_rank(&self, world: &Job, device: &Device, turn: &Turn, report: impl FnMut(Line)) -> Result<()> {
        let Self { test, places, tables, .. } = self;
        let group = &world.split(places.groups[world.rank() as usize])?;
        let (variants, arena_bytes) =
            (test.variants(places.smallest_group()), test.arena_bytes(group.ranks()));
        let resources = Resources { test, world, group, tables, turn };
        let Some(api) = self.api.clone() else {
            let engine = world.all_ok(Native::new(group, device, &self.config, arena_bytes))?;
            return Tester::new(engine, Options::default(), resources)?.run(&variants, report);
        };
        let mut engine =
            world.all_ok(Nccl::new(api, device, group.rank(), group.ranks(), arena_bytes, Source::Nccl))?;
        engine.timeout = Some(test.timeout);
        let shape = Shape {
            least_channels: None,
            most_channels: places.most_channels,
            buffers: test.buffers,
            launch: if test.graph_launches > 0 { Launch::Graph } else { Launch::Eager },
            cta_policy: test.cta_policy,
            nvlink_centric: true,
            is_profiled: false,
        };
        engine.connect(shape, &group.broadcast(|| engine.invitation())??)?;
        Tester::new(engine, nccl::Options { shape, rule: None }, resources)?.run(&variants, report)
    }
}
