//! Finds the launches of different ranks that made one operation.

use std::collections::{HashMap, HashSet};

use collbench_core::collective::Collective;
use collbench_core::event::RecordedLaunch;

use super::file::RankFile;

/// A file's position, and the position of a launch in it.
pub type LaunchId = (usize, usize);

/// The k-th collective of each rank, as far as all ranks have one and agree on it. Then how many launches are left over.
pub fn collectives(files: &[RankFile]) -> (Vec<Vec<LaunchId>>, usize) {
    let of_file = |(at, file): (usize, &RankFile)| {
        let own =
            (0..file.launches.len()).filter(|&index| file.launches[index].note.launch.transfers.is_none());
        Vec::from_iter(own.map(|index| (at, index)))
    };
    let by_file = Vec::from_iter(files.iter().enumerate().map(of_file));
    let terms = |&(at, index): &LaunchId| {
        let RecordedLaunch { collective, dtype, op, root, calls, bytes, .. } =
            files[at].launches[index].note.launch;
        (collective, dtype, op, root, calls, (collective != Collective::AllToAllV).then_some(bytes))
    };
    let all = (0..).map_while(|k| by_file.iter().map(|own| own.get(k).copied()).collect::<Option<Vec<_>>>());
    let matched = Vec::from_iter(all.take_while(|ids| ids.iter().all(|id| terms(id) == terms(&ids[0]))));
    let left_over = by_file.iter().map(|own| own.len() - matched.len()).sum();
    (matched, left_over)
}

/// Launches that are joined by their transfers. Messages are numbered within a launch, so where a rank would have two
/// launches in one operation, each launch is an operation of its own.
pub fn transfers(files: &[RankFile]) -> Vec<Vec<LaunchId>> {
    let (mut ends, mut numbered) = (HashMap::<_, Vec<LaunchId>>::new(), std::collections::BTreeMap::new());
    for (at, file) in files.iter().enumerate() {
        let mut counts = HashMap::<[u32; 2], u64>::new();
        for (index, indexed) in file.launches.iter().enumerate() {
            let Some(pairs) = &indexed.note.launch.transfers else { continue };
            let number = |&pair| (pair, *counts.entry(pair).and_modify(|count| *count += 1).or_default());
            let own = Vec::from_iter(pairs.iter().map(number));
            own.iter().for_each(|&transfer| ends.entry(transfer).or_default().push((at, index)));
            numbered.insert((at, index), own);
        }
    }
    let mut operations = Vec::new();
    while let Some((first, mut open)) = numbered.pop_first() {
        let mut joined = vec![first];
        while let Some(transfer) = open.pop() {
            for &other in &ends[&transfer] {
                if let Some(theirs) = numbered.remove(&other) {
                    joined.push(other);
                    open.extend(theirs);
                }
            }
        }
        joined.sort_unstable();
        match HashSet::<usize>::from_iter(joined.iter().map(|id| id.0)).len() == joined.len() {
            true => operations.push(joined),
            false => operations.extend(joined.into_iter().map(|id| vec![id])),
        }
    }
    operations
}
