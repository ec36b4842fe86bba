//! Makes a communicator out of a job's ranks: their nodes, their links and their proxies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use collbench_core::collective::Transport;
use collbench_core::threads::{on_cores, on_threads};
use collbench_core::{Error, Result};
use collbench_topology::Wiring;

use super::Links;
use super::context::RankContext;
use super::guard::RaceGuard;
use super::programs::Programs;
use super::recording::Recording;
use super::runtime::{Runtime, Switch};
use super::{Communicator, Config, NetworkSetup, Selector, SplitContext};
use crate::device::Device;
use crate::executor::DeviceAbortFlag;
use crate::job::{Job, JoinOptions, UniqueId, numbered};
use crate::transport::{Proxy, ProxyId};

/// A rank waits at least this long for the others to make the same call, since they may be compiling.
const MIN_CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a failed link waits for the job to name a cause, such as a signal to its other end.
const NEWS_TIME: Duration = Duration::from_millis(250);

/// The proxies that a rank uses.
#[derive(Default)]
struct Proxies {
    own: Option<Arc<Proxy>>,
    /// Only rank 0 of several nodes has the CollNet switch's.
    switch: Option<Arc<Proxy>>,
    /// All of this process.
    nearby: Vec<Arc<Proxy>>,
}

impl Communicator {
    /// Creates all ranks in this process, rank `r` on `devices[r]`. Ranks may share a device.
    ///
    /// More than 7 ranks on one GPU need `CUDA_DEVICE_MAX_CONNECTIONS=32` in the environment.
    pub fn local(devices: &[Device], config: &Config) -> Result<Vec<Self>> {
        let ranks = devices.len().min(u32::MAX as usize) as u32;
        config.check(ranks)?;
        let jobs = Job::local(ranks, MIN_CALL_TIMEOUT);
        let each = jobs.iter().zip(devices).zip(RaceGuard::for_ranks(ranks));
        on_threads(each, |((job, device), guard)| Self::create(job, device, config, Some(guard)))
            .into_iter()
            .collect()
    }

    /// Joins the other ranks that have `id`, in whichever processes they are. Returns once all have come.
    ///
    /// Ranks of such a communicator never address each other's buffers. Rank 0's process coordinates, so dropping
    /// its last communicator of this id waits until the other ranks have dropped theirs.
    pub fn from_id(id: UniqueId, rank: u32, ranks: u32, device: &Device, config: &Config) -> Result<Self> {
        Self::guarded(
            &Job::join_by_id(id, rank, ranks, &join_options(config), &config.settings)?,
            device,
            config,
        )
    }

    /// The same for the processes that `srun`, `mpirun` or `torchrun` started, with one rank each. Without a launcher,
    /// it has one rank. `device` is given the number of the job's processes before this one on its host.
    pub fn from_launcher(device: impl FnOnce(u32) -> Result<Device>, config: &Config) -> Result<Self> {
        let job = Job::join(&join_options(config), &config.settings)?;
        let own = job.member(job.rank());
        let local_rank =
            job.members().take(job.rank() as usize).filter(|other| other.machine == own.machine).count();
        Self::guarded(&job, &job.all_ok(device(local_rank as u32).map_err(|error| job.blame(error)))?, config)
    }

    /// A communicator of the ranks that give the same `colour`, in the order of their keys and then of their ranks.
    /// Every rank must call this, and one without a colour gets none. The ranks stay on their nodes, whatever
    /// `config` says of those.
    pub fn split(&mut self, colour: Option<u32>, key: i32, config: &Config) -> Result<Option<Self>> {
        let part = self.job.split_by_key(colour.map_or(u64::MAX, u64::from), key.into())?;
        let create = |_| {
            let nodes = Some(part.all_gather(&self.wiring.node_of(self.rank()))?);
            let split = SplitContext { nodes, gpu_sharing: self.links.sharing_for_split(self.rank()) };
            Self::guarded(&part, self.device(), &Config { virtual_nodes: 1, split, ..config.clone() })
        };
        // No rank launches until all parts have loaded their kernels, which would wait for that launch.
        self.job.all_ok(colour.map(create).transpose())
    }

    fn guarded(parent: &Job, device: &Device, config: &Config) -> Result<Self> {
        Self::create(parent, device, config, Some(RaceGuard::alone(parent.rank())))
    }

    /// One rank's end of a new communicator of `parent`'s ranks, all of which must call this. If a link between
    /// two of them is ever cut, `parent` fails.
    ///
    /// # Safety
    /// The ranks may be in several processes, so their launches reserve no buffers and their order is not checked.
    /// - All ranks must give the same `config`, apart from [`Config::split`] and the settings that are a host's own.
    /// - All ranks must launch the same operations in the same order.
    /// - From a launch until its stream is synchronized, only that stream may use the operation's outputs, and
    ///   nothing else may write its inputs.
    /// - After an abort, all ranks must synchronize and drop the communicator before any uses those buffers again.
    pub unsafe fn join(parent: &Job, device: &Device, config: &Config) -> Result<Self> {
        Self::create(parent, device, config, None)
    }

    fn create(parent: &Job, device: &Device, config: &Config, guard: Option<RaceGuard>) -> Result<Self> {
        let (rank, ranks) = (parent.rank(), parent.ranks());
        config.check(ranks)?;
        let job = parent.duplicate(config.timeout.max(MIN_CALL_TIMEOUT))?;
        let nodes = config.split.nodes.clone();
        let nodes = nodes.unwrap_or_else(|| job.members().map(|member| member.node).collect());
        let wiring = Arc::new(nodes_of(nodes.into_iter(), config.virtual_nodes)?);
        // A fabric joins the ranks of a node only if that node is the whole job.
        let is_inside_node = config.split.nodes.is_some() && wiring.nodes().len() == 1;
        let forced = config.transport.filter(|&kind| !(kind == Transport::Fabric && is_inside_node));
        let links = Arc::new(Links::agree(
            &job,
            device,
            &wiring,
            config.split.gpu_sharing,
            forced,
            &config.settings,
        )?);
        let mut network = NetworkSetup::agree(&job, device, &links, config)?;
        let is_in_job = guard.as_ref().is_some_and(|guard| !guard.sees_peers);
        let mut selector =
            Selector::agree(&job, device, &wiring, &links, network.nets(), &config.settings, is_in_job)?;
        let proxies = Proxies::start(&job, parent, device, &wiring, &links, &network, config)?;
        let adapters = network.assign(&job, device, proxies.own.as_deref(), &mut selector)?;

        let equip = || {
            let abort = DeviceAbortFlag::new(device)?;
            let context = |rank, device, proxy| {
                RankContext::new(rank, device, &links, proxy, &abort, config, adapters.clone())
            };
            let mut contexts = vec![context(rank, device.clone(), proxies.own.clone())?];
            let mut switch = None;
            if let Some(proxy) = proxies.switch {
                let host = Device::cpu();
                contexts.push(context(ranks, host.clone(), Some(proxy.clone()))?);
                switch = Some(Switch::new(host, proxy));
            }
            job.on_abort(move || abort.raise());
            let runtime = Runtime {
                rank,
                abort_flag: job.abort_flag(),
                calls: job.call_log(),
                timeout: config.timeout,
                proxy: proxies.own,
                switch,
                guard,
                device: device.clone(),
                status: contexts[0].status.clone(),
                proxies: proxies.nearby,
                claimed: false.into(),
            };
            Ok((Arc::new(runtime), contexts))
        };
        let (runtime, contexts) = job.all_ok(equip().map_err(|error| job.blame(error)))?;
        // A communicator without a guard only launches what was prepared.
        let programs = runtime.guard.as_ref().map_or(Ok(Programs::default()), |guard| {
            Programs::agree(
                &job,
                device,
                &links,
                guard,
                Recording::agree(&job, device, &wiring, &links, config)?,
            )
        })?;
        let (config, caller) = (config.clone(), None);
        Ok(Self {
            caller,
            programs,
            windows: Default::default(),
            config,
            wiring,
            links,
            network,
            selector,
            runtime,
            contexts,
            prepared: 0,
            job,
        })
    }
}

fn join_options(config: &Config) -> JoinOptions {
    let usual = JoinOptions::default();
    let (join_timeout, timeout) = (usual.join_timeout.max(config.timeout), usual.timeout.max(config.timeout));
    JoinOptions { join_timeout, timeout, ..usual }
}

/// The nodes of ranks that are on these `real_nodes`, with each of those cut into `virtual_nodes`.
pub fn nodes_of(real_nodes: impl Iterator<Item = u32>, virtual_nodes: u32) -> Result<Wiring> {
    let mut real: Vec<Vec<u32>> = Vec::new();
    for (node, rank) in numbered(real_nodes).into_iter().zip(0..) {
        real.resize_with(real.len().max(node as usize + 1), Vec::new);
        real[node as usize].push(rank);
    }
    let mut nodes = Vec::new();
    for ranks in real {
        if virtual_nodes as usize > ranks.len() {
            return Err(Error::invalid(
                "--virtual-nodes",
                format!("{} ranks cannot fill {virtual_nodes} nodes", ranks.len()),
            ));
        }
        let parts = Wiring::even(ranks.len() as u32, virtual_nodes);
        nodes.extend(
            parts.nodes().iter().map(|part| Vec::from_iter(part.iter().map(|&at| ranks[at as usize]))),
        );
    }
    Ok(Wiring::of_nodes(nodes))
}

impl Proxies {
    /// A rank on a GPU has its own, on the cores beside that GPU. Ranks on the host keep the cores busy themselves, so
    /// those of one process and node share a proxy, which the first of them starts.
    fn start(
        job: &Job,
        parent: &Job,
        device: &Device,
        wiring: &Wiring,
        links: &Links,
        network: &NetworkSetup,
        config: &Config,
    ) -> Result<Self> {
        let (rank, has_nodes) = (job.rank(), wiring.nodes().len() > 1);
        if network.transport.is_none() {
            return Ok(Self::default());
        }
        let is_nearby = |other: &u32| !links.are_apart(rank, *other);
        let is_shared = device.gpu().is_none() && config.hooks().shares_host_proxies;
        let leader =
            wiring.neighbours(rank).0.iter().copied().find(is_nearby).filter(|_| is_shared).unwrap_or(rank);
        let cores = device.gpu().map_or(&[][..], |gpu| &gpu.cores);
        let start = |wanted: bool| {
            wanted.then(|| on_cores(cores, || start_proxy(job, parent, network, config))).transpose()
        };
        let started = start(leader == rank).and_then(|own| Ok([own, start(rank == 0 && has_nodes)?]));
        let ids = started.clone().map(|proxies| proxies.map(|proxy| proxy.map(|proxy| proxy.id())));
        let ids: Vec<[Option<ProxyId>; 2]> = job.agree(ids)?;
        let nearby = (0..job.ranks()).filter(is_nearby).flat_map(|other| ids[other as usize]).flatten();
        // The leaders hold theirs until the next round, by which time every rank has looked.
        let (own, [_, switch]) = (ids[leader as usize][0].and_then(Proxy::find), started.clone()?);
        Ok(Self { own, switch, nearby: nearby.filter_map(Proxy::find).collect() })
    }
}

fn start_proxy(job: &Job, parent: &Job, network: &NetworkSetup, config: &Config) -> Result<Arc<Proxy>> {
    let (abort_flag, parent_abort_flag) = (job.abort_flag(), parent.abort_flag());
    let mut names: Vec<String> = (0..job.ranks()).map(|rank| job.name(rank)).collect();
    names.push(format!("the CollNet switch, with {}", names[0]));
    let own = names[job.rank() as usize].clone();
    let on_failure = move |peer: Option<u32>, cause: &std::io::Error| {
        let error = match peer.and_then(|peer| names.get(peer as usize)) {
            Some(peer) => Error::failed(format!("the link from {own} to {peer} failed"), cause),
            None => Error::failed(format!("the proxy of {own} failed"), cause),
        };
        // After an abort, peers close their sockets with messages still under way, and before their word has come.
        let noticed = Instant::now();
        while !abort_flag.is_raised() && noticed.elapsed() < NEWS_TIME {
            std::thread::sleep(Duration::from_millis(1));
        }
        if !abort_flag.is_raised() {
            parent_abort_flag.fail(error.clone());
            abort_flag.fail(error.clone());
        }
        error
    };
    Proxy::start(network.open(job, config)?, Box::new(on_failure))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_follow_the_hosts_in_any_order_of_ranks() {
        let nodes =
            |hosts: &[u32], parts| nodes_of(hosts.iter().copied(), parts).map(|it| it.nodes().to_vec());
        assert_eq!(nodes(&[7, 2, 7, 7], 1).unwrap(), [vec![0, 2, 3], vec![1]]);
        assert_eq!(nodes(&[0, 1, 0, 1, 0], 2).unwrap(), [vec![0, 2], vec![4], vec![1], vec![3]]);
        assert!(nodes(&[0, 0, 1], 2).is_err());
    }
}
