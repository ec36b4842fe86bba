//! nccl-tests' measurement, with either engine: the mean time of a fixed number of operations, on the host's clock.
//!
//! The devices, engines, buffers and expected values are a sweep's. Only the timing is nccl-tests' own. NCCL runs in this
//! process, with the user's environment as it is and with none of our plugins.

mod launch_order;
mod layout;
mod split;
mod test;
mod timing;
mod traffic;

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_comm::{Config, Options};
use collbench_core::{Error, Result};
use collbench_run::Launch;

use super::workload::PatternCache;
use crate::engine::Native;
use crate::engine::nccl::{Allocator, Api, CommConfig, Nccl, NcclOptions};
use launch_order::LaunchOrder;
pub use layout::PerfLayout;
pub use split::SplitRule;
pub use test::{Average, Blocking, PerfTest};
pub use timing::{Measurement, PerfRow};
use timing::{PerfRank, Resources};
pub use traffic::Traffic;

/// After a process is lost, the ranks here get this long to end by themselves.
const GRACE: Duration = Duration::from_secs(1);

/// What the ranks' threads tell the one that prints.
enum RankEvent {
    Row(Box<PerfRow>),
    RankEnded(Result<()>),
    ProcessLost,
}

/// What this process's ranks have in common. Their threads may outlive [`run`].
struct Shared {
    test: PerfTest,
    layout: PerfLayout,
    config: Config,
    /// `None` is the native engine.
    api: Option<Arc<Api>>,
    patterns: PatternCache,
}

/// Runs the test, and hands each row to `report` as it is measured, in every process.
///
/// After an error, ranks may be left waiting inside NCCL. The caller must then end the process.
pub fn run(
    processes: &Job,
    test: &PerfTest,
    layout: &PerfLayout,
    config: Config,
    mut report: impl FnMut(&PerfRow) -> Result<()>,
) -> Result<()> {
    let shared = Arc::new(Shared {
        test: test.clone(),
        layout: layout.clone(),
        config: Config { timeout: test.timeout, ..config },
        api: test.library.as_ref().map(|library| Api::open(&library.path).map(Arc::new)).transpose()?,
        patterns: PatternCache::default(),
    });
    let jobs = processes.expand(layout.devices.len() as u32)?;
    let (sender, events) = channel();
    let lost = sender.clone();
    processes.on_abort(move || _ = lost.send(RankEvent::ProcessLost));
    let launch_orders = (0..test.threads).flat_map(|_| LaunchOrder::of_ranks(test.gpus_per_thread));
    for (local_rank, (world, launch_order)) in jobs.into_iter().zip(launch_orders).enumerate() {
        let (shared, sender) = (shared.clone(), sender.clone());
        std::thread::spawn(move || {
            // Sending fails only when the process is ending anyway.
            let report = |line| _ = (local_rank == 0).then(|| sender.send(RankEvent::Row(Box::new(line))));
            sender.send(RankEvent::RankEnded(shared.run_rank(
                &world,
                &shared.layout.devices[local_rank],
                &launch_order,
                report,
            )))
        });
    }
    let (mut running, mut longest_wait) = (layout.devices.len(), Duration::MAX);
    while running > 0 {
        match events.recv_timeout(longest_wait) {
            Ok(RankEvent::Row(line)) => report(&line)?,
            Ok(RankEvent::RankEnded(outcome)) => running -= outcome.map(|()| 1)?,
            Ok(RankEvent::ProcessLost) => longest_wait = GRACE,
            Err(_) => {
                return Err(processes
                    .failure()
                    .unwrap_or(Error::Failed("another process has failed".into())));
            }
        }
    }
    Ok(())
}

impl Shared {
    fn run_rank(
        &self,
        world: &Job,
        device: &Device,
        launch_order: &LaunchOrder,
        report: impl FnMut(PerfRow),
    ) -> Result<()> {
        let Self { test, layout, patterns, .. } = self;
        let group = &world.split(layout.groups[world.rank() as usize])?;
        let (variants, arena_bytes) =
            (test.variants(layout.smallest_group()), test.arena_bytes(group.ranks()));
        let resources = Resources { test, world, group, patterns, launch_order };
        let Some(api) = self.api.clone() else {
            let engine = world.all_ok(Native::new(group, device, &self.config, arena_bytes))?;
            return PerfRank::new(engine, Options::default(), resources)?.run(&variants, report);
        };
        let mut engine = world.all_ok(Nccl::new(
            api,
            device,
            group.rank(),
            group.ranks(),
            arena_bytes,
            Allocator::Nccl,
        ))?;
        engine.timeout = Some(test.timeout);
        let comm_config = CommConfig {
            least_channels: None,
            most_channels: layout.most_channels,
            buffers: test.buffers,
            launch: if test.graph_launches > 0 { Launch::Graph } else { Launch::Eager },
            cta_policy: test.cta_policy,
            nvlink_centric: true,
            is_profiled: false,
        };
        engine.connect(comm_config, &group.broadcast(|| engine.unique_id())??)?;
        PerfRank::new(engine, NcclOptions { comm_config, forced: None, follows_kernels: false }, resources)?
            .run(&variants, report)
    }
}
