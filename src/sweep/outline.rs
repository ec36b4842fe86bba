//! What each engine's topology comes to: its channel count, and the ceiling that its bandwidth is set against.

use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_comm::{Outline, nodes_of, survey, this_host};
use collbench_core::collective::Backend;
use collbench_core::{Error, Result, settings};
use collbench_run::{Engine, Split, StoredTopology};
use collbench_topology::{NetworkKind, Surveyor, Warnings};

use super::plan::Plan;

impl Plan {
    /// Whether the ranks have the GPUs and the network that a survey would find.
    fn has_ceiling(&self) -> bool {
        self.backend == Backend::Cuda && !self.shared_gpu && !self.virtual_nodes && self.ranks > 1
    }

    pub(super) fn native_topology(&self, outline: Outline) -> StoredTopology {
        let Outline { channels, why, ceiling_gb_s, warnings, fabric } = outline;
        let is_searched = self.request.machine.transport.is_none() || fabric.is_some() && self.nodes > 1;
        let ceiling_gb_s = ceiling_gb_s.filter(|_| self.has_ceiling() && is_searched);
        StoredTopology {
            engine: Engine::Native,
            split: Split::None,
            channels: Some(channels),
            why: Some(why),
            ceiling_gb_s,
            warnings,
            fabric,
        }
    }

    /// All ranks must call this. NCCL does its own search, so a fault in this one costs only the ceiling.
    pub(super) fn nccl_topology(&self, job: &Job, device: &Device) -> Result<Option<StoredTopology>> {
        let is_wanted = self.has_ceiling() && self.request.grid.engine.contains(&Engine::Nccl);
        let Some(ordinal) = device.ordinal().filter(|_| is_wanted) else { return Ok(None) };
        let mut settings = self.request.settings.clone();
        [settings::TOPO_DUMP_FILE, settings::GRAPH_DUMP_FILE]
            .iter()
            .for_each(|name| settings.set(name, "", "NCCL"));
        let (wiring, mut warnings) =
            (nodes_of(job.members().map(|member| member.node), 1)?, Warnings::default());
        let own_gpu = Some((this_host(), ordinal));
        let surveyor = Surveyor {
            rank: job.rank(),
            wiring: &wiring,
            own_gpu,
            network: NetworkKind::Fastest,
            without_p2p: &[],
            settings: &settings,
        };
        let cluster = match survey(job, &surveyor, &settings, &mut warnings) {
            Err(Error::Invalid(cause)) => {
                warnings.add(format!("NCCL's ceiling is unknown: {cause}"));
                None
            }
            surveyed => surveyed?,
        };
        let ceiling_gb_s = cluster.map(|cluster| cluster.ring_ceiling_gb_s());
        Ok(Some(StoredTopology {
            engine: Engine::Nccl,
            split: Split::None,
            channels: None,
            why: None,
            ceiling_gb_s,
            warnings: warnings.lines(),
            fabric: None,
        }))
    }
}
