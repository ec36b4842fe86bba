//! What should be the same in all of a job's processes, and is not.

use std::collections::{BTreeMap, BTreeSet};

use collbench_analysis::wording::listed;
use collbench_core::collective::names::counted;
use collbench_core::settings::is_per_host;
use collbench_records::{Fact, Record};
use collbench_run::redact_setting;

use super::{Logged, who};

/// A variable is logged only once it is read. Every rank reads these while it makes a communicator, so their absence counts.
const ALWAYS_READ: [&str; 15] = [
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_CTAS",
    "NCCL_MAX_CTAS",
    "NCCL_BUFFSIZE",
    "NCCL_NTHREADS",
    "NCCL_CROSS_NIC",
    "NCCL_P2P_DISABLE",
    "NCCL_IB_DISABLE",
    "NCCL_CUMEM_ENABLE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_NET_PLUGIN",
    "NCCL_TUNER_PLUGIN",
];

/// Each value with the processes that have it, the rarest first.
fn by_value<'a, T: Ord>(values: impl Iterator<Item = (T, &'a Record)>) -> Vec<(T, Vec<&'a Record>)> {
    let mut holders = BTreeMap::<T, Vec<&Record>>::new();
    values.for_each(|(value, record)| holders.entry(value).or_default().push(record));
    let mut holders = Vec::from_iter(holders);
    holders.sort_by_key(|(_, records)| records.len());
    holders
}

/// Such as `2.21.5 in rank 3 on gpu02; 2.27.3 in ranks 0-2 on gpu01`. `None` if all agree.
fn contrast<T>(values: Vec<(T, Vec<&Record>)>, show: impl Fn(T) -> String) -> Option<String> {
    const MOST_VALUES: usize = 4;
    let more = values
        .len()
        .checked_sub(MOST_VALUES)
        .filter(|&more| more > 0)
        .map(|more| counted(more, "other value"));
    (values.len() > 1).then(|| {
        let each = values
            .into_iter()
            .take(MOST_VALUES)
            .map(|(value, records)| format!("{} in {}", show(value), who(records)));
        Vec::from_iter(each.chain(more)).join("; ")
    })
}

pub fn versions(records: &[&Record], logs: &[Logged]) -> Vec<String> {
    // A dump and a log of one process may spell its version differently, so each kind of record is judged alone.
    let sources = BTreeSet::from_iter(records.iter().map(|record| record.source));
    let of_processes = sources.into_iter().rev().find_map(|source| {
        let own = records.iter().copied().filter(|record| record.source == source);
        contrast(
            by_value(own.filter_map(|record| Some((record.nccl_version.as_deref()?, record)))),
            String::from,
        )
    });
    let of_banners = logs.iter().find(|log| !log.setup.other_versions.is_empty()).map(|log| {
        format!("{} in {}", listed(&Vec::from_iter(&log.setup.other_versions)), log.record.path.display())
    });
    let nccl = of_processes.or(of_banners).map(|versions| {
        format!("NCCL's version differs: {versions}. Ranks may then hang or fail. Give all nodes the same container or libnccl.")
    });
    let drivers = by_value(logs.iter().filter_map(|log| Some((log.setup.driver?, log.record))));
    let driver = contrast(drivers, |number| format!("CUDA {}.{}", number / 1000, number % 1000 / 10)).map(|versions| {
        format!("The driver's version differs: {versions}. NCCL may then use other features on each. Install one driver on all nodes.")
    });
    nccl.into_iter().chain(driver).collect()
}

pub fn settings(logs: &[Logged]) -> Vec<String> {
    let names = BTreeSet::from_iter(logs.iter().flat_map(|log| log.setup.variables.keys()));
    let difference = |name: &String| {
        // A log that lacks its start has lost its variables.
        let shows_absence = |log: &Logged| {
            let has_start = log.setup.driver.is_some() || !log.setup.variables.is_empty();
            ALWAYS_READ.contains(&name.as_str()) && log.setup.has(Fact::Initialised) && has_start
        };
        let known = logs.iter().filter(|log| log.variable(name).is_some() || shows_absence(log));
        let values = by_value(known.map(|log| (log.variable(name), log.record)));
        let values =
            contrast(values, |value| value.map_or("unset".into(), |value| redact_setting(name, value)))?;
        Some(format!(
            "{name} differs: {values}. Ranks that disagree may hang. Set it alike everywhere, and check each node's /etc/nccl.conf."
        ))
    };
    names.into_iter().filter(|name| !is_per_host(name)).filter_map(difference).collect()
}

/// Hosts without any are found by their sockets, and those that list their own in `NCCL_IB_HCA` may differ on purpose.
pub fn adapters(logs: &[Logged]) -> Option<String> {
    let lists = BTreeSet::from_iter(logs.iter().map(|log| log.variable("NCCL_IB_HCA")));
    let counts =
        || logs.iter().filter_map(|log| Some((log.setup.adapters.filter(|&it| it > 0)?, log.record)));
    let most = counts().map(|(count, _)| count).max().filter(|_| lists.len() == 1)?;
    let fewer = Vec::from_iter(counts().filter(|&(count, _)| count < most));
    let least = fewer.iter().map(|&(count, _)| count).min()?;
    Some(format!(
        "NCCL found as few as {} in {}, and {most} elsewhere. A port is probably down, which slows every ring through that node. \
         Run ibstat there.",
        counted(least, "RDMA adapter"),
        who(fewer.into_iter().map(|(_, record)| record))
    ))
}
