//! How fast each link between nodes carries data, against the other links in the same cell.
//!
//! Messages overlap, so a rate is taken over a burst: a stretch during which the link always had one under way.

use std::collections::BTreeMap;

use super::evidence::{Comparison, Finding, median, quantile};
use super::index::{Index, departure_ns};
use super::path::Subject;
use crate::event::ProxyStep;

/// Where a message's time ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gauge {
    /// When the network has taken it. This needs one clock, but a socket's buffer can hide a slow wire.
    Sending,
    /// When it has arrived. This sees behind the buffer, but also sees a receiving proxy that waits for a core.
    Delivery,
}

/// Where a link's ends are, and how well their clocks are known.
pub struct Network<'a> {
    pub node_of: &'a dyn Fn(u32) -> u32,
    pub clock_error_ns: u64,
}

impl Gauge {
    pub fn convicts(self, finding: &Finding) -> bool {
        match self {
            Self::Sending => finding.is_slow(),
            // One cell gives one comparison, and a proxy can be kept from its core for as long as that lasts.
            Self::Delivery => finding.is_slow() && finding.comparisons >= 3 && finding.ratio_low >= 1.5,
        }
    }
}

/// Below this, the time of a delivery is mostly latency, which rightly differs with the distance.
const MIN_DELIVERY_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy)]
struct Burst {
    link: Subject,
    start_ns: u64,
    end_ns: u64,
    bytes: u64,
    messages: u64,
    /// Its length, less the share of other links that used either of its nodes meanwhile.
    own_ns: f64,
}

/// Compares the links of one cell's operations.
pub fn compare(indexes: &[Index], gauge: Gauge, network: &Network) -> Vec<(Subject, Comparison)> {
    let mut classes = BTreeMap::<u32, BTreeMap<Subject, Vec<Burst>>>::new();
    for burst in indexes.iter().flat_map(|index| bursts(index, gauge, network)) {
        // A short burst has a lower rate. But a slow delivery makes bursts long, so those are not told apart.
        let class = match gauge {
            Gauge::Sending => (burst.bytes as f64).log2().round() as u32,
            Gauge::Delivery if burst.bytes < MIN_DELIVERY_BYTES => continue,
            Gauge::Delivery => 0,
        };
        classes.entry(class).or_default().entry(burst.link).or_default().push(burst);
    }
    classes.values().flat_map(|links| compare_alike(links, gauge)).collect()
}

/// Links may share a network adapter or have one each. One is slow only as far as it is under both assumptions.
fn compare_alike(links: &BTreeMap<Subject, Vec<Burst>>, gauge: Gauge) -> Vec<(Subject, Comparison)> {
    // A busy host makes some bursts slow, and a slow link makes all of them so.
    let best_share = if gauge == Gauge::Sending { 0.25 } else { 0.0 };
    let ns_per_byte = |bursts: &[Burst]| {
        let best = |time_ns: fn(&Burst) -> f64| {
            quantile(bursts.iter().map(|burst| time_ns(burst) / burst.bytes as f64), best_share)
                .unwrap_or(0.0)
        };
        [best(|burst| (burst.end_ns - burst.start_ns) as f64), best(|burst| burst.own_ns)]
    };
    let costs: Vec<(Subject, [f64; 2])> =
        links.iter().map(|(&link, bursts)| (link, ns_per_byte(bursts))).collect();
    let compare = |&(link, own): &(Subject, [f64; 2])| {
        let usual = |assumption: usize| {
            let others = costs.iter().filter(|(other, _)| *other != link);
            median(others.map(|(_, costs)| costs[assumption])).filter(|&cost| cost > 0.0)
        };
        let (apart, shared) = (usual(0)?, usual(1)?);
        let bytes: u64 = links[&link].iter().map(|burst| burst.bytes).sum();
        let (ratio, samples) = (
            f64::min(own[0] / apart, own[1] / shared),
            links[&link].iter().map(|burst| burst.messages).sum(),
        );
        Some((link, Comparison { ratio, samples, time_ns: own[1] * bytes as f64 }))
    };
    costs.iter().filter_map(compare).collect()
}

fn bursts(index: &Index, gauge: Gauge, network: &Network) -> Vec<Burst> {
    let message = |send: &ProxyStep| {
        let start_ns = departure_ns(send);
        let end_ns = match gauge {
            Gauge::Sending => send.end_ns(),
            // Times that are not well above the clocks' error all count as equal.
            Gauge::Delivery => index.arrival_ns(send)?.max(start_ns + 10 * network.clock_error_ns),
        };
        let link = Subject::link(send.rank, send.message.peer);
        (send.bytes > 0 && end_ns > start_ns).then_some(Burst {
            link,
            start_ns,
            end_ns,
            bytes: send.bytes,
            messages: 1,
            own_ns: 0.0,
        })
    };
    let mut bursts: Vec<Burst> = index.proxy_sends().filter_map(message).collect();
    bursts.sort_by_key(|burst| (burst.link, burst.start_ns));
    bursts.dedup_by(|next, burst| {
        let overlaps = next.link == burst.link && next.start_ns < burst.end_ns;
        if overlaps {
            (burst.end_ns, burst.bytes) = (burst.end_ns.max(next.end_ns), burst.bytes + next.bytes);
            burst.messages += 1;
        }
        overlaps
    });
    let leaving = shares_ns(&bursts, |link| (network.node_of)(link.rank));
    let entering = shares_ns(&bursts, |link| (network.node_of)(link.peer.unwrap_or(link.rank)));
    for (burst, (leaving_ns, entering_ns)) in bursts.iter_mut().zip(leaving.into_iter().zip(entering)) {
        burst.own_ns = leaving_ns.min(entering_ns);
    }
    bursts
}

/// Each burst's time, if those at one node share every moment equally.
fn shares_ns(bursts: &[Burst], node: impl Fn(Subject) -> u32) -> Vec<f64> {
    let edges = |(at, burst): (usize, &Burst)| {
        [(node(burst.link), burst.start_ns, true, at), (node(burst.link), burst.end_ns, false, at)]
    };
    let mut edges: Vec<_> = bursts.iter().enumerate().flat_map(edges).collect();
    edges.sort_unstable();
    // A clock that runs slower the more bursts are under way.
    let (mut shared_clock_ns, mut under_way, mut last_ns) = (0.0, 0u32, 0);
    let mut shares_ns = vec![0.0; bursts.len()];
    for (_, time_ns, starts, at) in edges {
        if under_way > 0 {
            shared_clock_ns += (time_ns - last_ns) as f64 / f64::from(under_way);
        }
        last_ns = time_ns;
        under_way = if starts { under_way + 1 } else { under_way - 1 };
        shares_ns[at] += if starts { -shared_clock_ns } else { shared_clock_ns };
    }
    shares_ns
}
