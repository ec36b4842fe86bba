//! Every series under every limit, from which the job's limits and each shape's are chosen.

use std::collections::{BTreeMap, BTreeSet};

use super::limits::{Offer, choose};
use super::ranges::Cover;
use super::series::Series;
use super::setting::Limit;
use super::{Options, Shape, ShapeAdvice};
use crate::error::{Error, Result};
use crate::run::Engine;

pub struct Table<'a> {
    series: &'a [Series],
    covers: BTreeMap<Limit, Vec<Cover<'a>>>,
    options: &'a Options,
}

impl<'a> Table<'a> {
    pub fn new(series: &'a [Series], limits: &BTreeSet<Limit>, options: &'a Options) -> Self {
        let under =
            |limit| series.iter().map(|series| Cover::new(series, limit, options.tolerance)).collect();
        Self { series, covers: limits.iter().map(|&limit| (limit, under(limit))).collect(), options }
    }

    pub fn cover(&self, series: usize, limit: Limit) -> &Cover<'a> {
        &self.covers[&limit][series]
    }

    /// An offer for each limit, over the series that are `wanted`.
    pub fn offers(&self, wanted: impl Fn(&Series) -> bool) -> Vec<Offer<'_>> {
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
        let joint = self.limit_among(&self.offers(|_| true))?;
        if engine == Engine::Native || !sent().any(Series::is_p2p) {
            return Ok((joint, None));
        }
        if needs_ctas || sent().all(Series::is_p2p) {
            return Ok((joint, joint));
        }
        let limit = self.limit_among(&self.offers(|series| !series.is_p2p()))?;
        let mut offers = self.offers(Series::is_p2p);
        // Once the job has a limit, sends and receives no longer have their default.
        offers.retain(|offer| offer.gaps() == 0 && (offer.limit.is_some() || limit.is_none()));
        Ok(self.limit_among(&offers).map_or((joint, joint), |p2p_limit| (limit, p2p_limit)))
    }

    pub fn shapes(&self) -> Vec<ShapeAdvice> {
        let shapes: BTreeSet<Shape> =
            self.series.iter().filter(|series| series.is_sent()).map(|series| series.subject.shape).collect();
        let advise = |shape| {
            let offers = self.offers(|series| series.subject.shape == shape);
            let limit = self.limit_among(&offers).ok()?;
            let curve = offers.iter().map(Offer::curve_point).collect();
            Some(ShapeAdvice { shape, min_nchannels: limit, max_nchannels: limit, curve })
        };
        shapes.into_iter().filter_map(advise).collect()
    }

    fn limit_among(&self, offers: &[Offer]) -> Result<Limit> {
        let Options { max_channels, tolerance, .. } = *self.options;
        choose(offers, max_channels, tolerance).map(|offer| offer.limit).ok_or_else(|| {
            let budget = max_channels.unwrap_or_default();
            Error::invalid("--max-channels", format!("no limit of {budget} or fewer channels was measured"))
        })
    }
}
