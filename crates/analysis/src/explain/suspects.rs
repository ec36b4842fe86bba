//! Gathers the comparisons of a whole run, and names the ranks and links that they speak against.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::{Backend, Transport};
use collbench_run::{Engine, Row, RunInfo, node_names};
use serde::Serialize;

use super::ends::{Ends, SlowEnd};
use super::index::Index;
use super::links::{self, LinkTime, Network};
use super::moves::{self, Target};
use super::pace::Pace;
use super::path::{RankOrLink, Segment};
use super::ratios::{CostRatio, Quartiles};
use super::stalls::{MIN_STALL_NS, Staller, Stalls};
use super::words::duration;

/// On the host, data that changes cores moves more slowly, so healthy ranks differ and the lower quartile must be higher.
const STEADY_HOST_RATIO: f64 = 1.35;
/// This many other moves are enough to tell a slow link from a slow sender. One of the two is known to be slow.
const MIN_OTHER_MOVES: u64 = 4;
/// On a GPU, a slow move also delays the next. So if this share of them go to one peer, the rest say little.
const NEARLY_ALL: f64 = 0.9;

/// A rank, or the link from it to `peer`, that held the others up.
#[derive(Debug, Serialize)]
pub struct Suspect {
    pub rank: u32,
    pub host: Option<String>,
    pub device: Option<String>,
    pub peer: Option<u32>,
    pub peer_host: Option<String>,
    pub peer_device: Option<String>,
    /// How many times as slow as the others. For stalls, the traced time over what it would be without them.
    pub ratio: f64,
    pub evidence: String,
}

/// A rank's or a link's time over that of the others.
#[derive(Debug, Serialize)]
pub struct Measure {
    pub rank: u32,
    pub peer: Option<u32>,
    /// `moves`, `sending` or `delivery`.
    pub of: &'static str,
    #[serde(flatten)]
    pub quartiles: Quartiles,
}

pub struct Evidence<'a> {
    info: &'a RunInfo,
    /// The ranks that ran the native engine's steps.
    ranks: BTreeSet<u32>,
    /// By rank and target, each with its cell.
    moves: BTreeMap<u32, BTreeMap<Target, Vec<(u32, CostRatio)>>>,
    links: BTreeMap<(RankOrLink, LinkTime), Vec<CostRatio>>,
    stalls: Stalls,
    /// Of the native engine on GPUs.
    pace: Pace,
    ends: Ends,
    is_on_host: bool,
}

/// A suspect, its ratio, and the evidence.
type Suspicion = (RankOrLink, f64, String);

impl<'a> Evidence<'a> {
    pub fn new(info: &'a RunInfo) -> Self {
        let (ranks, moves, links, stalls, pace, ends) = Default::default();
        Self { info, ranks, moves, links, stalls, pace, ends, is_on_host: false }
    }

    pub fn add_cell(&mut self, row: &Row, indexes: &[Index], paths: &[Vec<Segment>], clock_error_ns: u64) {
        indexes.iter().zip(paths).for_each(|(index, segments)| self.stalls.add(index, segments));
        if row.cell.engine == Engine::Native {
            self.is_on_host = row.cell.backend == Backend::Cpu;
            self.ranks.extend(indexes.iter().flat_map(Index::ranks));
            indexes.iter().filter(|_| !self.is_on_host).for_each(|index| self.pace.add(index));
            self.ends.add_cell(row, indexes);
            for (rank, target, comparison) in moves::compare(indexes, row.cell.backend) {
                self.moves
                    .entry(rank)
                    .or_default()
                    .entry(target)
                    .or_default()
                    .push((row.cell.number, comparison));
            }
        }
        let node_of = |rank: u32| self.info.devices.get(rank as usize).map_or(rank, |device| device.node);
        let sends_in_turn =
            row.cell.engine == Engine::Native && row.used.transport != Some(Transport::Fabric);
        let network = Network { sends_in_turn, node_of: &node_of, clock_error_ns };
        // Loopback has no wire behind its buffer, so there a late delivery is only a proxy's wait for a core.
        for link_time in
            [LinkTime::Sending].into_iter().chain((!row.virtual_nodes).then_some(LinkTime::Delivery))
        {
            for (link, comparison) in links::compare(indexes, link_time, &network) {
                self.links.entry((link, link_time)).or_default().push(comparison);
            }
        }
    }

    /// The ranks with too few moves like another rank's to be judged.
    pub fn unjudged_ranks(&self) -> Vec<u32> {
        self.ranks.iter().copied().filter(|&rank| self.quartiles(rank, |_| true).is_none()).collect()
    }

    pub fn conclude(self) -> (Vec<Suspect>, Vec<Measure>) {
        let (mut suspicions, mut measures) = (Vec::new(), Vec::new());
        for &rank in self.moves.keys() {
            measures.extend(self.quartiles(rank, |_| true).map(|quartiles| Measure {
                rank,
                peer: None,
                of: "moves",
                quartiles,
            }));
            suspicions.extend(self.suspicions_of_moves(rank));
        }
        let has_slow_delivery = self
            .links
            .keys()
            .filter_map(|&(link, _)| self.delivery(link))
            .any(|it| LinkTime::Delivery.shows_slow(&it));
        let mut of_links = Vec::new();
        for (&(link, link_time), comparisons) in &self.links {
            let Some(quartiles) = Quartiles::of(comparisons) else { continue };
            let (of, what) = match link_time {
                LinkTime::Sending => ("sending", "The network takes its data in"),
                LinkTime::Delivery => ("delivery", "Even at its best, its data arrives in"),
            };
            measures.push(Measure { rank: link.rank, peer: link.peer, of, quartiles });
            // On a healthy link, the time of a write also depends on how much of the sending it does itself. So
            // where deliveries tell links apart, one that delivers on time is not slow, however long its writes.
            let is_cleared = has_slow_delivery && self.delivery(link).is_some_and(|it| it.is_normal());
            if link_time.shows_slow(&quartiles) && !is_cleared {
                of_links.push((link, quartiles.ratio, sentence(what, quartiles, "other links", "messages")));
            }
        }
        let slow_links = BTreeSet::from_iter(of_links.iter().map(|&(link, ..)| link));
        suspicions.extend(of_links);
        suspicions.extend(self.ends.slow().map(suspicion_of_end));
        suspicions.extend(self.stalls.staller().map(suspicion_of_stalls));

        suspicions.sort_by(|(_, a, _), (_, b, _)| b.total_cmp(a));
        let mut suspects: Vec<Suspect> = Vec::new();
        for (subject, ratio, evidence) in suspicions {
            match suspects.iter_mut().find(|known| (known.rank, known.peer) == (subject.rank, subject.peer)) {
                Some(known) => known.evidence.extend([" ", &evidence]),
                None => suspects.push(self.suspect(subject, ratio, evidence)),
            }
        }
        if let Some(node) = self.common_node(&slow_links) {
            let is_slow_link =
                |it: &&mut Suspect| slow_links.contains(&RankOrLink { rank: it.rank, peer: it.peer });
            for suspect in suspects.iter_mut().filter(is_slow_link) {
                suspect.evidence +=
                    &format!(" Every slow link has an end on {node}, so look at its adapter and cable.");
            }
        }
        (suspects, measures)
    }

    /// The one node that all these links touch. A slow cable shows both ways, even if only its sending is slow, since
    /// the acknowledgements for what arrives then wait behind what leaves.
    fn common_node(&self, links: &BTreeSet<RankOrLink>) -> Option<String> {
        let devices = &self.info.devices;
        let node_of = |rank: Option<u32>| Some(devices.get(rank? as usize)?.node);
        let ends = |link: &RankOrLink| Some([node_of(Some(link.rank))?, node_of(link.peer)?]);
        let ends = links.iter().map(ends).collect::<Option<Vec<_>>>()?;
        let is_common = |node: &u32| ends.iter().all(|ends| ends.contains(node));
        let [node] = Vec::from_iter(ends.first()?.iter().copied().filter(is_common))[..] else { return None };
        node_names(devices.iter().map(|device| (device.node, device.host.as_str()))).remove(&node)
    }

    fn delivery(&self, link: RankOrLink) -> Option<Quartiles> {
        Quartiles::of(self.links.get(&(link, LinkTime::Delivery))?)
    }

    fn quartiles(&self, rank: u32, wanted: impl Fn(Target) -> bool) -> Option<Quartiles> {
        Quartiles::of(self.comparisons(rank, wanted))
    }

    fn comparisons(&self, rank: u32, wanted: impl Fn(Target) -> bool) -> impl Iterator<Item = &CostRatio> {
        let targets = self.moves.get(&rank).into_iter().flatten();
        targets
            .filter(move |&(&target, _)| wanted(target))
            .flat_map(|(_, comparisons)| comparisons)
            .map(|(_, it)| it)
    }

    fn slow_moves(&self, rank: u32, wanted: impl Fn(Target) -> bool) -> Option<Quartiles> {
        self.quartiles(rank, wanted).filter(|it| match self.is_on_host {
            true => it.is_slow() && it.ratio_low >= STEADY_HOST_RATIO,
            false => it.is_slow() || it.is_somewhat_slow() && self.pace.set_by(rank).is_some(),
        })
    }

    /// Links are to blame if the moves that write to them stand out from the rank's others, and otherwise the rank.
    fn suspicions_of_moves(&self, rank: u32) -> Vec<Suspicion> {
        let slow_peer = |target: &Target| match *target {
            Target::Peer(peer) => Some((peer, self.slow_moves(rank, |other| other == *target)?)),
            _ => None,
        };
        let mut slow_peers: Vec<(u32, Quartiles)> = self.moves[&rank].keys().filter_map(slow_peer).collect();
        slow_peers.sort_by(|(_, a), (_, b)| b.ratio.total_cmp(&a.ratio));
        let mut slowest = (1..=slow_peers.len()).rev().map(|count| &slow_peers[..count]);
        if let Some(suspicions) = slowest.find_map(|peers| self.suspicions_of_links(rank, peers)) {
            return suspicions;
        }
        let only_peer = slow_peers
            .first()
            .filter(|_| slow_peers.len() == 1 && self.other_moves(rank, &slow_peers).is_none());
        let all = self.slow_moves(rank, |_| true);
        let Some(quartiles) = all.or(only_peer.map(|&(_, quartiles)| quartiles)) else { return Vec::new() };
        let mut evidence = about_moves("Its moves take", quartiles);
        if let Some((own, usual)) = self.pace.set_by(rank) {
            let [own, usual] = [own, usual].map(|share| 100.0 * share);
            evidence += &format!(
                " It sets the pace: {own:.0}% of its steps had to wait, against {usual:.0}% on most ranks."
            );
        }
        let takes_nearly_all = |(_, own): &&(u32, Quartiles)| {
            !self.is_on_host && own.samples as f64 >= NEARLY_ALL * quartiles.samples as f64
        };
        if let Some((peer, _)) = only_peer.or(slow_peers.iter().find(takes_nearly_all)) {
            evidence += &format!(
                " Nearly all of them write to rank {peer}, so the cause may be that link. A sweep of both ring and \
                 tree tells the two apart."
            );
        }
        vec![(RankOrLink::rank(rank), quartiles.ratio, evidence)]
    }

    /// `None` unless the rank's other moves are normal, or far quicker than those to each of `peers`. Then a rank that
    /// is itself somewhat slow, as on a core that is shared, does not hide a link that is much slower.
    fn suspicions_of_links(&self, rank: u32, peers: &[(u32, Quartiles)]) -> Option<Vec<Suspicion>> {
        let stand_out =
            |rest: &Quartiles| peers.iter().all(|(_, quartiles)| quartiles.is_far_slower_than(rest));
        // On a GPU, the moves that follow a slow one, or take its data, look somewhat slow too.
        let is_normal =
            |rest: &Quartiles| if self.is_on_host { rest.is_normal() } else { rest.is_nearer_normal() };
        let lead = self.lead_of_last_steps(rank);
        let rest = self
            .other_moves(rank, peers)
            .filter(|rest| is_normal(rest) || stand_out(rest) || lead.is_some())?;
        let others = match lead.filter(|_| !is_normal(&rest)) {
            Some(lead) => format!(
                "In the same cells, their ratio is {lead:.2} times that of rank {rank}'s last steps, which send nothing."
            ),
            None => format!("The other moves of rank {rank} take {:.2} times.", rest.ratio),
        };
        let of_link = |&(peer, quartiles): &(u32, Quartiles)| {
            let evidence = format!("{} {others}", about_moves("The moves that write to it take", quartiles));
            (RankOrLink::link(rank, peer), quartiles.ratio, evidence)
        };
        let of_rank = self.slow_moves(rank, |target| is_other(target, peers)).filter(|_| lead.is_none()).map(
            |quartiles| {
                (
                    RankOrLink::rank(rank),
                    quartiles.ratio,
                    about_moves("Its moves that use no slow link take", quartiles),
                )
            },
        );
        Some(peers.iter().map(of_link).chain(of_rank).collect())
    }

    /// How much quicker a ring's last steps look than its sending steps, if that clears a rank on a GPU. Those of one
    /// cell are compared, since they share whatever else makes the rank look slow there.
    ///
    /// A rank that sets the pace finds its data ready, so all its moves include a load that the others spend waiting.
    /// Its sending steps overlap, which hides part of a slowdown, and a last step cannot. So the last steps look the
    /// slower if the rank is at fault, and any lead of theirs clears it.
    fn lead_of_last_steps(&self, rank: u32) -> Option<f64> {
        let [(Target::OwnMemory, ends), (Target::Peer(_), sends)] = Vec::from_iter(&self.moves[&rank])[..]
        else {
            return None;
        };
        let in_cell = |moves: &[(u32, CostRatio)], wanted: u32| {
            Quartiles::however_few(moves.iter().filter(|&&(cell, _)| cell == wanted).map(|(_, it)| it))
        };
        let contrast = |&(cell, end): &(u32, CostRatio)| {
            Some(CostRatio { ratio: in_cell(sends, cell)?.ratio / in_cell(ends, cell)?.ratio, ..end })
        };
        let contrasts = Quartiles::of(&Vec::from_iter(ends.iter().filter_map(contrast)));
        let is_clear =
            |it: Quartiles| if self.pace.set_by(rank).is_some() { it.ratio > 1.0 } else { !it.is_normal() };
        contrasts.filter(|&it| !self.is_on_host && is_clear(it)).map(|it| it.ratio)
    }

    /// Those that write to none of `peers`.
    fn other_moves(&self, rank: u32, peers: &[(u32, Quartiles)]) -> Option<Quartiles> {
        let rest = Quartiles::however_few(self.comparisons(rank, |target| is_other(target, peers)));
        rest.filter(|rest| rest.samples >= MIN_OTHER_MOVES)
    }

    fn suspect(&self, RankOrLink { rank, peer }: RankOrLink, ratio: f64, evidence: String) -> Suspect {
        let place = |rank: Option<u32>| {
            let device = self.info.devices.get(rank? as usize)?;
            let name = device
                .ordinal
                .map_or(device.name.clone(), |ordinal| format!("GPU {ordinal}, {}", device.name));
            Some((device.host.clone(), name))
        };
        let ((host, device), (peer_host, peer_device)) = (place(Some(rank)).unzip(), place(peer).unzip());
        Suspect { rank, host, device, peer, peer_host, peer_device, ratio, evidence }
    }
}

fn is_other(target: Target, peers: &[(u32, Quartiles)]) -> bool {
    target != Target::Several && peers.iter().all(|&(peer, _)| target != Target::Peer(peer))
}

fn about_moves(what: &str, quartiles: Quartiles) -> String {
    sentence(what, quartiles, "the same steps on other ranks", "steps")
}

fn sentence(what: &str, quartiles: Quartiles, others: &str, unit: &str) -> String {
    let Quartiles { ratio, ratio_low, ratio_high, samples, comparisons } = quartiles;
    format!(
        "{what} {ratio:.2} times the time of {others} ({samples} {unit}; the middle half of {comparisons} \
         comparisons give {ratio_low:.2} to {ratio_high:.2})."
    )
}

fn suspicion_of_end(SlowEnd { subject, peer, sending, keeping }: SlowEnd) -> Suspicion {
    let what =
        format!("It sets the pace at an end of the tree, where the moves that write to rank {peer} take");
    let slow = sentence(&what, sending, "the inner ranks' moves", "steps");
    let others = match keeping {
        Some(keeping) => format!("The other moves of rank {} take {:.2} times.", subject.rank, keeping.ratio),
        None => "It has no other moves, so the cause may be that link.".into(),
    };
    (subject, sending.ratio, format!("{slow} {others}"))
}

fn suspicion_of_stalls(staller: Staller) -> Suspicion {
    let Staller { subject, stalled_ns, traced_ns, others_ns, worst_in: (worst, operations) } = staller;
    let evidence = format!(
        "It stalls: it held up the critical path for {} of the {} traced, in stretches of {} or more, against {} for \
         all others together. It was the worst in {worst} of the {operations} operations that stalled.",
        duration(stalled_ns),
        duration(traced_ns),
        duration(MIN_STALL_NS),
        duration(others_ns)
    );
    (subject, traced_ns as f64 / (traced_ns - stalled_ns).max(1) as f64, evidence)
}
