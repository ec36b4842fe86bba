//! The cost model for ranks that share a GPU or the host, where memory sets the pace and no link does.
//!
//! A time is a fixed cost, the hops that follow each other, and the longest of three transfers: through a rank's
//! channels, through the memory that all ranks share, and through a node's sockets.

use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_schedule::algorithm::{MIN_BYPASS_BYTES, is_one_shot};

use super::CallTotals;

/// Arrays hold the figures for LL, LL128 and Simple.
pub struct Rates {
    fixed_us: [f32; 3],
    hop_us: [f32; 3],
    /// What each further peer adds to a hop.
    peer_us: [f32; 3],
    /// The reads and writes of one channel, and of the whole device.
    channel_gb_s: [f32; 3],
    device_gb_s: [f32; 3],
    /// A message through two proxies and a socket.
    socket_us: [f32; 3],
    socket_gb_s: [f32; 3],
}

/// A least-squares fit of the logarithm of time, to sweeps of 2 and 8 ranks on an H200. The sockets' figures are from
/// 2 and 3 virtual nodes there. Flags gain nothing over a proxy, and LL's are slow to cross PCIe.
pub const SHARED_GPU: Rates = Rates {
    fixed_us: [2.22, 2.24, 0.73],
    hop_us: [0.78, 1.06, 2.4],
    peer_us: [0.69, 0.79, 0.36],
    channel_gb_s: [78.0, 57.0, 91.0],
    device_gb_s: [3730.0, 3520.0, 5140.0],
    socket_us: [40.0, 38.0, 30.0],
    socket_gb_s: [0.9, 2.1, 2.2],
};

/// Rough figures. A rank's channels share one thread, and the host needs no fence, so flags gain it nothing.
pub const HOST: Rates = Rates {
    fixed_us: [10.0, 10.0, 5.0],
    hop_us: [2.0; 3],
    peer_us: [0.5, 0.5, 0.2],
    channel_gb_s: [f32::MAX; 3],
    device_gb_s: [4.0, 8.0, 20.0],
    socket_us: [25.0; 3],
    socket_gb_s: [1.2; 3],
};

/// One proxy thread sets the pace between nodes, and more channels only give it more messages. Each gets this much.
const SOCKET_CHANNEL_BYTES: u64 = 4 << 20;
/// A proxy handles this many short messages in the time that one takes to cross.
const MESSAGES_PER_CROSSING: f32 = 12.0;

/// How ranks lie on nodes and devices.
#[derive(Clone, Copy)]
pub struct JobSize {
    pub ranks: u32,
    pub nodes: u32,
    /// The most ranks on one device.
    pub sharing: u32,
}

/// What the busiest rank does. Amounts are multiples of the larger buffer.
#[derive(Default)]
struct Work {
    hops: f32,
    peers: f32,
    /// Sent through FIFOs. As much is received.
    sent: f32,
    /// Read from and written to buffers.
    touched: f32,
    /// The hops between nodes, and what leaves a node.
    crossings: f32,
    exported: f32,
}

impl Rates {
    pub fn time_us(
        &self,
        job_size: JobSize,
        totals: &CallTotals,
        algorithm: Algorithm,
        protocol: Protocol,
        channels: u32,
    ) -> f32 {
        let (work, index) = (job_size.work(totals, algorithm, protocol, channels), protocol as usize);
        let (payload, wire) = protocol.frame();
        let (kilobytes, padding) = (totals.bytes as f32 / 1000.0, wire as f32 / payload as f32);
        let traffic = kilobytes * (work.touched + 2.0 * work.sent * padding);
        let transfers_us = [
            traffic / channels as f32 / self.channel_gb_s[index],
            traffic * job_size.sharing as f32 / self.device_gb_s[index],
            kilobytes * work.exported * padding / self.socket_gb_s[index],
        ];
        let hops_us = work.hops * (self.hop_us[index] + work.peers * self.peer_us[index])
            + work.crossings * self.socket_us[index];
        self.fixed_us[index] + hops_us + transfers_us.into_iter().fold(0.0, f32::max)
    }
}

impl JobSize {
    /// How many of `count` channels are worth using.
    pub fn channels(self, bytes: u64, count: u32) -> u32 {
        if self.nodes > 1 {
            bytes.div_ceil(SOCKET_CHANNEL_BYTES).clamp(1, count.into()) as u32
        } else {
            count
        }
    }

    fn work(self, totals: &CallTotals, algorithm: Algorithm, protocol: Protocol, channels: u32) -> Work {
        let (ranks, nodes, local) =
            (self.ranks as f32, self.nodes as f32, self.ranks.div_ceil(self.nodes) as f32);
        let levels = |count: u32| count.next_power_of_two().ilog2() as f32;
        let between_nodes = |value: f32| if self.nodes > 1 { value } else { 0.0 };
        let others = (ranks - 1.0) / ranks;
        let (laps, sent, touched) = match totals.collective {
            Collective::AllReduce => (2.0, 2.0 * others, 2.0),
            Collective::AllGather | Collective::ReduceScatter => (1.0, others, 1.0 + 1.0 / ranks),
            Collective::Broadcast | Collective::Reduce => (1.0, 1.0, 1.0),
            Collective::SendRecv => (1.0, 1.0, 2.0),
            _ => (1.0, others, 2.0),
        };
        let usual = Work { sent, touched, ..Work::default() };
        // Each of a node's ranks sends its own share to each rank outside.
        let all_pairs_exported = local * laps * (ranks - local) / ranks;
        match algorithm {
            Algorithm::Ring => Work {
                hops: self.ring_hops(totals, protocol, laps),
                crossings: between_nodes(laps * nodes.min(ranks - 1.0)),
                exported: between_nodes(sent),
                ..usual
            },
            Algorithm::Tree | Algorithm::CollNetChain | Algorithm::CollNetDirect => Work {
                hops: 2.0 * (local - 1.0 + levels(self.nodes)),
                sent: if self.ranks > 2 { 2.0 } else { 1.0 },
                crossings: 2.0 * levels(self.nodes),
                // Over both trees a node sends up once and down once, unless it has only one neighbour.
                exported: (nodes - 1.0).min(2.0),
                ..usual
            },
            Algorithm::Nvls | Algorithm::NvlsTree => unreachable!("only NCCL has {algorithm}"),
            Algorithm::Pat => Work {
                hops: levels(self.ranks),
                peers: (ranks - 1.0) / levels(self.ranks).max(1.0) - 1.0,
                touched: touched + 2.0 * others,
                crossings: between_nodes(levels(self.ranks)),
                exported: all_pairs_exported,
                ..usual
            },
            Algorithm::Direct => {
                let work = Work {
                    hops: laps,
                    peers: if totals.collective == Collective::SendRecv { 0.0 } else { ranks - 2.0 },
                    crossings: between_nodes(laps * (1.0 + local * (ranks - local) / MESSAGES_PER_CROSSING)),
                    exported: all_pairs_exported,
                    ..usual
                };
                self.direct(totals, protocol, channels, work)
            }
        }
    }

    fn ring_hops(self, totals: &CallTotals, protocol: Protocol, laps: f32) -> f32 {
        let (collective, links) = (totals.collective, self.ranks as f32 - 1.0);
        let needs_handshake = totals.zero_copy
            && protocol == Protocol::Simple
            && !collective.reduces()
            && totals.bytes / collective.most_blocks(self.ranks) >= MIN_BYPASS_BYTES;
        // Nothing comes back to a root, so operations that follow each other overlap on the way.
        let hops = if collective.has_root() { 1.0 + (links - 1.0) / 3.0 } else { laps * links };
        hops + f32::from(needs_handshake)
    }

    /// Turns the work of all pairs through FIFOs into that of the form that would run.
    fn direct(self, totals: &CallTotals, protocol: Protocol, channels: u32, mut work: Work) -> Work {
        let ranks = self.ranks as f32;
        let zero_copy = totals.zero_copy && protocol == Protocol::Simple && self.nodes == 1;
        if totals.collective == Collective::AllReduce
            && is_one_shot(totals.bytes, self.ranks, channels, zero_copy, totals.in_place)
        {
            (work.hops, work.crossings) = (1.0, work.crossings / 2.0);
            (work.sent, work.exported) = (ranks - 1.0, work.exported * ranks / 2.0);
            work.touched += if zero_copy { ranks - 1.0 } else { 0.0 };
        }
        // A barrier before and one after take the place of the messages.
        if zero_copy { Work { hops: 2.0, sent: 0.0, ..work } } else { work }
    }
}
