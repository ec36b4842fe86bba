//! Takes the ranks of a job through the stages of a topology survey.

use std::sync::OnceLock;

use collbench_core::Result;
use collbench_core::settings::Settings;
use collbench_topology::{Cluster, Host, NetworkKind, NodeFindings, Surveyor, Warnings, Wiring};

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

/// The ranks of this one's node that are too far from its GPU for P2P, by NCCL's rule. All ranks must call this.
pub fn beyond_p2p_level(job: &Job, wiring: &Wiring, ordinal: u32, settings: &Settings) -> Result<Vec<u32>> {
    let (rank, own_gpu, network) = (job.rank(), Some((this_host(), ordinal)), NetworkKind::Adapters(&[]));
    let surveyor = Surveyor { rank, wiring, own_gpu, network, without_p2p: &[], settings };
    let first_rank = wiring.neighbours(rank).0[0];
    let seen = job.send_to(surveyor.detect().and_then(Result::ok).map(|seen| (first_rank, seen)))?;
    let pairs = job.agree(surveyor.beyond_p2p_level(&seen))?.swap_remove(first_rank as usize);
    Ok(pairs.into_iter().filter_map(|(from, to)| (from == rank).then_some(to)).collect())
}
