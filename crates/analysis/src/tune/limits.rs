//! Chooses a channel limit: of those that keep up with the fastest, the one with the fewest rules and then
//! the fewest channels.

use super::CurvePoint;
use super::curves::Curve;
use super::ranges::Cover;
use super::series::Series;
use super::setting::{Limit, Setting};
use crate::statistics::{Estimate, Margin};

/// The standard errors by which a limit must be behind another to lose to it.
const Z_LIMIT: f64 = 2.2;

/// Some series, each run in the best way under one limit.
pub struct Offer<'a> {
    pub limit: Limit,
    pub covers: Vec<&'a Cover<'a>>,
}

/// `offers` are for the same series. `None` if none is within the budget.
pub fn choose<'a>(offers: &'a [Offer<'a>], budget: Option<u32>, tolerance: f64) -> Option<&'a Offer<'a>> {
    let is_affordable = |offer: &&Offer| offer.is_within(budget);
    // A limit reaches every size, so one that some sizes were not measured under is a last resort.
    let fewest_gaps = offers.iter().filter(is_affordable).map(Offer::gaps).min()?;
    let offers: Vec<&Offer> =
        offers.iter().filter(is_affordable).filter(|offer| offer.gaps() == fewest_gaps).collect();
    let fastest = offers.iter().copied().reduce(|best, next| {
        if next.over(best).is_some_and(|ratio| ratio.log < 0.0) { next } else { best }
    })?;
    let margin = Margin::new(tolerance, Z_LIMIT).among(offers.len() as f64);
    let mut good: Vec<&Offer> =
        offers.iter().copied().filter(|offer| offer.keeps_up_with(fastest, margin)).collect();
    let best: Vec<Best> = fastest.covers.iter().map(|cover| Best::of(cover.series, &offers)).collect();
    if !fastest.has_workload() && good.iter().any(|offer| offer.stays_near(&best, margin)) {
        good.retain(|offer| offer.stays_near(&best, margin));
    }
    // A limit that builds a rule's channels is surer than defaults that may or may not have them.
    if good.len() > 1 {
        good.retain(|offer| offer.assumed_channels().is_none());
    }
    // A rule that luck has added under one limit, or hidden under another, must not cost channels.
    let fewest_rules = good.iter().map(|offer| offer.rules()).min()?;
    good.sort_by_key(|offer| (offer.channels(), offer.rules(), offer.limit));
    good.into_iter().find(|offer| {
        let sure_rules =
            || offer.covers.iter().map(|cover| cover.sure_rules(offer.limit, tolerance)).sum::<usize>();
        offer.rules() == fewest_rules || sure_rules() <= fewest_rules
    })
}

/// A series' best time at each size under any offer, and how many settings it is the best of.
struct Best {
    times: Vec<Option<Estimate>>,
    candidates: usize,
}

impl Best {
    fn of(series: &Series, offers: &[&Offer]) -> Self {
        let is_offered =
            |curve: &&Curve| offers.iter().any(|offer| series.allows(curve.setting, offer.limit));
        let candidates: Vec<&Curve> = series.curves.iter().filter(is_offered).collect();
        let best =
            |at| candidates.iter().filter_map(|curve| curve.time(at)).min_by(|a, b| a.log.total_cmp(&b.log));
        Self { times: (0..series.sizes.len()).map(best).collect(), candidates: candidates.len() }
    }
}

fn falls_behind(cover: &Cover, other: impl Fn(usize) -> Option<Estimate>, margin: Margin) -> bool {
    margin.is_exceeded_along((0..cover.curves.len()).filter_map(|at| Some(cover.time(at)?.over(other(at)?))))
}

/// One time over another, across series: of the workload's totals, or else the geometric mean over sizes.
/// `times` gives both for a series' position and a size's.
pub fn overall_ratio<'a>(
    series: impl IntoIterator<Item = &'a Series>,
    times: impl Fn(usize, usize) -> Option<(Estimate, Estimate)>,
) -> Option<Estimate> {
    let (mut pairs, mut has_workload) = (Vec::new(), false);
    for (which, series) in series.into_iter().enumerate() {
        has_workload = series.calls.is_some();
        let weights = series.weights().iter().enumerate();
        pairs.extend(weights.filter_map(|(at, &weight)| times(which, at).map(|(a, b)| (weight, a, b))));
    }
    Estimate::ratio(pairs, has_workload)
}

impl Offer<'_> {
    /// The most channels that it takes. For the engine's own count, that may be unknown.
    fn channels(&self) -> Option<u32> {
        self.limit.or_else(|| {
            self.covers.iter().map(|cover| cover.series.own_channels.values().copied().max()).max()?
        })
    }

    pub fn is_within(&self, budget: Option<u32>) -> bool {
        budget.is_none_or(|budget| self.channels().is_some_and(|used| used <= budget))
    }

    /// The most channels that its rules name, where the defaults were not seen to have them.
    pub fn assumed_channels(&self) -> Option<u32> {
        let of_cover = |cover: &&Cover| {
            let settings = cover.stretches.iter().map(|stretch| stretch.curve.setting);
            settings.filter(|&setting| cover.series.assumes_channels(setting)).map(|it| it.channels).max()?
        };
        self.covers.iter().filter(|_| self.limit.is_none()).filter_map(of_cover).max()
    }

    /// The sizes that count and that it has no time for.
    pub fn gaps(&self) -> usize {
        let is_gap = |cover: &Cover, at: usize| cover.curves[at].is_none() && cover.series.has_time(at);
        self.covers.iter().map(|cover| cover.series.sent().filter(|&at| is_gap(cover, at)).count()).sum()
    }

    fn rules(&self) -> usize {
        self.covers.iter().map(|cover| cover.rules).sum()
    }

    fn has_workload(&self) -> bool {
        self.covers.iter().any(|cover| cover.series.calls.is_some())
    }

    fn over(&self, other: &Self) -> Option<Estimate> {
        let times = |which: usize, at| self.covers[which].time(at).zip(other.covers[which].time(at));
        overall_ratio(self.covers.iter().map(|cover| cover.series), times)
    }

    fn keeps_up_with(&self, other: &Self, margin: Margin) -> bool {
        if self.has_workload() {
            return !self.over(other).is_some_and(|ratio| margin.is_exceeded_by(ratio));
        }
        let margin = margin.among(self.covers.len() as f64);
        let mut both = self.covers.iter().zip(&other.covers);
        both.all(|(cover, other)| !falls_behind(cover, |at| other.time(at), margin))
    }

    /// Whether no setting clearly beats it anywhere. The fastest offer may itself be nearly the tolerance behind
    /// the best, so keeping up with that one is not enough.
    fn stays_near(&self, best: &[Best], margin: Margin) -> bool {
        self.covers.iter().zip(best).all(|(cover, best)| {
            // The best of many is lucky at every size, so here sizes are not taken together.
            let margin = margin.among((best.candidates * best.times.len() * self.covers.len()) as f64);
            let mut ratios =
                best.times.iter().enumerate().filter_map(|(at, &best)| Some(cover.time(at)?.over(best?)));
            !ratios.any(|ratio| margin.is_exceeded_by(ratio))
        })
    }

    pub fn curve_point(&self) -> CurvePoint {
        let own: Vec<_> =
            self.covers.iter().map(|cover| cover.series.curve(Setting::own(self.limit))).collect();
        CurvePoint {
            channels: self.limit,
            limits_time_us: self.time_us(|which, at| own[which]?.time(at)),
            rules_time_us: self.time_us(|which, at| self.covers[which].time(at)),
            rules: self.rules(),
        }
    }

    fn time_us(&self, time: impl Fn(usize, usize) -> Option<Estimate>) -> Option<f64> {
        let mut parts = Vec::new();
        for (which, cover) in self.covers.iter().enumerate() {
            for at in cover.series.sent().filter(|&at| cover.series.has_time(at)) {
                parts.push((cover.series.weights()[at], time(which, at)?));
            }
        }
        let mean = Estimate::weighted(parts.iter().copied())?;
        let total = || parts.iter().map(|(calls, time)| calls * time.value()).sum();
        Some(if self.has_workload() { total() } else { mean.value() })
    }
}
