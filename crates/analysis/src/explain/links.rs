//! How fast each link between nodes carries data, against the other links in the same cell.

use std::collections::BTreeMap;

use super::bursts::{self, Burst};
use super::index::{Index, departure_ns};
use super::path::RankOrLink;
use super::ratios::{CostRatio, Quartiles};
use crate::statistics::{lower_median, quantile};

/// Below this, the time of a delivery is mostly latency, which rightly differs with the distance.
const MIN_DELIVERY_BYTES: u64 = 32 << 10;
/// Sockets vary more than moves, so the lower quartile must be higher.
const STEADY_SENDING_RATIO: f64 = 1.2;
/// A proxy can be kept from its core for a whole cell, so deliveries must be slow in this many, and steadily so.
const MIN_DELIVERY_CELLS: usize = 3;
const STEADY_DELIVERY_RATIO: f64 = 1.5;

/// Where a message's time ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkTime {
    /// When the network has taken it. This needs one clock, but a socket's buffer can hide a slow wire.
    Sending,
    /// When it has arrived. This sees behind the buffer, but also sees a receiving proxy that waits for a core.
    Delivery,
}

/// How the proxies send, where a link's ends are, and how well their clocks are known.
pub struct Network<'a> {
    /// Whether a node's messages go out one after another, as over the native engine's TCP.
    pub sends_in_turn: bool,
    pub node_of: &'a dyn Fn(u32) -> u32,
    pub clock_error_ns: u64,
}

impl LinkTime {
    pub fn shows_slow(self, quartiles: &Quartiles) -> bool {
        let is_steady = match self {
            Self::Sending => quartiles.ratio_low >= STEADY_SENDING_RATIO,
            Self::Delivery => {
                quartiles.comparisons >= MIN_DELIVERY_CELLS && quartiles.ratio_low >= STEADY_DELIVERY_RATIO
            }
        };
        quartiles.is_slow() && is_steady
    }

    fn bursts(self, index: &Index, network: &Network) -> Vec<Burst> {
        match (self, network.sends_in_turn) {
            (Self::Sending, true) => bursts::writes(index, network.node_of),
            (Self::Sending, false) => bursts::stretches(index, network.node_of, |send| Some(send.end_ns())),
            // Shorter times count as equal, so that the clocks' error alone gives no ratio above 1.5.
            (Self::Delivery, _) => bursts::stretches(index, network.node_of, |send| {
                Some(index.arrival_ns(send)?.max(departure_ns(send) + 4 * network.clock_error_ns))
            }),
        }
    }
}

/// Compares the links of one cell's operations.
pub fn compare(indexes: &[Index], link_time: LinkTime, network: &Network) -> Vec<(RankOrLink, CostRatio)> {
    let mut classes = BTreeMap::<u32, BTreeMap<RankOrLink, Vec<Burst>>>::new();
    for burst in indexes.iter().flat_map(|index| link_time.bursts(index, network)) {
        // A short burst has a lower rate. But a slow delivery makes bursts long, so those are not told apart.
        let class = match link_time {
            LinkTime::Sending => (burst.batch_bytes as f64).log2().round() as u32,
            LinkTime::Delivery if burst.bytes < MIN_DELIVERY_BYTES => continue,
            LinkTime::Delivery => 0,
        };
        classes.entry(class).or_default().entry(burst.link).or_default().push(burst);
    }
    classes.values().flat_map(|links| compare_alike(links, link_time)).collect()
}

/// Links may share a network adapter or have one each. One is slow only as far as it is under both assumptions.
fn compare_alike(
    links: &BTreeMap<RankOrLink, Vec<Burst>>,
    link_time: LinkTime,
) -> Vec<(RankOrLink, CostRatio)> {
    // A busy host makes some bursts slow, and a slow link makes all of them so.
    let best_share = if link_time == LinkTime::Sending { 0.25 } else { 0.0 };
    let ns_per_byte = |bursts: &[Burst]| {
        [0, 1].map(|assumption| {
            let costs = bursts.iter().map(|burst| burst.times_ns[assumption] / burst.bytes as f64);
            quantile(costs, best_share).unwrap_or(0.0)
        })
    };
    let costs: Vec<(RankOrLink, [f64; 2])> =
        links.iter().map(|(&link, bursts)| (link, ns_per_byte(bursts))).collect();
    let compare = |&(link, own): &(RankOrLink, [f64; 2])| {
        let ratio = |assumption: usize| {
            let others = costs.iter().filter(|(other, _)| *other != link);
            Some(
                own[assumption]
                    / lower_median(others.map(|(_, costs)| costs[assumption])).filter(|&cost| cost > 0.0)?,
            )
        };
        let sum = |part: fn(&Burst) -> u64| links[&link].iter().map(part).sum::<u64>();
        let (samples, time_ns) = (sum(|burst| burst.messages), own[1] * sum(|burst| burst.bytes) as f64);
        Some((link, CostRatio { ratio: ratio(0)?.min(ratio(1)?), samples, time_ns }))
    };
    costs.iter().filter_map(compare).collect()
}
