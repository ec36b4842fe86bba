//! How many channels a communicator gets from those that were searched, and why.

use collbench_core::Result;
use collbench_core::settings::{self, Settings};

use super::machine::Dialect;
use super::warnings::Warnings;

/// What a final channel is a copy of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelSource {
    pub searched: usize,
    pub second_tree: bool,
}

/// What makes a count grow, apart from the settings.
#[derive(Clone, Copy, Default)]
pub struct Growth {
    /// CollNet is on, and a node has more bandwidth inside than to the network.
    pub collnet: bool,
    /// Rings between nodes are too fast for two blocks each.
    pub fast_rings: bool,
    /// RCCL's `nc`: at least this many channels for each that was searched.
    pub multiplier: usize,
}

/// A bound, and the setting or default that it comes from.
type Bound = (usize, &'static str);

pub struct Limits {
    least: Bound,
    most: Bound,
    /// The most that the library can have.
    capacity: usize,
}

impl Limits {
    pub fn new(settings: &Settings, dialect: Dialect, warnings: &mut Warnings) -> Result<Self> {
        let (least, most) = match dialect {
            Dialect::Nccl => ((0, "NCCL's minimum"), (64, "NCCL's limit")),
            Dialect::Rccl => ((2, "RCCL's default minimum"), (32, "RCCL's limit")),
        };
        let capacity = most.0;
        let mut read = |name: &'static str, refused_below: i64, floor: i64| -> Result<Option<Bound>> {
            let Some(asked) = settings.integer(name, refused_below..=i64::MAX)? else { return Ok(None) };
            let taken = asked.clamp(floor, capacity as i64);
            if taken != asked {
                warnings
                    .add(format!("{name}={asked} is outside {floor} to {capacity}, and counts as {taken}"));
            }
            Ok(Some((taken as usize, name)))
        };
        let least = read(settings::MIN_NCHANNELS, i64::MIN, 0)?
            .or(read(settings::MIN_NRINGS, i64::MIN, 0)?)
            .unwrap_or(least);
        let most = read(settings::MAX_NCHANNELS, i64::MIN, 1)?
            .or(read(settings::MAX_NRINGS, i64::MIN, 1)?)
            .unwrap_or(most);
        let (least_blocks, most_blocks) = (read(settings::MIN_CTAS, 1, 1)?, read(settings::MAX_CTAS, 1, 1)?);
        // Between the two CTAS settings alone, it is the maximum that wins.
        let least_blocks =
            least_blocks.map(|least| most_blocks.filter(|most| most.0 < least.0).unwrap_or(least));
        let least = least_blocks.filter(|blocks| blocks.0 > least.0).unwrap_or(least);
        let most = most_blocks.filter(|blocks| blocks.0 < most.0).unwrap_or(most);
        if least.0 > most.0 {
            warnings.add(format!(
                "{} ({}) is above {} ({}), and the minimum wins",
                least.1, least.0, most.1, most.0
            ));
        }
        Ok(Self { least, most, capacity })
    }

    /// The highest count that the settings allow.
    pub fn most(&self) -> usize {
        self.most.0.max(self.least.0)
    }
}

#[derive(Clone)]
pub struct Count {
    /// One for each final channel.
    pub sources: Vec<ChannelSource>,
    /// Such as "searched 12, doubled to 24, cut to 16 by NCCL_MAX_NCHANNELS".
    pub why: String,
}

impl Count {
    /// `how` says where the `searched` channels came from.
    pub fn new(searched: usize, how: String, growth: Growth, limits: &Limits) -> Self {
        let source =
            |channel: usize, second_tree| ChannelSource { searched: channel % searched, second_tree };
        let mut count = if 2 * searched <= limits.capacity {
            let sources = (0..2 * searched).map(|channel| source(channel, channel >= searched)).collect();
            Self { sources, why: format!("{how}, doubled to {}", 2 * searched) }
        } else {
            let sources = (0..searched).map(|channel| source(channel, channel >= searched / 2)).collect();
            Self { sources, why: format!("{how}, too many to double within {}", limits.capacity) }
        };
        if growth.collnet {
            count.raise((count.sources.len() * 3 / 2).min(limits.capacity), "for CollNet");
        }
        if growth.fast_rings && count.sources.len() < 16 {
            count.raise(2 * count.sources.len(), "for rings above 45 GB/s");
        }
        count.bounded(limits, growth.multiplier * searched)
    }

    /// The count of ranks that have no topology to search. `why` is the reason for starting from `channels`.
    pub fn plain(channels: usize, why: &str, limits: &Limits) -> Self {
        let sources =
            (0..channels).map(|channel| ChannelSource { searched: 0, second_tree: channel % 2 == 1 });
        Self { sources: sources.collect(), why: format!("{channels} {why}") }.bounded(limits, 0)
    }

    fn bounded(mut self, limits: &Limits, multiplied: usize) -> Self {
        let (most, maximum) = limits.most;
        self.cut(most, &format!("by {maximum}"));
        let multiplied = (most.min(multiplied), "the multiplier nc");
        let (least, name) = if multiplied.0 > limits.least.0 { multiplied } else { limits.least };
        let conflict = if least > most { format!(", which beats {maximum}") } else { String::new() };
        self.raise(least, &format!("by {name}{conflict}"));
        self
    }

    pub fn cut(&mut self, to: usize, reason: &str) {
        if to < self.sources.len() {
            self.sources.truncate(to);
            self.why += &format!(", cut to {to} {reason}");
        }
    }

    /// New channels copy the old ones in turn.
    fn raise(&mut self, to: usize, reason: &str) {
        if to > self.sources.len() {
            self.sources = self.sources.iter().copied().cycle().take(to).collect();
            self.why += &format!(", raised to {to} {reason}");
        }
    }
}
