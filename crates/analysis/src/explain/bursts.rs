//! What the links between nodes carried, and in what time. Messages overlap, so they are timed in bursts.

use collbench_core::event::ProxyStep;

use super::index::{Index, departure_ns};
use super::path::RankOrLink;

/// Messages of one link that were under way together.
#[derive(Clone, Copy)]
pub struct Burst {
    pub link: RankOrLink,
    pub bytes: u64,
    pub messages: u64,
    /// Its bytes, and those of other links that went out in the same write.
    pub batch_bytes: u64,
    /// Its time if the link has an adapter to itself, and if it shares one with the others at its nodes.
    pub times_ns: [f64; 2],
}

#[derive(Clone, Copy)]
struct Transfer {
    link: RankOrLink,
    start_ns: u64,
    end_ns: u64,
    bytes: u64,
    messages: u64,
}

fn transfers(index: &Index, end_ns: impl Fn(&ProxyStep) -> Option<u64>) -> Vec<Transfer> {
    let transfer = |send: &ProxyStep| {
        let link = RankOrLink::link(send.rank, send.message.peer);
        Some(Transfer {
            link,
            start_ns: departure_ns(send),
            end_ns: end_ns(send)?,
            bytes: send.bytes,
            messages: 1,
        })
    };
    index
        .proxy_sends()
        .filter_map(transfer)
        .filter(|transfer| transfer.bytes > 0 && transfer.end_ns > transfer.start_ns)
        .collect()
}

/// The writes of proxies that serve a node's sockets in turn. A write is timed from the end of the one before, so
/// that a message which queued behind a slow link's is not charged for that.
pub fn writes(index: &Index, node_of: impl Fn(u32) -> u32) -> Vec<Burst> {
    let mut transfers = transfers(index, |send| Some(send.end_ns()));
    transfers.sort_by_key(|transfer| (node_of(transfer.link.rank), transfer.end_ns));
    let mut bursts = Vec::new();
    for mut rest in transfers.chunk_by(|a, b| node_of(a.link.rank) == node_of(b.link.rank)) {
        let mut free_ns = 0;
        while let Some(first) = rest.first() {
            // The messages of one write end together, but for the time that it takes to note each.
            let slack_ns = (first.end_ns - first.start_ns.max(free_ns)) / 10;
            let (batch, later) =
                rest.split_at(rest.partition_point(|transfer| transfer.end_ns <= first.end_ns + slack_ns));
            let start_ns =
                batch.iter().map(|transfer| transfer.start_ns).fold(first.start_ns, u64::min).max(free_ns);
            (free_ns, rest) = (batch[batch.len() - 1].end_ns, later);
            bursts.extend(share_by_bytes(batch, free_ns - start_ns));
        }
    }
    bursts
}

fn share_by_bytes(batch: &[Transfer], length_ns: u64) -> Vec<Burst> {
    let (mut transfers, batch_bytes) = (batch.to_vec(), batch.iter().map(|transfer| transfer.bytes).sum());
    transfers.sort_by_key(|transfer| transfer.link);
    let burst = |own: &[Transfer]| {
        let bytes = own.iter().map(|transfer| transfer.bytes).sum();
        let times_ns = [length_ns as f64 * bytes as f64 / batch_bytes as f64; 2];
        Burst { link: own[0].link, bytes, messages: own.len() as u64, batch_bytes, times_ns }
    };
    transfers.chunk_by(|a, b| a.link == b.link).map(burst).collect()
}

/// The stretches during which a link always had a message under way. `end_ns` says until when one is.
pub fn stretches(
    index: &Index,
    node_of: impl Fn(u32) -> u32,
    end_ns: impl Fn(&ProxyStep) -> Option<u64>,
) -> Vec<Burst> {
    let mut transfers = transfers(index, end_ns);
    transfers.sort_by_key(|transfer| (transfer.link, transfer.start_ns));
    transfers.dedup_by(|next, transfer| {
        let overlaps = next.link == transfer.link && next.start_ns < transfer.end_ns;
        if overlaps {
            transfer.end_ns = transfer.end_ns.max(next.end_ns);
            transfer.bytes += next.bytes;
            transfer.messages += 1;
        }
        overlaps
    });
    let leaving_ns = shares_ns(&transfers, |link| node_of(link.rank));
    let entering_ns = shares_ns(&transfers, |link| node_of(link.peer.unwrap_or(link.rank)));
    let burst = |(at, &Transfer { link, start_ns, end_ns, bytes, messages }): (usize, &Transfer)| {
        let times_ns = [(end_ns - start_ns) as f64, leaving_ns[at].min(entering_ns[at])];
        Burst { link, bytes, messages, batch_bytes: bytes, times_ns }
    };
    transfers.iter().enumerate().map(burst).collect()
}

/// Each transfer's time, if those at one node share every moment equally.
fn shares_ns(transfers: &[Transfer], node: impl Fn(RankOrLink) -> u32) -> Vec<f64> {
    let edges = |(at, transfer): (usize, &Transfer)| {
        [
            (node(transfer.link), transfer.start_ns, true, at),
            (node(transfer.link), transfer.end_ns, false, at),
        ]
    };
    let mut edges: Vec<_> = transfers.iter().enumerate().flat_map(edges).collect();
    edges.sort_unstable();
    // A clock that runs slower the more transfers are under way.
    let (mut shared_clock_ns, mut under_way, mut last_ns) = (0.0, 0u32, 0);
    let mut shares_ns = vec![0.0; transfers.len()];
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
