//! Takes every process of a job from a request to the same plan.

use collbench_analysis::tune;
use collbench_comm::Config;
use collbench_comm::job::Job;
use collbench_core::Result;

use super::engines::Intent;
use super::{Layout, Plan, Request, rdma};

pub struct Setup {
    pub plan: Plan,
    pub layout: Layout,
    pub config: Config,
    pub warnings: Vec<String>,
    pub notices: Vec<String>,
}

impl Setup {
    /// Every process calls this. Only process 0 needs to know `resumes_without_nccl`.
    pub fn agree(
        processes: &Job,
        mut request: Request,
        tuning: Option<&tune::Options>,
        resumes_without_nccl: bool,
        dry_run: bool,
    ) -> Result<Self> {
        // What the processes say to each other next depends on these.
        let facts = [
            ("collbench's version", env!("CARGO_PKG_VERSION").to_string()),
            ("--virtual-nodes", request.machine.virtual_nodes.to_string()),
            ("--dry-run", dry_run.to_string()),
        ];
        processes.compare(&facts.into_iter().map(|(item, value)| (item.into(), value)).collect())?;
        let layout = Layout::agree(processes, &request)?;
        let resumes_without_nccl = processes.broadcast(|| resumes_without_nccl)?;
        let intent = Intent { tunes: tuning.is_some(), resumes_without_nccl };
        let plan = || {
            let left_out = request.choose_engines(processes, &layout, intent)?;
            rdma::insist(&mut request)?;
            tuning.map(|options| request.prepare_for_tuning(options.max_channels)).transpose()?;
            Ok((Plan::new(request, &layout)?, left_out))
        };
        let blame = |error| processes.blame(error);
        let (plan, left_out) = processes.all_ok(plan().map_err(blame))?;
        let conflicts = processes.all_ok(plan.request.conflicts().map_err(blame))?;
        let config = processes.all_ok(config(&plan.request).map_err(blame))?;
        let warnings = conflicts.iter().chain(&layout.warnings).cloned().collect();
        let notices = layout.notices.iter().chain(&left_out).chain(&plan.notices).cloned().collect();
        Ok(Self { plan, layout, config, warnings, notices })
    }
}

fn config(request: &Request) -> Result<Config> {
    Ok(Config {
        virtual_nodes: request.machine.virtual_nodes,
        timeout: request.method.timeout,
        slowdown: request.planted.slowdown,
        transport: request.machine.transport,
        ..Config::following(&request.settings)?
    })
}
