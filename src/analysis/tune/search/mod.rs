//! Decides what `sweep --tune` measures: few of the grid's cells, some sizes between them, and then the
//! written files against the defaults.

mod confirm;
mod track;
mod trial;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use track::Track;

use super::{Options, Recommendation, Rule, from_rows};
use crate::collective::{Collective, Protocol};
use crate::error::Result;
use crate::run::{Cell, Row};

/// How often the sizes around each crossover are halved.
const REFINEMENTS: usize = 2;

/// Whatever measures for the search.
pub trait Bench {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>>;
    /// Writes the advice's files, and starts afresh both with them and without. Each of `collectives` will be
    /// asked for at no other sizes than `sizes`.
    fn apply(&mut self, advice: &Recommendation, collectives: &[Collective], sizes: &[u64]) -> Result<()>;
    /// The engine's own choice at one size, with the files or with the defaults.
    fn confirm(&mut self, collective: Collective, size: u64, with_files: bool) -> Result<Vec<Row>>;
}

/// Rivals to measure together, for every data type, placement and so on of the plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub collective: Collective,
    pub size: u64,
    pub rivals: Vec<Rival>,
}

/// The axes that tell rivals apart, as a cell has them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rival {
    pub algorithm: String,
    pub protocol: Option<Protocol>,
    pub channels: Option<u32>,
}

impl Rival {
    pub fn of(cell: &Cell) -> Self {
        Self { algorithm: cell.algorithm.clone(), protocol: cell.protocol, channels: cell.channels }
    }

    pub fn own(channels: Option<u32>) -> Self {
        Self { algorithm: super::AUTO.into(), protocol: None, channels }
    }

    fn on(&self, channels: u32) -> Self {
        Self { channels: Some(channels), ..self.clone() }
    }
}

pub struct Search<'a> {
    grid: Vec<u64>,
    tracks: Vec<Track>,
    options: &'a Options,
}

impl<'a> Search<'a> {
    /// `cells` are those of the full grid that can run, and `grid` is its sizes as they were asked for.
    pub fn new(cells: &[&Cell], grid: &[u64], options: &'a Options) -> Self {
        let collectives: BTreeSet<Collective> = cells.iter().map(|cell| cell.collective).collect();
        let track = |collective| Track::new(collective, cells, options.max_channels);
        Self { grid: grid.into(), tracks: collectives.into_iter().map(track).collect(), options }
    }

    /// The advice, once fresh processes have confirmed it. What did not hold has been withdrawn.
    pub fn run(mut self, bench: &mut impl Bench) -> Result<Recommendation> {
        for track in &mut self.tracks {
            track.scout(&self.grid, bench)?;
            track.fill_in(&self.grid, bench)?;
            track.lower_channels(&self.grid, self.options.tolerance + track::SLACK, bench)?;
        }
        self.try_limits(bench)?;
        for _ in 0..REFINEMENTS {
            self.refine(bench)?;
        }
        // Finer sizes may have moved the choice to a limit that has not been tried alone.
        self.settle_limits(bench)?;
        let mut advice = self.advice()?;
        if !advice.keeps_defaults() {
            let tuned = self.tracks.iter().map(|track| (track.collective, track.sizes_measured())).collect();
            confirm::confirm(&mut advice, &self.grid, &tuned, self.options, bench)?;
        }
        Ok(advice)
    }

    fn advice(&self) -> Result<Recommendation> {
        from_rows(&Vec::from_iter(self.tracks.iter().flat_map(|track| &track.rows)), self.options)
    }

    /// The lowest count that is within `slack` of the best everywhere: for sends and receives, and for the rest.
    fn needs(&self, slack: f64) -> [Option<u32>; 2] {
        [false, true].map(|has_pairs| {
            let alike = self.tracks.iter().filter(|track| track.has_pairs() == has_pairs);
            alike.filter_map(|track| track.fewest_channels(&self.grid, slack)).max()
        })
    }

    /// Measures the engine's own choice under each limit that the job might get.
    fn try_limits(&mut self, bench: &mut impl Bench) -> Result<()> {
        let tolerance = self.options.tolerance;
        let limits = [self.needs(tolerance), self.needs(tolerance + track::SLACK)];
        for limit in BTreeSet::from_iter(limits.into_iter().flatten().flatten()) {
            // The defaults stand for a limit that they use anyway.
            if self.tracks.iter().all(|track| track.own_channels() == Some(limit)) {
                continue;
            }
            for track in &mut self.tracks {
                if track.fewest_channels(&self.grid, tolerance + track::SLACK) <= Some(limit) {
                    track.complete(&self.grid, limit, bench)?;
                }
            }
        }
        self.settle_limits(bench)
    }

    /// Measures every size under the limits that are advised, until that no longer changes them.
    fn settle_limits(&mut self, bench: &mut impl Bench) -> Result<()> {
        loop {
            let advice = self.advice()?;
            let before: usize = self.tracks.iter().map(Track::cells).sum();
            let needs = self.needs(self.options.tolerance + track::SLACK);
            for track in &mut self.tracks {
                let limit = advice.p2p_nchannels.filter(|_| !track.has_pairs()).or(advice.max_nchannels);
                // A workload can do with a count that is far too slow at the sizes that it seldom sends.
                let may_do = |&lower: &u32| {
                    self.options.workload.is_some() || needs[usize::from(track.has_pairs())] <= Some(lower)
                };
                let lower = track.count_below(limit.or(track.own_channels())).filter(may_do);
                for limit in limit.and_then(|limit| track.count_for(limit)).into_iter().chain(lower) {
                    track.complete(&self.grid, limit, bench)?;
                }
            }
            if self.tracks.iter().map(Track::cells).sum::<usize>() == before {
                return Ok(());
            }
        }
    }

    /// Measures the two sides of each crossover halfway between the sizes that enclose it.
    fn refine(&mut self, bench: &mut impl Bench) -> Result<()> {
        let advice = self.advice()?;
        let meet = |two: &&[Rule]| {
            two[0].collective == two[1].collective && two[0].max_bytes + 1 == two[1].min_bytes
        };
        for two in advice.rules.windows(2).filter(meet) {
            if let Some(track) = self.tracks.iter_mut().find(|track| track.collective == two[0].collective) {
                track.split_crossover(&two[0], &two[1], bench)?;
            }
        }
        Ok(())
    }
}

/// A round size about `share` of the way from `low` to `high` on a logarithmic axis, if there is room for one.
fn between(low: u64, high: u64, share: f64) -> Option<u64> {
    let exact = (low.max(1) as f64).powf(1.0 - share) * (high as f64).powf(share);
    let unit = (1u64 << (exact as u64 / 8).min((high - low) / 4).max(1).ilog2()).max(16);
    Some((exact / unit as f64).round() as u64 * unit).filter(|&size| low < size && size < high)
}

/// The grid, and every size between that the search may ask for.
pub fn possible_sizes(grid: &[u64]) -> Vec<u64> {
    (0..REFINEMENTS).fold(grid.to_vec(), |sizes, _| {
        let halfway = sizes.windows(2).filter_map(|two| between(two[0], two[1], 0.5));
        BTreeSet::from_iter(halfway.chain(sizes.iter().copied())).into_iter().collect()
    })
}
