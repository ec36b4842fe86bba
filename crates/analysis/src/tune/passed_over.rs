//! Settings that measured faster than the advice, and why they are not advised.

use std::collections::BTreeMap;

use collbench_core::collective::names::counted;
use collbench_core::collective::size;
use collbench_run::Row;

use super::Options;
use super::curves::Conflict;
use super::ranges::Cover;
use super::readings::{Partial, Readings, Subject, Variant};
use super::safety::Obstacle;
use super::series::Series;
use super::setting::{Candidate, Limit, Setting};
use super::table::Table;
use crate::statistics::{Estimate, Margin};

/// It is the best of many settings, so its lead must be far beyond the noise.
const Z_FASTER: f64 = 3.0;

pub struct PassedOver {
    /// The advice's time over the setting's, where that is greatest.
    pub lead: f64,
    pub sentence: String,
    /// Whether more rows could make it the advice.
    pub needs_rows: bool,
    /// The limit that it would take.
    pub limit: Limit,
}

pub struct Review<'a> {
    pub table: &'a Table<'a>,
    pub readings: &'a Readings,
    pub options: &'a Options,
    pub noise: f64,
    /// The sound rows of settings that went wrong elsewhere.
    pub barred: Vec<(Setting, &'a Row)>,
    pub has_wrong_data: bool,
}

impl Review<'_> {
    /// The fastest of those for one series, which is run as `cover` says under `limit`.
    pub fn fastest(&self, cover: &Cover, limit: Limit) -> Option<PassedOver> {
        let series = cover.series;
        let margin = Margin::new(self.options.tolerance, Z_FASTER).among(series.curves.len() as f64);
        let whole =
            series.curves.iter().filter(|curve| !series.allows(curve.setting, limit)).filter_map(|curve| {
                let leads = series
                    .sent()
                    .filter_map(|at| Some((series.sizes[at], cover.time(at)?.over(curve.time(at)?))));
                self.out_of_reach(series, curve.setting, greatest(leads.collect(), margin)?)
            });
        let conflicts = series.conflicts.iter().filter_map(|conflict| in_conflict(cover, conflict, margin));
        let others = self.partial(cover, margin).into_iter().chain(self.barred(cover, margin));
        whole.chain(conflicts).chain(others).max_by(|a, b| a.lead.total_cmp(&b.lead))
    }

    /// A setting that needs another limit, or that the job's environment rules out.
    fn out_of_reach(
        &self,
        series: &Series,
        setting: Setting,
        (bytes, lead): (u64, f64),
    ) -> Option<PassedOver> {
        let is_faster = is_faster(&setting.to_string(), series, bytes, lead);
        if series.is_ruled_out(setting) {
            let sentence = format!(
                "{is_faster}, but NCCL_ALGO or NCCL_PROTO rules it out. Unset that, and sweep again."
            );
            return Some(PassedOver { lead, sentence, needs_rows: false, limit: None });
        }
        // The defaults, or a budget, are what the user has chosen to give up.
        let channels =
            setting.channels.filter(|&it| self.options.max_channels.is_none_or(|budget| it <= budget))?;
        let Some((limit, obstacle)) = self.table.obstacle_to(channels) else {
            let is_barred = self.readings.limits.last().is_none_or(|&most| most < Some(channels));
            let sentence = format!(
                "{is_faster}, but a limit of {channels}, which would build them, went wrong. Sweep it again."
            );
            return is_barred.then_some(PassedOver { lead, sentence, needs_rows: true, limit: None });
        };
        let needs =
            if setting.pair.is_some() { format!("it needs a limit of {limit}, and ") } else { String::new() };
        let sentence = format!("{is_faster}, but {needs}{obstacle}.");
        Some(PassedOver { lead, sentence, needs_rows: obstacle.needs_rows(), limit: Some(limit) })
    }

    fn barred(&self, cover: &Cover, margin: Margin) -> Vec<PassedOver> {
        let subject = cover.series.subject;
        let mut leads: BTreeMap<Setting, Vec<(u64, Estimate)>> = BTreeMap::new();
        for &(setting, row) in self.barred.iter().filter(|(_, row)| Subject::of(row) == subject) {
            let (bytes, estimate) = (row.cell.bytes, |timing| Estimate::of(&timing, self.noise));
            let times = row.cost().zip(self.readings.baseline(subject, Variant::of(&row.cell), bytes));
            let lead =
                times.and_then(|(own, baseline)| lead(cover, bytes, estimate(own).over(estimate(baseline))));
            leads.entry(setting).or_default().extend(lead.map(|lead| (bytes, lead)));
        }
        let describe = |(setting, mut leads): (Setting, Vec<(u64, Estimate)>)| {
            leads.sort_by_key(|&(bytes, _)| bytes);
            let (bytes, lead) = greatest(leads, margin)?;
            // A time-out may not come again, but no further row makes up for wrong data.
            let needs_rows = !self.has_wrong_data;
            let sentence = format!(
                "{}, but it went wrong in another cell.{}",
                is_faster(&setting.to_string(), cover.series, bytes, lead),
                if needs_rows { " Sweep it again." } else { "" }
            );
            Some(PassedOver { lead, sentence, needs_rows, limit: None })
        };
        leads.into_iter().filter_map(describe).collect()
    }

    /// Rows that forced an algorithm or a protocol alone, and do not say what ran with it.
    fn partial(&self, cover: &Cover, margin: Margin) -> Vec<PassedOver> {
        let series = cover.series;
        let mut leads: BTreeMap<&Candidate, Vec<(u64, Estimate)>> = BTreeMap::new();
        for partial @ Partial { candidate, bytes, timing, .. } in
            self.readings.partial.get(&series.subject).into_iter().flatten()
        {
            let baseline = self.readings.baseline(series.subject, partial.variant, *bytes);
            let ratio =
                baseline.map(|own| Estimate::of(timing, self.noise).over(Estimate::of(&own, self.noise)));
            leads
                .entry(candidate)
                .or_default()
                .extend(ratio.and_then(|ratio| Some((*bytes, lead(cover, *bytes, ratio)?))));
        }
        let describe = |(candidate, mut leads): (&Candidate, Vec<(u64, Estimate)>)| {
            leads.sort_by_key(|&(bytes, _)| bytes);
            let (bytes, lead) = greatest(leads, margin)?;
            let (set, lacking, unset) = match candidate.protocol {
                Some(protocol) if candidate.algorithm.is_auto() => {
                    (format!("NCCL_PROTO={}", nccl_spelling(protocol.name())), "an algorithm", "NCCL_ALGO")
                }
                _ => (
                    format!("NCCL_ALGO={}", nccl_spelling(&candidate.algorithm.to_string())),
                    "a protocol",
                    "NCCL_PROTO",
                ),
            };
            let is_faster = is_faster(&set, series, bytes, lead);
            let sentence = format!(
                "{is_faster}, but a rule must name {lacking} too. Measure it again with {unset} set as well."
            );
            Some(PassedOver { lead, sentence, needs_rows: true, limit: None })
        };
        leads.into_iter().filter_map(describe).collect()
    }
}

/// Says why a limit that would save channels is not advised.
pub fn unsafe_limit(limit: u32, obstacle: &Obstacle) -> String {
    format!("A limit of {} is not advised: {obstacle}.", counted(limit, "channel"))
}

fn in_conflict(cover: &Cover, conflict: &Conflict, margin: Margin) -> Option<PassedOver> {
    let &Conflict { setting, bytes, fast: (fast, ratio), slow: (slow, loss) } = conflict;
    let margin = margin.among(cover.series.sizes.len() as f64);
    let lead = lead(cover, bytes, ratio).filter(|&lead| margin.is_exceeded_by(lead))?.value();
    let sentence = format!(
        "{}, with {}. But it is {:.2} times slower than the defaults with {}, and would reach both.",
        is_faster(&setting.to_string(), cover.series, bytes, lead),
        fast.apart_from(slow),
        loss.value(),
        slow.apart_from(fast)
    );
    Some(PassedOver {
        lead,
        sentence,
        needs_rows: false,
        limit: setting.channels.filter(|_| setting.pair.is_none()),
    })
}

/// The advice's time over that of a setting, from the setting's time over the defaults'.
fn lead(cover: &Cover, bytes: u64, over_baseline: Estimate) -> Option<Estimate> {
    let series = cover.series;
    let at = series.sizes.binary_search(&bytes).ok().filter(|&at| series.weights()[at] > 0.0)?;
    Some(cover.time(at)?.over(series.baseline()?.time(at)?).over(over_baseline))
}

/// The size and value of the greatest lead, if the leads are real.
fn greatest(leads: Vec<(u64, Estimate)>, margin: Margin) -> Option<(u64, f64)> {
    let &(bytes, lead) = leads.iter().max_by(|a, b| a.1.log.total_cmp(&b.1.log))?;
    margin.is_exceeded_along(leads.iter().map(|&(_, lead)| lead)).then_some((bytes, lead.value()))
}

fn is_faster(what: &str, series: &Series, bytes: u64, lead: f64) -> String {
    format!(
        "Not advised: {what} is {lead:.2} times as fast for {}, at {}",
        series.subject,
        size::format(bytes)
    )
}

/// Such as `Tree` or `LL128`. NCCL ignores case, and takes no hyphen.
fn nccl_spelling(name: &str) -> String {
    match name {
        "tree" => "Tree".into(),
        "ring" => "Ring".into(),
        "simple" => "Simple".into(),
        _ => name.replace('-', "").to_uppercase(),
    }
}
