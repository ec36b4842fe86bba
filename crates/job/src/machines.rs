//! What the job ran on. One kind of record may tell it for another: logs name hosts, and traces name GPUs.

use std::collections::{BTreeSet, HashMap};

use collbench_analysis::verdict::{Figures, Machine, gpu_model};
use collbench_records::Record;

pub struct Machines<'a> {
    pub figures: &'a Figures,
    gpu: Option<&'a str>,
    /// Without the ranks that were on another host in another run.
    hosts: HashMap<u32, &'a str>,
}

impl<'a> Machines<'a> {
    pub fn of(records: &'a [Record], figures: &'a Figures) -> Self {
        let gpus = BTreeSet::from_iter(records.iter().filter_map(|record| record.gpu.as_deref()));
        let mut hosts = HashMap::new();
        let (other_runs, own): (Vec<_>, Vec<_>) = records.iter().partition(|record| record.is_of_other_run);
        let place = |record: &'a Record| record.rank.zip(record.host.as_deref());
        hosts.extend(own.into_iter().filter_map(place));
        for (rank, host) in other_runs.into_iter().filter_map(place) {
            if hosts.get(&rank) != Some(&host) {
                hosts.remove(&rank);
            }
        }
        Self { figures, gpu: gpus.first().copied().filter(|_| gpus.len() == 1), hosts }
    }

    pub fn host(&self, rank: u32) -> Option<&'a str> {
        self.hosts.get(&rank).copied()
    }

    /// The hosts that these ranks span, if all are known.
    pub fn nodes(&self, ranks: &[u32]) -> Option<u32> {
        let hosts: BTreeSet<_> = ranks.iter().map(|&rank| self.host(rank)).collect::<Option<_>>()?;
        (!hosts.is_empty()).then_some(hosts.len() as u32)
    }

    pub fn machine(&self, ranks: u32, nodes: u32) -> Machine {
        let fabric = self.figures.fabric().filter(|_| nodes > 1).map(String::from);
        Machine { gpu: self.gpu.map(gpu_model), ranks, nodes, fabric }
    }
}
