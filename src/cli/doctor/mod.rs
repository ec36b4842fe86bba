//! `collbench doctor`: what each node has, side by side, and how to mend what is missing.

mod inventory;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use clap::Args;
use collbench_comm::job::{Job, numbered};
use collbench_core::Result;
use collbench_core::collective::distinct;
use serde::Serialize;

use super::join::JoinFlags;
use super::{Verdict, print};
use crate::verdict::conclude;
use inventory::{Inventory, Item};

pub const EXAMPLES: &str = "Examples:
  collbench doctor
  srun -N16 -c16 --gpus-per-node 8 collbench doctor    # the nodes side by side, odd ones first";

#[derive(Args)]
pub struct DoctorFlags {
    /// The libnccl to look at, or its folder [default: the one that a sweep would find]
    #[arg(long, value_name = "PATH")]
    nccl_lib: Option<PathBuf>,
    #[command(flatten)]
    join: JoinFlags,
}

#[derive(Serialize)]
struct Diagnosis {
    /// `None` for a process that runs alone.
    launcher: Option<&'static str>,
    processes: u32,
    met: String,
    /// Nodes that are alike share a group. The smallest groups come first.
    groups: Vec<NodeGroup>,
    /// The items in which nodes differ, though they should not.
    differences: Vec<String>,
}

/// Nodes that have the same values.
#[derive(Serialize)]
struct NodeGroup {
    hosts: Vec<String>,
    items: Vec<Item>,
    advice: BTreeSet<String>,
}

pub fn run(flags: DoctorFlags, json: bool) -> Result<Verdict> {
    let (settings, own) = Inventory::take(flags.nccl_lib.as_deref());
    let processes = flags.join.join(&settings, None)?;
    let member = processes.member(processes.rank());
    let neighbours = processes.members().filter(|other| other.machine == member.machine).count();
    let inventories = processes.gather(&own.with_interface(processes.interface()).with_cores(neighbours))?;
    conclude(&processes, || {
        let diagnosis = Diagnosis::new(&processes, inventories);
        print(if json { format!("{:#}", serde_json::json!(diagnosis)) } else { table::show(&diagnosis) })?;
        Ok(if diagnosis.differences.is_empty() { Verdict::Sound } else { Verdict::Fault })
    })
}

impl Diagnosis {
    fn new(processes: &Job, inventories: Vec<Inventory>) -> Self {
        let mut nodes: BTreeMap<u32, (String, Vec<Inventory>)> = BTreeMap::new();
        for (member, inventory) in processes.members().zip(inventories) {
            nodes.entry(member.node).or_insert((member.host.clone(), Vec::new())).1.push(inventory);
        }
        let groups = group(
            nodes.into_values().map(|(host, inventories)| (host, Inventory::merge(&inventories))).collect(),
        );
        let origin = processes.origin();
        let (launcher, met) = (origin.launcher, origin.description.clone());
        Self { launcher, processes: processes.ranks(), met, differences: differences(&groups), groups }
    }
}

/// Values that are a host's own do not set it apart.
fn group(nodes: Vec<(String, Inventory)>) -> Vec<NodeGroup> {
    let shared = |inventory: &Inventory| {
        Vec::from_iter(inventory.items.iter().filter(|item| item.must_agree).cloned())
    };
    let kinds = numbered(nodes.iter().map(|(_, inventory)| (shared(inventory), inventory.advice.clone())));
    let mut members: BTreeMap<u32, (Vec<String>, Vec<Inventory>)> = BTreeMap::new();
    for (kind, (host, inventory)) in kinds.into_iter().zip(nodes) {
        let (hosts, inventories) = members.entry(kind).or_default();
        hosts.push(host);
        inventories.push(inventory);
    }
    let describe = |(hosts, inventories): (Vec<String>, Vec<Inventory>)| {
        let Inventory { items, advice, .. } = Inventory::merge(&inventories);
        NodeGroup { hosts, items, advice }
    };
    let mut groups: Vec<NodeGroup> = members.into_values().map(describe).collect();
    groups.sort_by_key(|group| group.hosts.len());
    groups
}

fn differences(groups: &[NodeGroup]) -> Vec<String> {
    let differs = |item: &&Item| {
        item.must_agree && (item.values.len() > 1 || groups.iter().any(|group| !group.items.contains(item)))
    };
    distinct(groups.iter().flat_map(|group| &group.items).filter(differs).map(|item| item.name.clone()))
}
