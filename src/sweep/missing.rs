//! Resuming a run on only some of its nodes. The run keeps its ranks, groups and cells, and the job's ranks take their old places.

use std::collections::{BTreeMap, BTreeSet};

use collbench_comm::job::Job;
use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::{Error, Result};
use collbench_run::{Nodes, RankDevice, RunInfo};

use super::layout::Layout;

/// A message names this many nodes.
const NAMED_NODES: usize = 8;

impl Layout {
    /// Adds the ranks of the `stored` run's nodes that the job lacks, if that is how the two differ. Every process calls this,
    /// and only process 0 has the run.
    pub fn add_missing_nodes(&mut self, processes: &Job, stored: Option<&RunInfo>) -> Result<()> {
        let found = processes.broadcast(|| {
            let stored = stored?;
            let moved = stored.resumed.last().map(|part| &part.devices).filter(|devices| !devices.is_empty());
            let (devices, host_ids) = (moved.unwrap_or(&stored.devices), &stored.job.as_ref()?.host_ids);
            let job_ranks = job_ranks((devices, host_ids), (&self.ranks, &self.host_ids))?;
            // As JSON, since they skip a field, which a control message cannot.
            Some((serde_json::to_string(devices).ok()?, job_ranks))
        })?;
        let Some((devices, job_ranks)) = found else { return Ok(()) };
        let mut devices: Vec<RankDevice> =
            serde_json::from_str(&devices).map_err(|cause| Error::failed("the run's devices", cause))?;
        for (device, job_rank) in devices.iter_mut().zip(&job_ranks) {
            if let Some(own) = job_rank.map(|rank| self.ranks[rank as usize].clone()) {
                *device = RankDevice { rank: device.rank, node: device.node, ..own };
            }
        }
        self.nodes = devices.iter().map(|device| device.node + 1).max().unwrap_or(0);
        (self.ranks, self.job_ranks) = (devices, job_ranks);
        let missing =
            Vec::from_iter((0..self.ranks.len() as u32).filter(|&rank| self.job_rank(rank).is_none()));
        let missing = listed(&Nodes::of(&self.ranks).names_of(&missing));
        self.warnings.push(format!(
            "the job lacks {missing}, so what is left is measured among the run's other nodes"
        ));
        Ok(())
    }
}

/// Nodes' names, as a message or a note has them.
pub fn listed(nodes: &[String]) -> String {
    let named = nodes[..nodes.len().min(NAMED_NODES)].join(", ");
    match nodes.len().saturating_sub(NAMED_NODES) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Ranks, and the `NCCL_HOSTID` of each of their nodes if any has one.
type Ranks<'a> = (&'a [RankDevice], &'a [String]);

/// The job's number for each rank of the run, if the job is two or more of the run's nodes, but not all, and in any order.
fn job_ranks(run: Ranks, job: Ranks) -> Option<Vec<Option<u32>>> {
    let nodes = |(devices, _): Ranks| BTreeSet::from_iter(devices.iter().map(|device| device.node));
    let is_numbered = (0..MAX_RANKS).zip(run.0).filter(|(rank, device)| device.rank == *rank).count()
        == run.0.len()
        && nodes(run).into_iter().zip(0..).all(|(node, number)| node == number);
    if !is_numbered || !(2..nodes(run).len()).contains(&nodes(job).len()) {
        return None;
    }
    let (of_run, mut job_ranks) = (by_place(run), vec![None; run.0.len()]);
    for (place, own) in by_place(job) {
        let earlier = of_run.get(&place).filter(|earlier| earlier.len() == own.len())?;
        earlier.iter().zip(own).for_each(|(&rank, own)| job_ranks[rank as usize] = Some(own));
    }
    job_ranks.contains(&None).then_some(job_ranks)
}

/// The ranks by their host and its `NCCL_HOSTID`.
fn by_place<'a>((devices, host_ids): Ranks<'a>) -> BTreeMap<(&'a str, &'a str), Vec<u32>> {
    let mut places: BTreeMap<_, Vec<u32>> = BTreeMap::new();
    for device in devices {
        let host_id = host_ids.get(device.node as usize).map_or("", String::as_str);
        places.entry((device.host.as_str(), host_id)).or_default().push(device.rank);
    }
    places
}

#[cfg(test)]
mod tests {
    use collbench_comm::job::numbered;

    use super::*;

    /// Each letter is a rank on the host of that name.
    fn matched(run: &str, job: &str) -> Option<String> {
        let [run, job] = [run, job].map(|hosts| {
            let device = |((host, node), rank): ((char, u32), u32)| RankDevice {
                rank,
                node,
                host: host.into(),
                name: "cpu".into(),
                ordinal: None,
                nic: None,
            };
            Vec::from_iter(hosts.chars().zip(numbered(hosts.chars())).zip(0..).map(device))
        });
        let job_ranks = job_ranks((&run, &[]), (&job, &[]))?;
        Some(job_ranks.iter().map(|rank| rank.map_or("-".into(), |it| it.to_string())).collect())
    }

    #[test]
    fn only_whole_nodes_of_the_run_take_their_old_places() {
        assert_eq!(matched("aabbcc", "bbcc").unwrap(), "--0123");
        assert_eq!(matched("abcdabcd", "ddbb").unwrap(), "-2-0-3-1");
        for job in ["aabbcc", "ccbbaa", "bb", "bbc", "bbxx", "bbbcc"] {
            assert_eq!(matched("aabbcc", job), None, "{job}");
        }
    }
}
