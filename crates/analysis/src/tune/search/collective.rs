//! The search for one collective under one split: what has been measured, and which candidates are still worth measuring.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::Result;
use collbench_core::collective::{AlgorithmId, Collective};
use collbench_run::{Row, Split, Status};

use super::sizes::between;
use super::{Bench, Probe};
use crate::tune::evidence::outliers_among;
use crate::tune::setting::Candidate;
use crate::tune::{AdvisedRule, Shape};

/// Every pair is first measured at sizes this far apart.
const SURVEY_RATIO: u64 = 8;
/// A pair that is this far behind will not catch up, once its time grows at least this share as fast as the size.
/// Until then it is paying for latency, and may still have the best bandwidth.
const HOPELESS: f64 = 1.5;
const BANDWIDTH_BOUND: f64 = 0.5;
/// A pair is measured at a size if it is expected this close to the best, or was this close at a neighbour.
const PROMISING: f64 = 1.3;
const CLOSE: f64 = 1.15;
/// Beyond the tolerance, what noise may add to a count's time without ending the search for fewer.
pub const SLACK: f64 = 0.05;
const LEADER_REPEATS: usize = 2;

pub struct CollectiveSearch {
    pub collective: Collective,
    pub split: Split,
    /// The sizes to search, rising.
    pub grid: Vec<u64>,
    /// Without channels. The engine's own choice stands in if it has no pairs to choose from.
    pairs: Vec<Candidate>,
    /// From the most.
    counts: Vec<u32>,
    sizes: BTreeMap<u64, SizeResults>,
    pub rows: Vec<Row>,
    /// What has been measured a second time.
    repeated: BTreeSet<(u64, Candidate)>,
}

#[derive(Default)]
struct SizeResults {
    /// What the size came to, once rounded.
    bytes: u64,
    /// `None` for a candidate that gave no time.
    results: BTreeMap<Candidate, Option<Timed>>,
}

#[derive(Clone, Copy)]
struct Timed {
    time_us: f64,
    channels: Option<u32>,
}

impl CollectiveSearch {
    /// `candidates` are those of the collective that can run at some size.
    pub fn new(
        (split, collective): (Split, Collective),
        grid: Vec<u64>,
        candidates: &BTreeSet<Candidate>,
        budget: Option<u32>,
    ) -> Self {
        let forced = candidates.iter().filter(|candidate| !candidate.algorithm.is_auto());
        let mut pairs = Vec::from_iter(BTreeSet::from_iter(
            forced.map(|candidate| Candidate { channels: None, ..candidate.clone() }),
        ));
        pairs.extend(pairs.is_empty().then_some(Candidate::DEFAULTS));
        let counts = candidates
            .iter()
            .filter_map(|candidate| candidate.channels)
            .filter(|&count| count <= budget.unwrap_or(count));
        let counts = BTreeSet::from_iter(counts).into_iter().rev().collect();
        let (sizes, rows, repeated) = Default::default();
        Self { collective, split, grid, pairs, counts, sizes, rows, repeated }
    }

    pub fn has_pairs(&self) -> bool {
        self.pairs != [Candidate::DEFAULTS]
    }

    pub fn cells(&self) -> usize {
        self.sizes.values().map(|at| at.results.len()).sum()
    }

    /// That of its communicators. Rows that did not run count hosts, of which NCCL may make fewer nodes.
    pub fn shape(&self) -> Option<Shape> {
        self.rows.iter().map(Shape::of).min()
    }

    pub fn sizes_measured(&self) -> BTreeSet<u64> {
        self.sizes.keys().copied().collect()
    }

    /// The most channels that the defaults were seen to use.
    pub fn own_channels(&self) -> Option<u32> {
        self.sizes.keys().filter_map(|&size| self.result(size, &Candidate::DEFAULTS)?.channels).max()
    }

    pub fn count_below(&self, count: Option<u32>) -> Option<u32> {
        self.counts.iter().copied().find(|&lower| count.is_none_or(|count| lower < count))
    }

    /// The lowest count to ask for that allows this many channels.
    pub fn count_for(&self, channels: u32) -> Option<u32> {
        self.counts.iter().copied().rfind(|&count| count >= channels)
    }

    /// Every pair on the most channels at a few sizes, from the smallest, until it is hopeless. Then the grid's other
    /// sizes, for the pairs that might win there.
    pub fn survey(&mut self, bench: &mut impl Bench) -> Result<()> {
        let (mut remaining, mut last) = (self.pairs.clone(), None);
        for size in self.grid.clone() {
            if last.is_some_and(|last: u64| size < last.saturating_mul(SURVEY_RATIO))
                && self.grid.last() != Some(&size)
            {
                continue;
            }
            self.measure_on_most(size, &remaining, bench)?;
            self.measure_outliers_again(bench)?;
            remaining.retain(|pair| last.is_none_or(|last| !self.is_hopeless(pair, last, size)));
            last = Some(size);
        }
        for size in self.grid.clone() {
            if !self.sizes.contains_key(&size) {
                self.measure_on_most(size, &self.promising(size), bench)?;
            }
        }
        self.measure_outliers_again(bench)
    }

    /// Every pair at one size, unless sizes close on either side have shown which might win.
    pub fn survey_size(&mut self, size: u64, bench: &mut impl Bench) -> Result<()> {
        let sides = self.sizes.range(..size).next_back().zip(self.sizes.range(size..).next());
        let is_enclosed =
            sides.is_some_and(|((&low, _), (&high, _))| high <= low.saturating_mul(SURVEY_RATIO));
        let pairs = if is_enclosed { self.promising(size) } else { self.pairs.clone() };
        self.measure_on_most(size, &pairs, bench)
    }

    /// Judged by two sizes. A pair that ran at neither cannot run.
    fn is_hopeless(&self, pair: &Candidate, smaller: u64, larger: u64) -> bool {
        match [smaller, larger].map(|size| self.pair_best_us(size, pair, u32::MAX)) {
            [Some(before_us), Some(now_us)] => {
                let is_bound = now_us / before_us >= BANDWIDTH_BOUND * larger as f64 / smaller as f64;
                is_bound && self.behind(larger, pair) >= Some(HOPELESS)
            }
            times => times == [None, None],
        }
    }

    /// The pairs that might win at a size, going by those measured on either side.
    fn promising(&self, size: u64) -> Vec<Candidate> {
        let expected: Vec<_> = self.pairs.iter().map(|pair| self.expected_us(size, pair)).collect();
        let best_us = expected.iter().flatten().copied().fold(f64::INFINITY, f64::min);
        let neighbours = [self.sizes.range(..size).next_back(), self.sizes.range(size..).next()];
        let is_promising = |(pair, expected): &(&Candidate, &Option<f64>)| {
            let was_close =
                |(&size, _): (&u64, _)| self.behind(size, pair).is_some_and(|behind| behind <= CLOSE);
            expected.is_some_and(|time_us| time_us <= PROMISING * best_us)
                || neighbours.into_iter().flatten().any(was_close)
        };
        self.pairs.iter().zip(&expected).filter(is_promising).map(|(pair, _)| pair.clone()).collect()
    }

    /// At each size, fewer channels for the leading pairs, until that is clearly slower.
    pub fn lower_channels(&mut self, slack: f64, bench: &mut impl Bench) -> Result<()> {
        let (Some(&most), mut needed) = (self.counts.first(), None) else { return Ok(()) };
        for size in self.grid.clone().into_iter().rev() {
            let mut count = most;
            // If the count that the largest size needs is as fast as the most, those between hold no surprise.
            if let Some(needed) = needed {
                self.measure(size, self.leaders_lacking(size, most, needed, PROMISING), bench)?;
                let times = self.time_on(size, needed).zip(self.time_on(size, most));
                let is_level = times.is_some_and(|(a, b)| a.max(b) <= (1.0 + slack) * a.min(b));
                count = if is_level { needed } else { most };
            }
            while let Some(lower) = self.count_below(Some(count)) {
                let reach = if count == most { PROMISING } else { CLOSE };
                self.measure(size, self.leaders_lacking(size, count, lower, reach), bench)?;
                // Each count costs NCCL a communicator. Far below the job's limit, only a gain is worth one.
                let is_level = self
                    .time_on(size, count)
                    .is_some_and(|above| self.best_us(size, lower) >= Some(above / (1.0 + slack)));
                if !self.keeps_up(size, lower, slack) || is_level && Some(lower) < needed {
                    break;
                }
                count = lower;
            }
            needed.get_or_insert(count);
        }
        Ok(())
    }

    /// The lowest count that is within `slack` of the best at every size.
    pub fn fewest_channels(&self, slack: f64) -> Option<u32> {
        let keeps_up = |&count: &u32| {
            let timed = self.grid.iter().filter(|&&size| self.best_us(size, u32::MAX).is_some());
            timed.into_iter().all(|&size| self.keeps_up(size, count, slack))
        };
        self.counts.iter().copied().rfind(keeps_up)
    }

    /// Gives every size a time under a limit, for the engine's own choice and for the leading pairs.
    pub fn complete(&mut self, limit: u32, bench: &mut impl Bench) -> Result<()> {
        let sizes = if self.counts.contains(&limit) { self.grid.clone() } else { Vec::new() };
        for size in sizes {
            let above = self
                .counts
                .iter()
                .copied()
                .rfind(|&count| count >= limit && self.best_us(size, count).is_some());
            let mut candidates =
                above.map_or(Vec::new(), |above| self.leaders_lacking(size, above, limit, CLOSE));
            candidates.push(Candidate::DEFAULTS.on(limit));
            self.measure(size, candidates, bench)?;
        }
        Ok(())
    }

    pub fn split_crossover(
        &mut self,
        lower: &AdvisedRule,
        upper: &AdvisedRule,
        bench: &mut impl Bench,
    ) -> Result<()> {
        let below = self.sizes.iter().rfind(|(_, at)| at.bytes <= lower.max_bytes);
        let above = self.sizes.iter().find(|(_, at)| at.bytes >= upper.min_bytes);
        let Some(size) =
            below.zip(above).and_then(|((&low, _), (&high, _))| between(low, high.max(low), 0.5))
        else {
            return Ok(());
        };
        let candidates = [lower, upper].into_iter().filter_map(|rule| self.candidate_for(rule)).collect();
        self.measure(size, candidates, bench)
    }

    /// The candidate that a rule was written from: its pair, under the lowest count that allowed its channels.
    fn candidate_for(&self, rule: &AdvisedRule) -> Option<Candidate> {
        if !rule.is_forced() && rule.channels == 0 {
            return Some(Candidate::DEFAULTS);
        }
        let is_source = |candidate: &&Candidate| {
            candidate.algorithm == rule.pair.map_or(AlgorithmId::Auto, |pair| pair.0.into())
                && candidate.protocol.is_none_or(|protocol| rule.pair.is_some_and(|pair| pair.1 == protocol))
                && candidate.channels >= Some(rule.channels)
        };
        let measured = self.sizes.values().flat_map(|at| at.results.keys());
        measured.filter(is_source).min_by_key(|candidate| candidate.channels).cloned()
    }

    /// The engine may refuse a count only when a size first fills it. The next lower one then takes its place.
    fn measure_on_most(&mut self, size: u64, pairs: &[Candidate], bench: &mut impl Bench) -> Result<()> {
        for count in self.counts.clone() {
            let candidates = pairs.iter().map(|pair| pair.on(count)).chain([Candidate::DEFAULTS]);
            self.measure(size, candidates.collect(), bench)?;
            if self.best_us(size, count).is_some() || self.sizes[&size].bytes == 0 {
                return Ok(());
            }
        }
        self.measure(size, vec![Candidate::DEFAULTS], bench)
    }

    /// Measures once more each lone row that the sizes next to it contradict. The new row bears it out or replaces it.
    pub fn measure_outliers_again(&mut self, bench: &mut impl Bench) -> Result<()> {
        let mut again = BTreeMap::<u64, Vec<Candidate>>::new();
        for outlier in outliers_among(&Vec::from_iter(&self.rows)) {
            let (cell, candidate) = (&outlier.row.cell, Candidate::of(&outlier.row.cell));
            // Sizes are rounded down, to whole elements.
            let mut above =
                self.sizes.range(cell.bytes..).filter(|(_, at)| at.results.contains_key(&candidate));
            if let Some((&size, _)) =
                above.next().filter(|&(&size, _)| self.repeated.insert((size, candidate.clone())))
            {
                again.entry(size).or_default().push(candidate);
            }
        }
        again.into_iter().try_for_each(|(size, candidates)| self.probe(size, candidates, bench))
    }

    /// Measures the defaults and the fastest candidate again, at each size where that one leads by more than `lead`.
    pub fn measure_leaders_again(&mut self, lead: f64, bench: &mut impl Bench) -> Result<()> {
        let contest = |(&size, at): (&u64, &SizeResults)| {
            let timed =
                at.results.iter().filter_map(|(candidate, timed)| Some((candidate, (*timed)?.time_us)));
            let (leader, time_us) = timed.min_by(|a, b| a.1.total_cmp(&b.1))?;
            let leads = self.result(size, &Candidate::DEFAULTS)?.time_us > (1.0 + lead) * time_us;
            leads.then(|| (size, vec![leader.clone(), Candidate::DEFAULTS]))
        };
        let contests = Vec::from_iter(self.sizes.iter().filter_map(contest));
        let mut repeats = std::iter::repeat_n(contests, LEADER_REPEATS).flatten();
        repeats.try_for_each(|(size, candidates)| self.probe(size, candidates, bench))
    }

    /// Measures the candidates that have not been measured at this size, nor gone wrong at any. The defaults are measured
    /// whatever they did elsewhere, since every gain rests on them.
    fn measure(&mut self, size: u64, mut candidates: Vec<Candidate>, bench: &mut impl Bench) -> Result<()> {
        let faulty = self.rows.iter().filter(|row| row.is_fault());
        let faulty: Vec<_> =
            faulty.map(|row| (Candidate::of(&row.cell), row.status == Status::Wrong)).collect();
        let at = self.sizes.entry(size).or_default();
        candidates.retain(|candidate| {
            let is_barred = |(bad, is_wrong): &(Candidate, bool)| {
                bad == candidate || *is_wrong && !bad.algorithm.is_auto() && bad.on(0) == candidate.on(0)
            };
            !at.results.contains_key(candidate)
                && (*candidate == Candidate::DEFAULTS || !faulty.iter().any(is_barred))
        });
        if candidates.is_empty() { Ok(()) } else { self.probe(size, candidates, bench) }
    }

    fn probe(&mut self, size: u64, candidates: Vec<Candidate>, bench: &mut impl Bench) -> Result<()> {
        let probe = Probe { collective: self.collective, split: self.split, size, candidates };
        let rows = bench.measure(&probe)?;
        let at = self.sizes.entry(size).or_default();
        at.bytes = rows.iter().map(|row| row.cell.bytes).fold(at.bytes, u64::max);
        for candidate in probe.candidates {
            let timed = timed(rows.iter().filter(|row| Candidate::of(&row.cell) == candidate));
            at.results.insert(candidate, timed);
        }
        self.rows.extend(rows);
        Ok(())
    }

    fn result(&self, size: u64, candidate: &Candidate) -> Option<Timed> {
        *self.sizes.get(&size)?.results.get(candidate)?
    }

    /// A pair's time under a count: measured there, or under a higher count that this size did not fill.
    fn time_us(&self, size: u64, pair: &Candidate, count: u32) -> Option<f64> {
        let same = |&asked: &u32| {
            let timed = self.result(size, &pair.on(asked))?;
            (asked == count || timed.channels.is_some_and(|used| used <= count)).then_some(timed.time_us)
        };
        self.counts.iter().rev().filter(|&&asked| asked >= count).find_map(same)
    }

    /// A pair's best time under any count up to `most`.
    fn pair_best_us(&self, size: u64, pair: &Candidate, most: u32) -> Option<f64> {
        let counts = self.counts.iter().filter(|&&count| count <= most);
        counts.filter_map(|&count| self.time_us(size, pair, count)).reduce(f64::min)
    }

    fn best_us(&self, size: u64, most: u32) -> Option<f64> {
        self.pairs.iter().filter_map(|pair| self.pair_best_us(size, pair, most)).reduce(f64::min)
    }

    /// The best time under exactly this count.
    fn time_on(&self, size: u64, count: u32) -> Option<f64> {
        self.pairs.iter().filter_map(|pair| self.time_us(size, pair, count)).reduce(f64::min)
    }

    /// A pair's time over the best.
    fn behind(&self, size: u64, pair: &Candidate) -> Option<f64> {
        Some(self.pair_best_us(size, pair, u32::MAX)? / self.best_us(size, u32::MAX)?)
    }

    fn keeps_up(&self, size: u64, count: u32, slack: f64) -> bool {
        let times = self.best_us(size, count).zip(self.best_us(size, u32::MAX));
        times.is_some_and(|(time_us, best_us)| time_us <= (1.0 + slack) * best_us)
    }

    /// The pairs within `reach` of the best under one count, and have no time under another.
    fn leaders_lacking(&self, size: u64, known: u32, wanted: u32, reach: f64) -> Vec<Candidate> {
        let best_us = self.best_us(size, known).unwrap_or(0.0);
        let leads = |pair: &&Candidate| {
            self.pair_best_us(size, pair, known).is_some_and(|time_us| time_us <= reach * best_us)
        };
        let lacking =
            self.pairs.iter().filter(leads).filter(|pair| self.time_us(size, pair, wanted).is_none());
        lacking.map(|pair| pair.on(wanted)).collect()
    }

    /// A pair's time on the straight line between its nearest times on either side.
    fn expected_us(&self, size: u64, pair: &Candidate) -> Option<f64> {
        let point = |(&size, _): (&u64, _)| Some((size as f64, self.pair_best_us(size, pair, u32::MAX)?));
        let (low, low_us) = self.sizes.range(..size).rev().find_map(point)?;
        let (high, high_us) = self.sizes.range(size..).find_map(point)?;
        Some(low_us + (high_us - low_us) * (size as f64 - low) / (high - low))
    }
}

/// The geometric mean over a candidate's data types, placements and so on. One that went wrong has no time.
fn timed<'a>(rows: impl Iterator<Item = &'a Row>) -> Option<Timed> {
    let ran: Vec<&Row> = rows.filter(|row| row.status != Status::Skipped).collect();
    let logs = ran.iter().map(|row| Some(row.cost()?.median_us.ln())).sum::<Option<f64>>()?;
    let channels = ran.iter().map(|row| row.used.channels).max()?;
    Some(Timed { time_us: (logs / ran.len() as f64).exp(), channels })
}
