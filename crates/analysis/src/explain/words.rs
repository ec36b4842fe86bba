//! The sentences: what limits a cell, and what cannot be seen.

use std::collections::HashMap;
use std::fmt;

use collbench_core::Error;
use collbench_core::collective::{Backend, size};
use collbench_run::{Axis, Cell, Engine, Row, Run, Status};

use super::breakdown::Breakdown;
use super::path::{Part, RankOrLink};

/// A caveat lists this many ranks.
const LISTED_RANKS: usize = 8;

impl Part {
    pub const fn title(self) -> &'static str {
        match self {
            Self::LaunchSkew => "launch skew",
            Self::PeerWait => "waiting for a peer",
            Self::CreditWait => "waiting for credit",
            Self::LaneWait => "waiting for another lane",
            Self::Moving => "moving data",
            Self::Network => "the network",
            Self::Unseen => "unseen, inside NCCL's kernel",
        }
    }
}

impl fmt::Display for RankOrLink {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.peer {
            Some(peer) => write!(formatter, "the link from rank {} to rank {peer}", self.rank),
            None => write!(formatter, "rank {}", self.rank),
        }
    }
}

pub fn duration(time_ns: u64) -> String {
    let time_ns = time_ns as f64;
    match time_ns {
        ..1e6 => format!("{:.1} us", time_ns / 1e3),
        ..1e9 => format!("{:.2} ms", time_ns / 1e6),
        _ => format!("{:.2} s", time_ns / 1e9),
    }
}

/// What limits a cell, in a sentence.
pub fn limit(row: &Row, breakdown: Option<&Breakdown>, smallest: &SmallestSizes) -> String {
    if row.status != Status::Ok {
        return format!("It has no time to explain: its status is {}.", row.status);
    }
    let Some(breakdown) = breakdown else { return smallest.limit(row) };
    let mut text = if row.cell.engine == Engine::Nccl {
        limit_of_outline(breakdown)
    } else {
        limit_of_path(row, breakdown)
    };
    if breakdown.parts_ns[&Part::LaunchSkew] > breakdown.parts_ns[&breakdown.limited_by] {
        text += " Launch skew took longer, but most of it is absent from operations that run back to back.";
    }
    text
}

fn limit_of_path(row: &Row, breakdown: &Breakdown) -> String {
    let part = breakdown.limited_by;
    let time_ns = breakdown.parts_ns[&part];
    let holder = breakdown
        .stays
        .iter()
        .find(|stay| stay.parts_ns.get(&part).is_some_and(|&own_ns| 2 * own_ns > time_ns));
    let place = holder.map_or(String::new(), |stay| format!(", mostly on {}", stay.name()));
    let meaning = match (part, row.cell.backend) {
        (Part::Moving, _) => "the ranks' speed at copying and reducing sets the pace",
        (Part::Network, _) if row.virtual_nodes => "the proxies and the loopback set the pace",
        (Part::Network, _) => "the proxies and the links between nodes set the pace",
        (_, Backend::Cpu) => "on the CPU, that is lanes waiting for their turn on a core",
        (Part::LaunchSkew, _) => "one rank started long after the others",
        (Part::CreditWait, _) => "senders find their FIFOs full",
        _ => "the latency of each hand-over sets the pace",
    };
    format!(
        "It is limited by {} ({:.0}% of the critical path{place}): {meaning}.",
        part.title(),
        breakdown.percent(time_ns)
    )
}

fn limit_of_outline(breakdown: &Breakdown) -> String {
    let part = breakdown.limited_by;
    let percent = breakdown.percent(breakdown.parts_ns[&part]);
    let holder =
        breakdown.stays.iter().find(|stay| stay.parts_ns.contains_key(&part)).map(|stay| stay.name());
    match (part, holder) {
        (Part::LaunchSkew, Some(rank)) => {
            format!("It is limited by launch skew: {rank} started {percent:.0}% of the way in.")
        }
        (Part::Network, Some(link)) => {
            format!(
                "It is probably limited by the network: {link} was sending for {percent:.0}% of the time."
            )
        }
        _ => format!(
            "What limits it cannot be seen: {percent:.0}% of the time is inside NCCL's kernel, which does not tell \
             waiting from moving data."
        ),
    }
}

/// The (bytes, time) of each setting's smallest size, which is all that hints at a limit when there are no steps.
pub struct SmallestSizes(HashMap<Cell, (u64, f64)>);

impl SmallestSizes {
    pub fn new(rows: &[Row]) -> Self {
        let mut smallest = HashMap::new();
        // An empty operation may return without communicating.
        for (row, timing) in
            rows.iter().filter(|row| row.cell.bytes > 0).filter_map(|row| Some((row, row.timing?)))
        {
            let known = smallest.entry(setting(&row.cell)).or_insert((row.cell.bytes, timing.median_us));
            if row.cell.bytes < known.0 {
                *known = (row.cell.bytes, timing.median_us);
            }
        }
        Self(smallest)
    }

    fn limit(&self, row: &Row) -> String {
        let is_far_below = |&&(bytes, time_us): &&(u64, f64)| bytes <= row.cell.bytes / 4 && time_us > 0.0;
        let Some((&(bytes, smallest_us), timing)) =
            self.0.get(&setting(&row.cell)).filter(is_far_below).zip(row.timing)
        else {
            return "Without steps, and without a much smaller size to compare with, its limit cannot be seen.".into();
        };
        let (ratio, small) = (timing.median_us / smallest_us, size::format(bytes));
        match ratio {
            ..1.05 => format!("It is no slower than at {small}, so fixed costs limit it."),
            ..2.0 => {
                format!("It takes only {ratio:.1} times as long as at {small}, so fixed costs limit it.")
            }
            _ => format!(
                "It takes {ratio:.1} times as long as at {small}, so costs that grow with the size limit it."
            ),
        }
    }
}

fn setting(cell: &Cell) -> Cell {
    cell.only(|axis| axis != Axis::Bytes)
}

/// What cannot be seen in a run. `damage` is why its steps could not all be read.
pub fn caveats(run: &Run, operations: u64, damage: Option<Error>, unjudged_ranks: &[u32]) -> Vec<String> {
    if operations == 0 {
        let cause = match damage {
            _ if !run.is_folder() => "A log or a bare results file has no steps".to_owned(),
            Some(error) => format!("Its steps cannot be read ({error})"),
            None => "The run has no stored steps".to_owned(),
        };
        return vec![format!(
            "{cause}, so neither a critical path nor a slow rank or link can be seen. They need the folder of a sweep \
             with `--trace steps`."
        )];
    }
    let any =
        |test: fn(&Cell) -> bool| run.rows.iter().any(|row| row.status == Status::Ok && test(&row.cell));
    let mut caveats =
        Vec::from_iter(damage.map(|error| format!("Only a part of the steps could be read ({error}).")));
    let standing = [
        (
            any(|cell| cell.engine == Engine::Nccl),
            "NCCL reports a kernel's start and end on each channel, and its proxies' steps. In its cells, late starts \
             and links between nodes can be seen, but not waiting, moving data, a rank that is slow or a link inside \
             a node. `--engine native` shows those.",
        ),
        (
            any(|cell| cell.backend == Backend::Cpu),
            "On the CPU, ranks take turns on the cores, so waits and launch skew include the time that a lane was ready \
             but not running.",
        ),
        (
            run.is_recording(),
            "These are a job's calls. Each time runs from the first rank's start to the last one's end.",
        ),
        (run.info.shared_gpu, "Ranks shared a GPU, so no link between GPUs was measured."),
        (run.info.virtual_nodes, "The nodes were virtual, so the network is a loopback on one machine."),
    ];
    caveats.extend(standing.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned()));
    if !unjudged_ranks.is_empty() {
        let mut listed: Vec<String> = unjudged_ranks.iter().take(LISTED_RANKS).map(u32::to_string).collect();
        listed.extend((unjudged_ranks.len() > LISTED_RANKS).then(|| "and more".into()));
        caveats.push(format!(
            "These ranks have too few steps like another rank's for their speed to be judged: {}. More cells of a ring \
             would give them some.",
            listed.join(", ")
        ));
    }
    caveats
}
