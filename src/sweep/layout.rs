//! Where a sweep's ranks run: how many each process has, on which devices, and on which nodes.

use std::collections::{BTreeMap, BTreeSet};

use collbench_comm::device::Device;
use collbench_comm::device::cuda::{Gpu, Uuid};
use collbench_comm::job::{Job, list};
use collbench_comm::{nodes_of, this_host};
use collbench_core::collective::Backend;
use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use collbench_run::RankDevice;
use collbench_schedule::msccl::MscclFile;
use collbench_topology::nics_by_gpu;
use serde::{Deserialize, Serialize};

use super::cores::{self, Cores};
use super::devices::{self, DeviceInfo};
use super::request::Request;
use super::request::Requirement;
use crate::engine::nccl::Library;

/// The ranks of a lone process on one device, unless something says otherwise.
const DEFAULT_RANKS: u32 = 4;
/// The GPUs of a node that a dry run cannot see.
const ASSUMED_GPUS: u32 = 8;

#[derive(Clone)]
pub struct Layout {
    pub backend: Backend,
    /// Those of this process's ranks, in order.
    pub devices: Vec<Device>,
    /// Every rank of the run.
    pub ranks: Vec<RankDevice>,
    /// The job's number for each. It differs only in a run that is resumed without some nodes, whose ranks have none.
    pub job_ranks: Vec<Option<u32>>,
    /// The `NCCL_HOSTID` of each of the job's nodes, if any has one.
    pub host_ids: Vec<String>,
    /// For each of `devices`, how many ranks of any process take memory from it.
    pub sharing: Vec<u32>,
    pub colocation: Colocation,
    pub nodes: u32,
    pub shared_gpu: bool,
    /// Whether some nodes are parts of one machine.
    pub virtual_nodes: bool,
    /// On the process that has the fewest.
    pub cores_per_rank: Option<f64>,
    pub notices: Vec<String>,
    pub warnings: Vec<String>,
}

/// What NCCL has to be told about where the ranks are.
#[derive(Clone, Copy)]
pub struct Colocation {
    /// The most ranks that one node has on one GPU.
    pub ranks_per_gpu: u32,
    /// The fewest that any GPU has. The host has none.
    pub multiprocessors: Option<u32>,
    pub is_one_host: bool,
}

/// What a process has and wants.
#[derive(Clone, Serialize, Deserialize)]
struct Inventory {
    machine: u32,
    /// The error says why the process is on the CPU.
    gpus: Result<Vec<Uuid>>,
    ranks: Option<u32>,
    cores: Option<Cores>,
}

/// What comes of all processes' inventories.
#[derive(Serialize, Deserialize)]
struct Allocation {
    assigned: Vec<Assignment>,
    /// Why the ranks are on the CPU, if they are.
    no_gpu: Option<Error>,
    cores_per_rank: Option<f64>,
    warnings: Vec<String>,
}

/// A rank's process, and its GPU's ordinal there.
type Assignment = (u32, Option<u32>);

impl Layout {
    /// Every process calls this, with the job in which each is one rank.
    pub fn agree(processes: &Job, request: &Request) -> Result<Self> {
        let own = Inventory::take(processes, request).map_err(|error| processes.blame(error));
        let Allocation { assigned, no_gpu, cores_per_rank, warnings } =
            processes.reduce(&own, |all| Allocation::of(processes, &Result::<Vec<_>>::from_iter(all)?))??;
        let own =
            assigned.iter().filter(|(process, _)| *process == processes.rank()).map(|&(_, ordinal)| ordinal);
        let host = request.method.shuffle.map_or_else(Device::cpu, Device::cpu_shuffled);
        let (devices, all) = devices::open(processes, Ok(own.collect()), &host, true)?;
        let backend = devices[0].backend();
        let distinct = BTreeSet::from_iter(all.iter().map(|device| device.id)).len();
        let shared_gpu = backend == Backend::Cuda && distinct < all.len();
        if shared_gpu && request.machine.requirements.contains(&Requirement::SeparateGpus) {
            let cause = format!("{} ranks have {distinct} GPUs", all.len());
            return Err(Error::invalid("--require separate-gpus", cause));
        }

        let nics = processes.all_gather(&nics(&devices, request))?.concat();
        let real_nodes = all.iter().map(|device| processes.member(device.process).node);
        let wiring = nodes_of(real_nodes, request.machine.virtual_nodes)?;
        let describe = |((device, nic), rank): ((&DeviceInfo, _), u32)| {
            let DeviceInfo { host, model: name, ordinal, .. } = device.clone();
            RankDevice { rank, node: wiring.node_of(rank), host, name, ordinal, nic }
        };
        let mut on_gpu: BTreeMap<_, u32> = BTreeMap::new();
        for (device, rank) in all.iter().zip(0..).filter(|_| backend == Backend::Cuda) {
            *on_gpu.entry((wiring.node_of(rank), device.id)).or_default() += 1;
        }
        let own = all.iter().filter(|device| device.process == processes.rank());
        let machines: BTreeSet<u32> = processes.members().map(|member| member.machine).collect();
        let host_id = |ranks: &Vec<u32>| processes.member(all[ranks[0] as usize].process).host_id.clone();
        let host_ids = Vec::from_iter(wiring.nodes().iter().map(host_id));
        let fallback = no_gpu.filter(|_| request.machine.backend.is_none());
        Ok(Self {
            backend,
            devices,
            ranks: all.iter().zip(nics).zip(0..).map(describe).collect(),
            job_ranks: (0..wiring.ranks()).map(Some).collect(),
            host_ids: if host_ids.iter().all(String::is_empty) { Vec::new() } else { host_ids },
            sharing: own.map(|device| device.sharing).collect(),
            colocation: Colocation {
                ranks_per_gpu: on_gpu.into_values().max().unwrap_or(1),
                multiprocessors: all.iter().filter_map(|device| device.multiprocessors).min(),
                is_one_host: machines.len() == 1,
            },
            nodes: wiring.nodes().len() as u32,
            shared_gpu,
            virtual_nodes: wiring.nodes().len() > machines.len(),
            cores_per_rank,
            notices: fallback
                .map(|cause| format!("{cause}, so this sweep runs on the CPU"))
                .into_iter()
                .chain(crowding(processes))
                .collect(),
            warnings,
        })
    }

    /// What a dry run plans for, if it asks for GPUs where there are none, as on a login node. Each rank has a GPU, and
    /// virtual nodes stand for real ones. It has no devices, so nothing can run on it.
    pub fn assumed(processes: &Job, request: &Request) -> Option<Result<Self>> {
        let machine = &request.machine;
        let needs_gpus = machine.backend == Some(Backend::Cuda)
            || machine.requirements.iter().any(|&requirement| requirement != Requirement::Rdma)
            || request.nccl_libraries.iter().any(|library| !library.runs_on_host);
        let may_assume = needs_gpus && machine.backend != Some(Backend::Cpu) && processes.ranks() == 1;
        let cause = may_assume.then(Gpu::uuids)?.err()?;
        let of_files = request.files.first().map(MscclFile::ranks);
        let ranks =
            machine.ranks.or(of_files).unwrap_or((ASSUMED_GPUS * machine.virtual_nodes).min(MAX_RANKS));
        Some(nodes_of((0..ranks).map(|_| 0), machine.virtual_nodes).map(|wiring| {
            let nodes = wiring.nodes().len() as u32;
            let describe = |rank| {
                let node = wiring.node_of(rank);
                let ordinal = Some(wiring.neighbours(rank).1 as u32);
                RankDevice {
                    rank,
                    node,
                    host: format!("node-{node}"),
                    name: "GPU".into(),
                    ordinal,
                    nic: None,
                }
            };
            Self {
                backend: Backend::Cuda,
                devices: Vec::new(),
                ranks: (0..ranks).map(describe).collect(),
                job_ranks: (0..ranks).map(Some).collect(),
                host_ids: Vec::new(),
                sharing: Vec::new(),
                colocation: Colocation { ranks_per_gpu: 1, multiprocessors: None, is_one_host: nodes == 1 },
                nodes,
                shared_gpu: false,
                virtual_nodes: false,
                cores_per_rank: None,
                notices: vec![format!(
                    "{cause}, so this plan is for {} on {}. --ranks and --virtual-nodes describe another job",
                    counted(ranks, "GPU"),
                    counted(nodes, "node")
                )],
                warnings: Vec::new(),
            }
        }))
    }

    /// The job's number for a rank of the run.
    pub fn job_rank(&self, rank: u32) -> Option<u32> {
        self.job_ranks[rank as usize]
    }

    /// What rank 0 has gathered from the job's ranks, in the order of the run's. The other ranks have nothing.
    pub fn by_rank<T>(&self, gathered: Vec<T>) -> Vec<Option<T>> {
        let (has_any, mut gathered) = (!gathered.is_empty(), Vec::from_iter(gathered.into_iter().map(Some)));
        self.job_ranks.iter().filter(|_| has_any).map(|&rank| gathered[rank? as usize].take()).collect()
    }

    pub fn lacks_nodes(&self) -> bool {
        self.job_ranks.contains(&None)
    }

    /// Each host's name once, in the order of the ranks.
    pub fn hosts(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        self.ranks.iter().map(|rank| rank.host.clone()).filter(|host| seen.insert(host.clone())).collect()
    }
}

impl Allocation {
    fn of(processes: &Job, inventories: &[Inventory]) -> Result<Self> {
        check_backends(processes, inventories)?;
        let (assigned, host) = (assign(inventories), |process| processes.member(process).host.clone());
        if assigned.len() > MAX_RANKS as usize {
            return Err(Error::Invalid(format!(
                "{} ranks are over the limit of {MAX_RANKS}",
                assigned.len()
            )));
        }
        let few_cores = check_cores(inventories, &assigned, host)?;
        let idle = unused(inventories, &assigned).map(|(process, count)| {
            format!("{count} GPUs that the job can see have no rank, the first on {}", host(process))
        });
        let no_gpu = inventories[0].gpus.clone().err();
        let per_rank =
            core_shares(inventories, &assigned).map(|(ranks, cores)| f64::from(cores) / ranks.len() as f64);
        let cores_per_rank = per_rank.reduce(f64::min);
        Ok(Self { assigned, no_gpu, cores_per_rank, warnings: idle.into_iter().chain(few_cores).collect() })
    }
}

impl Inventory {
    fn take(processes: &Job, request: &Request) -> Result<Self> {
        let gpus = match request.machine.backend {
            Some(Backend::Cpu) => Err(Error::Unsupported("the back end is cpu".into())),
            Some(_) => Ok(Gpu::uuids().map_err(|cause| Error::invalid("--backend cuda", cause))?),
            None => Gpu::uuids(),
        };
        let of_gpus =
            request.machine.requirements.iter().find(|&&requirement| requirement != Requirement::Rdma);
        if let Some((requirement, cause)) = of_gpus.zip(gpus.as_ref().err()) {
            return Err(Error::invalid(format!("--require {requirement}"), cause));
        }
        let is_misplaced = |library: &&Library| library.runs_on_host != gpus.is_err();
        if let Some(library) = request.nccl_libraries.iter().find(is_misplaced) {
            return Err(Error::Unsupported(gpus.as_ref().err().map_or_else(
                || format!("{} runs only with --backend cpu", library.path.display()),
                |cause| format!("NCCL needs an NVIDIA GPU and its driver, but {cause}"),
            )));
        }
        if gpus.is_ok() && request.method.shuffle.is_some() {
            return Err(Error::Invalid("--shuffle needs --backend cpu".into()));
        }
        let several_gpus = gpus.as_ref().ok().map(|gpus| gpus.len() as u32).filter(|&gpus| gpus > 1);
        let alone =
            request.files.first().map(MscclFile::ranks).or(several_gpus).or(request.ranks_of_small_job());
        let alone = alone.unwrap_or(DEFAULT_RANKS);
        let ranks = request.machine.ranks.or((processes.ranks() == 1).then_some(alone));
        Ok(Self { machine: processes.member(processes.rank()).machine, gpus, ranks, cores: Cores::own() })
    }

    fn uuids(&self) -> &[Uuid] {
        self.gpus.as_deref().unwrap_or_default()
    }
}

/// One node without its driver must not drag the others onto the CPU.
fn check_backends(processes: &Job, inventories: &[Inventory]) -> Result<()> {
    let lacking: Vec<(u32, &Error)> =
        (0..).zip(inventories).filter_map(|(at, it)| Some((at, it.gpus.as_ref().err()?))).collect();
    match lacking.first() {
        Some((first, cause)) if lacking.len() < inventories.len() => Err(Error::Invalid(format!(
            "other processes have GPUs, but not {}. On {}, {cause}",
            list("process", "processes", lacking.iter().map(|each| each.0)),
            processes.member(*first).host
        ))),
        _ => Ok(()),
    }
}

/// Every rank's device. The processes of a machine that see the same GPUs divide them, in order.
fn assign(inventories: &[Inventory]) -> Vec<Assignment> {
    let mut sharers: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (process, inventory) in inventories.iter().enumerate() {
        sharers.entry((inventory.machine, inventory.uuids())).or_default().push(process);
    }
    let mut assigned = Vec::new();
    for ((_, uuids), processes) in sharers {
        let gpus = uuids.len();
        let share = |at: usize| ((at + 1) * gpus / processes.len() - at * gpus / processes.len()).max(1);
        let count = |(at, &process): (usize, &usize)| {
            (process, inventories[process].ranks.map_or(share(at), |it| it as usize))
        };
        let owners: Vec<usize> = processes
            .iter()
            .enumerate()
            .map(count)
            .flat_map(|(process, count)| vec![process; count])
            .collect();
        let ordinal = |at: usize| (gpus > 0).then(|| (at * gpus.min(owners.len()) / owners.len()) as u32);
        assigned.extend(owners.iter().enumerate().map(|(at, &process)| (process as u32, ordinal(at))));
    }
    assigned.sort_unstable();
    assigned
}

/// Each process's ranks, and its share of the cores that it may run on, if the kernel tells.
fn core_shares<'a>(
    inventories: &'a [Inventory],
    assigned: &'a [Assignment],
) -> impl Iterator<Item = (&'a [Assignment], u32)> {
    let mut sharers = BTreeMap::<_, usize>::new();
    inventories.iter().for_each(|it| *sharers.entry((it.machine, &it.cores)).or_default() += 1);
    assigned.chunk_by(|a, b| a.0 == b.0).filter_map(move |ranks| {
        let own = &inventories[ranks[0].0 as usize];
        Some((ranks, own.cores.as_ref()?.share(sharers[&(own.machine, &own.cores)])))
    })
}

/// Refuses a process that has fewer cores than GPUs. Gives a warning about the first that has too few for its ranks.
fn check_cores(
    inventories: &[Inventory],
    assigned: &[Assignment],
    host: impl Fn(u32) -> String,
) -> Result<Option<String>> {
    let mut warning = None;
    for (ranks, cores) in core_shares(inventories, assigned) {
        let (process, gpus) =
            (ranks[0].0, BTreeSet::from_iter(ranks.iter().filter_map(|rank| rank.1)).len() as u32);
        if gpus == 0 {
            continue;
        }
        match cores::shortage(cores, ranks.len() as u32).map(|it| format!("on {}, {it}", host(process))) {
            Some(shortage) if cores < gpus => return Err(Error::Invalid(shortage)),
            shortage => warning = warning.or(shortage),
        }
    }
    Ok(warning)
}

/// The first process that sees a GPU which has no rank, and how many such GPUs there are.
fn unused(inventories: &[Inventory], assigned: &[Assignment]) -> Option<(u32, usize)> {
    let uuid =
        |&(process, ordinal): &Assignment| Some(&inventories[process as usize].uuids()[ordinal? as usize]);
    let used: BTreeSet<&Uuid> = assigned.iter().filter_map(uuid).collect();
    let idle: BTreeSet<&Uuid> =
        inventories.iter().flat_map(Inventory::uuids).filter(|uuid| !used.contains(uuid)).collect();
    let first =
        inventories.iter().position(|inventory| inventory.uuids().iter().any(|uuid| idle.contains(uuid)))?;
    Some((first as u32, idle.len()))
}

/// Has this process's idle threads sleep if its machine is crowded, and then gives a notice.
fn crowding(processes: &Job) -> Option<String> {
    let own = processes.member(processes.rank());
    let count = processes.members().filter(|other| other.machine == own.machine).count();
    let cores = collbench_core::threads::share_machine(count)?;
    Some(format!(
        "{count} processes share the {cores} cores of {}, so times include their waits for a core",
        own.host
    ))
}

/// Each device's nearest ports, by which a slow rail can be named. Where they are unknown, its GPU names it.
fn nics(devices: &[Device], request: &Request) -> Vec<Option<String>> {
    let is_wanted = request.is_split() && devices.iter().any(|device| device.gpu().is_some());
    let by_gpu = is_wanted.then(|| nics_by_gpu(this_host(), &request.settings).ok()).flatten();
    devices.iter().map(|device| by_gpu.as_ref()?.get(device.ordinal()? as usize)?.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process is its machine, the GPUs that it sees, and its `--ranks`.
    fn inventories(processes: &[(u32, std::ops::Range<u8>, Option<u32>)]) -> Vec<Inventory> {
        let inventory = |(machine, gpus, ranks): (u32, std::ops::Range<u8>, _)| Inventory {
            machine,
            gpus: Ok(gpus.map(|gpu| [gpu; 16]).collect()),
            ranks,
            cores: None,
        };
        processes.iter().cloned().map(inventory).collect()
    }

    /// Each rank as `process:ordinal`.
    fn spelled(inventories: &[Inventory]) -> String {
        let show = |(process, ordinal): Assignment| {
            format!("{process}:{}", ordinal.map_or("cpu".into(), |it| it.to_string()))
        };
        Vec::from_iter(assign(inventories).into_iter().map(show)).join(" ")
    }

    #[test]
    fn a_nodes_processes_divide_its_gpus() {
        for (processes, assigned) in [
            (&[(0, 0..2, None), (1, 2..6, None)][..], "0:0 0:1 1:0 1:1 1:2 1:3"),
            (&[(0, 0..4, None), (1, 4..5, None), (0, 0..4, None), (0, 0..4, None)], "0:0 1:0 2:1 3:2 3:3"),
            (&[(0, 0..1, None), (0, 1..2, None)], "0:0 1:0"),
            (&[(0, 0..2, None), (0, 0..2, None), (0, 0..2, None)], "0:0 1:0 2:1"),
            (&[(0, 0..0, None), (0, 0..0, Some(2))], "0:cpu 1:cpu 1:cpu"),
        ] {
            let inventories = inventories(processes);
            assert_eq!(
                (spelled(&inventories).as_str(), unused(&inventories, &assign(&inventories))),
                (assigned, None)
            );
        }
    }

    #[test]
    fn too_few_cores_are_refused_or_warned_of_only_on_gpus() {
        let check = |gpus, usable| {
            let mut inventories = inventories(&[(0, 0..gpus, Some(8))]);
            inventories[0].cores = Some(Cores { allowed: Vec::from_iter(0..96), usable });
            check_cores(&inventories, &assign(&inventories), |_| "n1".into())
                .map_err(|error| error.to_string())
        };
        assert!(check(8, 1).unwrap_err().starts_with("on n1, a process has 1 of the 16 cores"));
        for (gpus, usable) in [(8, 8), (1, 1)] {
            assert!(check(gpus, usable).unwrap().unwrap().contains("--cpus-per-task 16"));
        }
        assert_eq!([check(8, 16), check(0, 1)], [Ok(None), Ok(None)]);
    }

    #[test]
    fn gpus_without_a_rank_are_counted() {
        let inventories = inventories(&[(0, 0..1, Some(1)), (1, 8..16, Some(1)), (1, 8..16, Some(1))]);
        assert_eq!(
            (spelled(&inventories).as_str(), unused(&inventories, &assign(&inventories))),
            ("0:0 1:0 2:1", Some((1, 6)))
        );
    }
}
