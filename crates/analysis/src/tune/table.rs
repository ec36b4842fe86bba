//! Every series under every limit, from which the job's limits and each shape's are chosen.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::{Error, Result};
use collbench_run::Engine;

use super::evidence::Evidence;
use super::limits::{Offer, choose};
use super::ranges::Cover;
use super::readings::Subject;
use super::safety::{Obstacle, obstacle};
use super::series::Series;
use super::setting::Limit;
use super::workload::Coverage;
use super::{CurvePoint, Options, Shape, ShapeAdvice};

pub struct Table<'a> {
    series: &'a [Series],
    covers: BTreeMap<Limit, Vec<Cover<'a>>>,
    /// Whether anything ran without a limit.
    has_unlimited: bool,
    coverage: &'a Coverage,
    /// Without a workload, a call whose time under a limit has nothing to be set against.
    unbased: Option<(Subject, u64)>,
    options: &'a Options,
}

impl<'a> Table<'a> {
    pub fn new(evidence: &'a Evidence, coverage: &'a Coverage, options: &'a Options) -> Self {
        let (series, limits) = (&evidence.series[..], &evidence.readings.limits);
        let unbased = evidence.unbased_call().filter(|_| options.workload.is_none());
        let under =
            |limit| series.iter().map(|series| Cover::new(series, limit, options.tolerance)).collect();
        let covers = BTreeSet::from_iter(limits.iter().copied().chain([None]));
        let mut covers = covers.into_iter().map(|limit| (limit, under(limit))).collect();
        (0..series.len()).for_each(|which| drop_lucky_rules(&mut covers, which, options.tolerance));
        Self { series, covers, has_unlimited: limits.contains(&None), coverage, unbased, options }
    }

    pub fn cover(&self, series: usize, limit: Limit) -> &Cover<'a> {
        &self.covers[&limit][series]
    }

    /// Time against channels, over the series that are `wanted`.
    pub fn curve(&self, wanted: impl Fn(&Series) -> bool, chosen: Limit) -> Vec<CurvePoint> {
        let is_shown = |offer: &&Offer| offer.limit.is_some() || self.has_unlimited || chosen.is_none();
        self.offers(wanted).iter().filter(is_shown).map(Offer::curve_point).collect()
    }

    /// An offer for each limit, over the series that are `wanted`.
    fn offers(&self, wanted: impl Fn(&Series) -> bool) -> Vec<Offer<'_>> {
        let mut offers = Vec::new();
        for (&limit, covers) in &self.covers {
            offers
                .push(Offer { limit, covers: covers.iter().filter(|cover| wanted(cover.series)).collect() });
        }
        offers
    }

    /// The job's limit, and that of its sends and receives if they were measured.
    ///
    /// NCCL lets the two differ, unless the `CTAS` variables are needed, which cap every kernel.
    pub fn job_limits(&self, engine: Engine, needs_ctas: bool) -> Result<(Limit, Limit)> {
        let sent = || self.series.iter().filter(|series| series.is_sent());
        let joint = self.limit_among(self.offers(|_| true), None)?;
        if engine == Engine::Native || !sent().any(Series::is_p2p) {
            return Ok((joint, None));
        }
        if needs_ctas || sent().all(Series::is_p2p) {
            return Ok((joint, joint));
        }
        let limit = self.limit_among(self.offers(|series| !series.is_p2p()), None)?;
        // Once the job has a limit, sends and receives no longer have their default.
        let is_possible = |offer: &Offer| offer.gaps() == 0 && (offer.limit.is_some() || limit.is_none());
        let offers =
            Vec::from_iter(self.safe(self.offers(Series::is_p2p), None).into_iter().filter(is_possible));
        Ok(self.best_of(&offers).map_or((joint, joint), |p2p_limit| (limit, p2p_limit)))
    }

    pub fn shapes(&self) -> Vec<ShapeAdvice> {
        let shapes: BTreeSet<Shape> =
            self.series.iter().filter(|series| series.is_sent()).map(|series| series.subject.shape).collect();
        let advise = |shape: Shape| {
            let is_of_shape = |series: &Series| series.subject.shape == shape;
            let limit = self.limit_among(self.offers(is_of_shape), Some(shape.ranks)).ok()?;
            let curve = self.curve(is_of_shape, limit);
            Some(ShapeAdvice { shape, min_nchannels: limit, max_nchannels: limit, curve })
        };
        shapes.into_iter().filter_map(advise).collect()
    }

    /// The lowest limit that allows this many channels, and what keeps the job from having it.
    pub fn obstacle_to(&self, channels: u32) -> Option<(u32, Obstacle)> {
        let offers = self.offers(|_| true);
        let offer = offers.iter().find(|offer| offer.limit >= Some(channels))?;
        let obstacle = self.obstacle(offer, None).filter(|_| !self.accepts_losses(&offers))?;
        Some((offer.limit?, obstacle))
    }

    /// The limit that the measured sizes alone would give, if it is not safe.
    pub fn unsafe_favourite(&self) -> Option<(u32, Obstacle)> {
        self.obstacle_to(self.best_of(&self.offers(|_| true))??)
    }

    /// `ranks` is the size of the one communicator that would get the limit.
    fn limit_among(&self, offers: Vec<Offer>, ranks: Option<u32>) -> Result<Limit> {
        self.best_of(&self.safe(offers, ranks)).ok_or_else(|| {
            let budget = self.options.max_channels.unwrap_or_default();
            Error::invalid("--max-channels", format!("no limit of {budget} or fewer channels was measured"))
        })
    }

    fn best_of(&self, offers: &[Offer]) -> Option<Limit> {
        if self.options.constraints.without_limits {
            return Some(None);
        }
        choose(offers, self.options.max_channels, self.options.tolerance).map(|offer| offer.limit)
    }

    fn safe<'b>(&self, mut offers: Vec<Offer<'b>>, ranks: Option<u32>) -> Vec<Offer<'b>> {
        if !self.accepts_losses(&offers) {
            offers.retain(|offer| self.obstacle(offer, ranks).is_none());
        }
        offers
    }

    fn obstacle(&self, offer: &Offer, ranks: Option<u32>) -> Option<Obstacle> {
        let calls = self.coverage.at_risk(ranks).map(|calls| Obstacle::UnmeasuredCalls(calls.into()));
        let unbased =
            self.unbased.filter(|(subject, _)| ranks.is_none_or(|ranks| ranks == subject.shape.ranks));
        let unbased = unbased.map(|(subject, bytes)| Obstacle::NoBaseline { subject, bytes });
        obstacle(offer, self.options.tolerance, calls.or(unbased))
    }

    /// A budget that the defaults exceed asks for a limit, whatever that costs.
    fn accepts_losses(&self, offers: &[Offer]) -> bool {
        !offers.iter().any(|offer| offer.limit.is_none() && offer.is_within(self.options.max_channels))
    }
}

/// Rules that are near the noise, and that most limits do without, come from luck.
fn drop_lucky_rules(covers: &mut BTreeMap<Limit, Vec<Cover>>, series: usize, tolerance: f64) {
    let timed = covers.values().map(|covers| &covers[series]).filter(|cover| !cover.stretches.is_empty());
    let (without, with): (Vec<_>, Vec<_>) = timed.partition(|cover| !cover.has_rules());
    if without.len() > with.len() {
        for (&limit, covers) in covers.iter_mut().filter(|(_, covers)| covers[series].has_rules()) {
            let doubting = Cover::doubting(covers[series].series, limit, tolerance);
            if !doubting.has_rules() {
                covers[series] = doubting;
            }
        }
    }
}
