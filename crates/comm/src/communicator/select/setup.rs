//! Makes a communicator's selector: its topology, its channel count, and the settings that its ranks share.

use collbench_core::Result;
use collbench_core::collective::MAX_CHANNELS;
use collbench_core::event::Direction;
use collbench_core::fabric::FabricOutline;
use collbench_core::settings::{self, Settings};
use collbench_files::read_rules;
use collbench_topology::{
    Channels, Cluster, Count, Dialect, Host, Limits, NetworkKind, Surveyor, Warnings, Wiring,
};
use serde::{Deserialize, Serialize};

use super::one_device::{HOST, JobSize, SHARED_GPU};
use super::policy::Policy;
use super::{CostModel, Selector};
use crate::communicator::{Links, survey, this_host};
use crate::device::Device;
use crate::job::Job;

/// One proxy thread sets the pace between nodes, and more channels only give it smaller messages.
const SOCKET_CHANNELS: usize = 4;
/// A block takes a whole multiprocessor. A job's ranks that share a GPU also compute there, and have other communicators,
/// whose ranks this one cannot count. With so many, all blocks of 8 ranks fit on a Hopper GPU however they are grouped.
const JOB_CHANNELS: usize = 16;

/// What a communicator found, for its user. It is the same on every rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    /// The most channels that `auto` uses.
    pub channels: u32,
    /// Why it uses that many.
    pub why: String,
    /// The bus bandwidth of all searched rings, if the ranks have the GPUs and links that were searched.
    pub ceiling_gb_s: Option<f32>,
    /// What is amiss with the topology or the network.
    pub warnings: Vec<String>,
    /// `None` unless the links between nodes use libfabric.
    pub fabric: Option<FabricOutline>,
}

/// What the ranks run on. Only `own_gpu` and `network` differ between them.
#[derive(Clone, Copy)]
pub(super) struct Hardware<'a> {
    /// The rank's host and the ordinal of its GPU, if every rank has a GPU to itself.
    pub own_gpu: Option<(&'a Host, u32)>,
    /// The most ranks on one device.
    pub sharing: u32,
    /// The most blocks that a rank may launch. The host has none.
    pub blocks: Option<u32>,
    /// Whether the ranks are a program's that joined by an id or a launcher.
    pub is_in_job: bool,
    pub has_ll128: bool,
    pub network: NetworkKind<'a>,
    /// The pairs of a node's ranks that lack P2P.
    pub without_p2p: &'a [(u32, u32)],
}

impl Selector {
    /// All ranks must call this, each from its own thread.
    pub fn agree(
        job: &Job,
        device: &Device,
        wiring: &Wiring,
        links: &Links,
        network: NetworkKind,
        settings: &Settings,
        is_in_job: bool,
    ) -> Result<Self> {
        let sharing = job.all_gather(&links.sharing(job.rank()))?.into_iter().max().unwrap_or(1);
        let own_gpu = device.ordinal().filter(|_| sharing == 1).map(|ordinal| (this_host(), ordinal));
        let hardware = Hardware {
            own_gpu,
            sharing,
            blocks: links.blocks(),
            is_in_job,
            has_ll128: links.ll128_hazard().is_none(),
            network,
            without_p2p: &links.without_p2p(),
        };
        let mut selector = Self::on(job, hardware, wiring, settings)?;
        selector.outline.warnings.splice(..0, links.warnings());
        Ok(selector)
    }

    pub(super) fn on(job: &Job, hardware: Hardware, wiring: &Wiring, own: &Settings) -> Result<Self> {
        let read_shared =
            || -> Result<_> { Ok((own.clone(), own.file(settings::TUNER_CONFIG_FILE, read_rules)?)) };
        let (settings, rules) = job.broadcast(read_shared)??;
        let mut warnings = Warnings::default();
        let surveyor = Surveyor {
            rank: job.rank(),
            wiring,
            own_gpu: hardware.own_gpu,
            network: hardware.network,
            without_p2p: hardware.without_p2p,
            settings: own,
        };
        let cluster = survey(job, &surveyor, &settings, &mut warnings)?;

        let job_size =
            JobSize { ranks: job.ranks(), nodes: wiring.nodes().len() as u32, sharing: hardware.sharing };
        let dialect = cluster.as_ref().map_or(Dialect::Nccl, |cluster| cluster.first().dialect);
        let policy = Policy::new(&settings, rules.unwrap_or_default(), dialect)?;
        policy.doubts(job_size).into_iter().for_each(|doubt| warnings.add(doubt));
        let limits = Limits::new(&settings, dialect, &mut warnings)?;
        let count = hardware.count(cluster.as_ref().map(|cluster| &cluster.count), job_size.nodes, &limits);
        let no_limits = Limits::new(&Settings::default(), dialect, &mut warnings)?;
        let own_count =
            hardware.count(cluster.as_ref().map(|cluster| &cluster.unbounded), job_size.nodes, &no_limits);
        let channels = count.sources.len() as u32;
        let (bounded, unbounded) = match &cluster {
            Some(cluster) => {
                cluster.wire().map(|wired| (wired.clone(), wired.counted(&cluster.unbounded)))?
            }
            None => [0, 1].map(|_| Channels::in_rank_order(wiring.clone())).into(),
        };
        let nics = |direction| cluster.as_ref()?.nics(&unbounded, job.rank(), direction);
        let nics = nics(Direction::Send).zip(nics(Direction::Recv)).map(Into::into);
        // The host's one channel is a preference, which a tuner may overrule.
        let is_open = cluster.is_none() && hardware.blocks.is_none();
        let is_searched = cluster.is_some();
        let cluster = cluster.filter(|_| hardware.own_gpu.is_some() && job_size.ranks > 1);
        let ceiling_gb_s = cluster.as_ref().map(Cluster::ring_ceiling_gb_s);
        Ok(Self {
            policy,
            cost_model: match (cluster, hardware.blocks) {
                (Some(cluster), _) => CostModel::Gpus(Box::new(cluster)),
                (None, Some(_)) => CostModel::OneDevice(&SHARED_GPU),
                (None, None) => CostModel::OneDevice(&HOST),
            },
            job_size,
            has_ll128: hardware.has_ll128,
            bounded,
            unbounded,
            most_channels: if is_open { limits.most() as u32 } else { channels },
            most_file_channels: limits.most() as u32,
            is_bounded: count.sources.len() != own_count.sources.len(),
            is_searched,
            outline: Outline {
                channels,
                why: count.why,
                ceiling_gb_s,
                warnings: warnings.lines(),
                fabric: None,
            },
            nics,
        })
    }
}

impl Hardware<'_> {
    fn count(&self, searched: Option<&Count>, nodes: u32, limits: &Limits) -> Count {
        let network =
            if matches!(self.network, NetworkKind::Sockets) { "over sockets" } else { "over a fabric" };
        let mut count = match (searched, self.blocks) {
            (Some(searched), _) => searched.clone(),
            (None, Some(_)) if nodes > 1 => Count::plain(SOCKET_CHANNELS, network, limits),
            (None, Some(_)) if self.sharing == 1 => {
                Count::plain(MAX_CHANNELS as usize, "for want of a topology", limits)
            }
            (None, Some(_)) if self.is_in_job => {
                Count::plain(JOB_CHANNELS, "on a GPU that a job's ranks share", limits)
            }
            // As NCCL does.
            (None, Some(_)) => Count::plain(MAX_CHANNELS as usize, "on a shared GPU", limits),
            (None, None) => Count::plain(1, "on the CPU", limits),
        };
        if let Some(blocks) = self.blocks {
            count.cut(blocks.max(1) as usize, "to fit the multiprocessors that a rank has");
        }
        count
    }
}
