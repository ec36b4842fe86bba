//! Takes the ranks of a job through the stages of a topology survey.

use std::sync::OnceLock;

use collbench_core::Result;
use collbench_core::settings::Settings;
use collbench_topology::{Cluster, Host, NodeFindings, Surveyor, Warnings};

use crate::device::cuda;
use crate::job::Job;

/// The machine that this process runs on. With CUDA, its GPUs are the visible ones, by ordinal.
pub fn this_host() -> &'static Host {
    static THIS: OnceLock<Host> = OnceLock::new();
    THIS.get_or_init(|| Host::detect(cuda::identities().ok()))
}

/// All ranks must call this, and all get the same result. `shared` are settings on which they agree.
pub fn survey(
    job: &Job,
    surveyor: &Surveyor,
    shared: &Settings,
    warnings: &mut Warnings,
) -> Result<Option<Cluster>> {
    let first_rank = surveyor.wiring.neighbours(job.rank()).0[0];
    let send_to_first_rank = |detected| job.send_to(Some((first_rank, detected)))?.into_iter().collect();
    let findings = surveyor.detect().map_or(Ok(Vec::new()), send_to_first_rank).and_then(|seen| {
        if job.rank() == first_rank { surveyor.search_node(seen) } else { Ok(NodeFindings::default()) }
    });
    surveyor.join(job.agree(findings)?, shared, warnings)
}
