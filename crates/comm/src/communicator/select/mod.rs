//! Chooses what an operation's options leave open: by a tuner's rules, else by NCCL's old thresholds if they are
//! set, else by the cost model. All ranks work from the same figures, so they choose alike without talking.

mod one_device;
mod policy;
mod setup;
#[cfg(test)]
mod tests;
mod thresholds;

use std::collections::BTreeMap;

use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_core::settings::is_tunable;
use collbench_core::{Error, Result};
use collbench_schedule::msccl::MscclFile;
use collbench_topology::{Channels, Cluster, Model};

use one_device::{JobSize, Rates};
use policy::Policy;
pub use setup::Outline;

use collbench_core::collective::limits::MIN_THREADS;

use super::{Choice, Options};
use thresholds::USUAL_THREADS;

/// All-pairs connections grow with the square of this.
const MAX_DIRECT_RANKS: u32 = 16;
/// The order that settles ties, which is NCCL's.
const ALGORITHMS: [Algorithm; 6] = [
    Algorithm::Tree,
    Algorithm::Ring,
    Algorithm::Pat,
    Algorithm::Direct,
    Algorithm::CollNetDirect,
    Algorithm::CollNetChain,
];

pub struct Selector {
    policy: Policy,
    cost_model: CostModel,
    job_size: JobSize,
    has_ll128: bool,
    /// The rings and trees within the settings' bounds on the count, and those for a count that a caller gives.
    bounded: Channels,
    unbounded: Channels,
    /// The most channels that a tuner's rule and an MSCCL file may have.
    most_channels: u32,
    most_file_channels: u32,
    /// Whether a setting has changed the count.
    is_bounded: bool,
    /// Whether the count is that of a topology's search.
    is_searched: bool,
    pub outline: Outline,
    /// The topology's net for each of this rank's channels, when it sends and when it receives.
    pub nics: Option<[Vec<String>; 2]>,
}

/// Which cost model holds.
enum CostModel {
    Gpus(Box<Cluster>),
    OneDevice(&'static Rates),
}

/// A group's calls of one collective.
#[derive(Clone, Copy)]
pub struct CallTotals {
    pub collective: Collective,
    /// The sum of their larger buffers.
    pub bytes: u64,
    pub calls: u32,
    pub in_place: bool,
    /// Whether peers could address their buffers.
    pub zero_copy: bool,
}

#[derive(Debug)]
pub struct Selection {
    pub algorithms: BTreeMap<Collective, Algorithm>,
    pub protocol: Protocol,
    pub channels: u32,
    pub threads: Option<u32>,
    /// The settings that had a say, if any did.
    pub notes: Vec<String>,
}

/// A way to run a collective.
type AlgoProto = (Algorithm, Protocol);

/// A way, and what its chooser adds.
struct Pick {
    way: AlgoProto,
    channels: u32,
    threads: Option<u32>,
    note: Option<String>,
}

impl CallTotals {
    /// One call of no bytes.
    pub fn empty(collective: Collective) -> Self {
        Self { collective, bytes: 0, calls: 1, in_place: false, zero_copy: false }
    }
}

impl Selection {
    /// An MSCCL file has its own protocol and channels.
    pub fn of_file(file: &MscclFile, options: &Options) -> Self {
        Self {
            algorithms: BTreeMap::new(),
            protocol: options.protocol.unwrap_or(file.protocol()),
            channels: options.channels.unwrap_or(file.channels()),
            threads: options.threads,
            notes: Vec::new(),
        }
    }
}

impl Selector {
    /// The rings and trees that an operation runs on.
    pub fn channels(&self, options: &Options) -> &Channels {
        if options.channels.is_some() { &self.unbounded } else { &self.bounded }
    }

    /// Whether the settings and the options let `auto` take a file.
    pub fn admits(&self, file: &MscclFile, options: &Options) -> bool {
        let open = self.policy.restriction(file.collective());
        open.allows_msccl()
            && (options.protocol.is_some() || open.on_protocol(file.protocol()) != Some(false))
            && file.channels() <= options.channels.unwrap_or(self.most_file_channels)
    }

    /// A launch has one protocol and one set of channels, which its largest collective decides.
    pub fn select(&self, all_totals: &[CallTotals], options: &Options) -> Result<Selection> {
        let nothing = CallTotals::empty(Collective::SendRecv);
        let largest = all_totals.iter().max_by_key(|totals| totals.bytes).unwrap_or(&nothing);
        let is_open = |&protocol: &Protocol| {
            let allows = |totals: &CallTotals| {
                self.policy.restriction(totals.collective).on_protocol(protocol) != Some(false)
            };
            all_totals.iter().all(allows) && (protocol != Protocol::Ll128 || self.has_ll128)
        };
        let protocols = options
            .protocol
            .map_or_else(|| Protocol::ALL.iter().copied().filter(is_open).collect(), |given| vec![given]);
        let Pick { way: (_, protocol), channels, threads, note } = self.pick(largest, &protocols, options)?;
        let algorithm =
            |totals: &CallTotals| Ok((totals.collective, self.pick(totals, &[protocol], options)?.way.0));

        let is_forced = !matches!(options.algorithm, Choice::Auto(_));
        let Outline { channels: count, why, .. } = &self.outline;
        let bound =
            (self.is_bounded && options.channels.is_none()).then(|| format!("up to {count} channels: {why}"));
        Ok(Selection {
            algorithms: all_totals.iter().map(algorithm).collect::<Result<_>>()?,
            protocol,
            channels: options.channels.filter(|_| is_forced).unwrap_or(channels),
            threads: options.threads.or(threads),
            notes: note.into_iter().chain(bound).collect(),
        })
    }

    fn pick(&self, totals: &CallTotals, protocols: &[Protocol], options: &Options) -> Result<Pick> {
        let ways = self.ways(totals.collective, protocols, options)?;
        let count = options.channels.unwrap_or(self.outline.channels);
        let is_all_given =
            ways.len() == 1 && options.channels.is_some() && !matches!(options.algorithm, Choice::Auto(_));
        let by_settings = || {
            self.by_tuner(totals, &ways, options)
                .or_else(|| self.by_thresholds(totals, &ways, count, options))
        };
        Ok((!is_all_given)
            .then(by_settings)
            .flatten()
            .unwrap_or_else(|| self.by_model(totals, &ways, self.useful_channels(totals, options))))
    }

    fn useful_channels(&self, totals: &CallTotals, options: &Options) -> u32 {
        let count = self.outline.channels;
        options.channels.unwrap_or(if self.is_searched {
            count
        } else {
            self.job_size.channels(totals.bytes, count)
        })
    }

    /// There is one at least.
    fn ways(
        &self,
        collective: Collective,
        protocols: &[Protocol],
        options: &Options,
    ) -> Result<Vec<AlgoProto>> {
        let algorithms = match options.algorithm {
            Choice::BuiltIn(given) => {
                let refusal = given.refusal(collective, options.protocol, self.job_size.nodes);
                refusal.map_or(Ok(vec![given]), |reason| Err(Error::Unsupported(reason)))?
            }
            _ => ALGORITHMS
                .into_iter()
                .filter(|&each| self.policy.restriction(collective).allows_algorithm(each))
                .collect(),
        };
        let ways = algorithms
            .into_iter()
            .flat_map(|algorithm| protocols.iter().map(move |&protocol| (algorithm, protocol)));
        let runs = |&(algorithm, protocol): &AlgoProto| {
            algorithm.refusal(collective, Some(protocol), self.job_size.nodes).is_none()
        };
        let ways = Vec::from_iter(ways.filter(runs));
        match (ways.is_empty(), collective) {
            (false, _) => Ok(ways),
            (true, Collective::Custom) => {
                Err(Error::Unsupported("only an MSCCL file can run a custom collective".into()))
            }
            (true, _) => Err(Error::Unsupported(format!(
                "NCCL_ALGO and NCCL_PROTO leave no way to run {collective} here"
            ))),
        }
    }

    fn by_tuner(&self, totals: &CallTotals, ways: &[AlgoProto], options: &Options) -> Option<Pick> {
        self.policy.rules(totals, self.job_size).find_map(|(rule, place)| {
            let way = Some((rule.algorithm, rule.protocol)).filter(|way| ways.contains(way))?;
            let own = || self.by_model(totals, &[way], self.useful_channels(totals, options)).channels;
            let most = options.channels.unwrap_or(self.most_channels);
            let channels = rule.channels.map_or_else(own, |asked| asked.min(most));
            Some(Pick { way, channels, threads: None, note: Some(format!("chosen by {place}")) })
        })
    }

    /// The rule dates from when rings were all that there was.
    fn by_thresholds(
        &self,
        totals: &CallTotals,
        ways: &[AlgoProto],
        count: u32,
        options: &Options,
    ) -> Option<Pick> {
        let rule = self.policy.thresholds.filter(|_| is_tunable(totals.collective))?;
        let given = rule.resources(
            totals.bytes,
            self.job_size.ranks,
            options.threads.unwrap_or(USUAL_THREADS),
            count,
        );
        let ways = Vec::from_iter(ways.iter().copied().filter(|&(_, protocol)| protocol == given.protocol));
        let ring = ways.iter().copied().find(|&(algorithm, _)| algorithm == Algorithm::Ring);
        Some(Pick {
            way: ring.or_else(|| (!ways.is_empty()).then(|| self.by_model(totals, &ways, count).way))?,
            channels: given.rings,
            threads: Some(given.threads.max(MIN_THREADS)),
            note: Some("chosen by the rule of NCCL_LL_THRESHOLD and NCCL_THREAD_THRESHOLD".into()),
        })
    }

    fn by_model(&self, totals: &CallTotals, ways: &[AlgoProto], count: u32) -> Pick {
        let costed = ways.iter().map(|&way| {
            (self.is_last_resort(way.0), self.cost_model.cost(self.job_size, totals, way, count), way)
        });
        let best =
            costed.min_by(|first, second| first.0.cmp(&second.0).then(first.1.0.total_cmp(&second.1.0)));
        let (_, (_, channels), way) = best.expect("there is a way");
        Pick { way, channels, threads: None, note: None }
    }

    /// The software switch is for study, and all pairs are too many connections beyond a moderate size. NCCL's model
    /// cannot cost them between nodes.
    fn is_last_resort(&self, algorithm: Algorithm) -> bool {
        let JobSize { ranks, nodes, .. } = self.job_size;
        let is_uncosted = nodes > 1 && matches!(self.cost_model, CostModel::Gpus(_));
        algorithm.uses_switch() || algorithm == Algorithm::Direct && (is_uncosted || ranks > MAX_DIRECT_RANKS)
    }
}

impl CostModel {
    /// The time in µs, and how many of `count` channels to use.
    fn cost(
        &self,
        job_size: JobSize,
        totals: &CallTotals,
        (algorithm, protocol): AlgoProto,
        count: u32,
    ) -> (f32, u32) {
        match self {
            Self::OneDevice(rates) => (rates.time_us(job_size, totals, algorithm, protocol, count), count),
            Self::Gpus(cluster) => {
                let model = Model::bare(cluster, totals.collective);
                // What NCCL's model leaves out is never preferred to a ring, but it takes the ring's protocol.
                let (own, ring) = (model.cost(algorithm, protocol), model.cost(Algorithm::Ring, protocol));
                let cost = own.or(ring).expect("rings have a cost");
                let handicap = if own.is_some() { 1.0 } else { 2.0 };
                (handicap * model.time_us(&cost, totals.bytes), model.channels(&cost, totals.bytes, count))
            }
        }
    }
}
