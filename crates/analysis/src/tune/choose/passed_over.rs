//! Settings that measured faster than the advice, and why they are not advised.

use std::fmt::Display;

use collbench_core::collective::size;
use collbench_run::{Row, Status};

use super::plans::AllPlans;
use super::ranges::Partition;
use super::risks::may_lose;
use crate::grouped;
use crate::statistics::{Estimate, Margin};
use crate::tune::calls::{Subject, Variant};
use crate::tune::evidence::{Conflict, Curve, Evidence};
use crate::tune::setting::{Candidate, JobSetting, Limit, nccl_spelling};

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

/// Looks for what is faster than the advice for one series.
struct Review<'a> {
    evidence: &'a Evidence<'a>,
    partition: &'a Partition<'a>,
    margin: Margin,
}

/// The fastest of those for a series that is run as `partition` says under `limit`.
pub fn fastest_passed_over(all_plans: &AllPlans, partition: &Partition, limit: Limit) -> Option<PassedOver> {
    let series = partition.series;
    let margin = Margin::new(all_plans.options.tolerance, Z_FASTER).among(series.curves.len() as f64);
    let review = Review { evidence: all_plans.evidence, partition, margin };
    let not_allowed = series.curves.iter().filter(|curve| !series.allows(curve.setting, limit));
    let out_of_reach = not_allowed.filter_map(|curve| review.out_of_reach(curve, all_plans));
    let conflicts = series.conflicts.iter().filter_map(|conflict| review.in_conflict(conflict));
    let allowed = series.curves.iter().filter(|curve| series.allows(curve.setting, limit));
    let in_doubt = allowed.filter_map(|curve| review.in_doubt(curve, limit, all_plans.options.tolerance));
    let all = out_of_reach.chain(in_doubt).chain(conflicts).chain(review.partial()).chain(review.barred());
    all.max_by(|a, b| a.lead.total_cmp(&b.lead))
}

impl Review<'_> {
    /// A setting that needs another limit, or that the job's environment rules out.
    fn out_of_reach(&self, curve: &Curve, all_plans: &AllPlans) -> Option<PassedOver> {
        let (series, setting) = (self.partition.series, curve.setting);
        let lead_at = |at| Some((series.sizes[at], self.partition.time(at)?.over(curve.time(at)?)));
        let lead = self.margin.greatest_excess(series.sent().filter_map(lead_at))?;
        if series.is_ruled_out(setting) {
            let why = "but NCCL_ALGO or NCCL_PROTO rules it out. Unset that, and sweep again.";
            return Some(self.describe(setting, lead, why, false));
        }
        // The defaults, or a budget, are what the user has chosen to give up.
        let channels = setting
            .channels
            .filter(|&it| all_plans.options.max_channels.is_none_or(|budget| it <= budget))?;
        let Some((limit, obstacle)) = all_plans.obstacle_to(channels) else {
            let is_barred =
                self.evidence.measurements.limits.last().is_none_or(|&most| most < Some(channels));
            let why =
                format!("but a limit of {channels}, which would build them, went wrong. Sweep it again.");
            return is_barred.then(|| self.describe(setting, lead, &why, true));
        };
        let needs = setting.pair.map_or(String::new(), |_| format!("it needs a limit of {limit}, and "));
        let passed_over =
            self.describe(setting, lead, &format!("but {needs}{obstacle}."), obstacle.needs_rows());
        Some(PassedOver { limit: Some(limit), ..passed_over })
    }

    /// A setting whose lead rests on rows in doubt. Like an outlier, they leave the rest of the run its verdict.
    fn in_doubt(&self, curve: &Curve, limit: Limit, tolerance: f64) -> Option<PassedOver> {
        let series = self.partition.series;
        let lead_at = |at| Some((series.sizes[at], self.partition.time(at)?.over(curve.time(at)?)));
        let held_back = series.sent().filter(|&at| may_lose(series, curve, limit, at, tolerance));
        let leads =
            Vec::from_iter(held_back.filter_map(lead_at).filter(|it| self.margin.is_exceeded_by(it.1)));
        let sizes = Vec::from_iter(leads.iter().map(|&(bytes, _)| size::format(bytes))).join(" and ");
        let why = format!(
            "but the other rows do not bear that out. Sweep {sizes} again, and give `tune` both runs."
        );
        Some(self.describe(curve.setting, self.margin.greatest_excess(leads)?, &why, false))
    }

    fn in_conflict(&self, conflict: &Conflict) -> Option<PassedOver> {
        let &Conflict { setting, bytes, fast: (ref fast, ratio), slow: (ref slow, loss) } = conflict;
        let margin = self.margin.among(self.partition.series.sizes.len() as f64);
        let lead = self.lead(bytes, ratio).filter(|&lead| margin.is_exceeded_by(lead))?;
        let (fast, slow, loss) = (fast.apart_from(slow), slow.apart_from(fast), loss.value());
        let why = format!(
            "with {fast}. But it is {loss:.2} times slower than the defaults with {slow}, and would reach both."
        );
        let limit = setting.channels.filter(|_| setting.pair.is_none());
        Some(PassedOver { limit, ..self.describe(setting, (bytes, lead), &why, false) })
    }

    /// Rows that forced an algorithm or a protocol alone, and do not say what ran with it.
    fn partial(&self) -> impl Iterator<Item = PassedOver> {
        let rows = self.evidence.measurements.partial.iter().map(|&row| (Candidate::of(&row.cell), row));
        self.leads(rows).into_iter().map(|(Candidate { algorithm, protocol, .. }, lead)| {
            let (set, value, lacking, unset) = match protocol.filter(|_| algorithm.is_auto()) {
                Some(protocol) => ("NCCL_PROTO", protocol.to_string(), "an algorithm", "NCCL_ALGO"),
                None => ("NCCL_ALGO", algorithm.to_string(), "a protocol", "NCCL_PROTO"),
            };
            let why =
                format!("but a rule must name {lacking} too. Measure it again with {unset} set as well.");
            self.describe(format!("{set}={}", nccl_spelling(&value)), lead, &why, true)
        })
    }

    /// The sound rows of settings that went wrong elsewhere.
    fn barred(&self) -> impl Iterator<Item = PassedOver> {
        let Evidence { rows, barred, .. } = self.evidence;
        // A time-out may not come again, but no further row makes up for wrong data.
        let needs_rows = rows.iter().all(|row| row.status != Status::Wrong);
        let why =
            format!("but it went wrong in another cell.{}", if needs_rows { " Sweep it again." } else { "" });
        let single_calls = rows.iter().filter(|row| row.status == Status::Ok && row.cell.aggregate == 1);
        let asked = single_calls.filter_map(|&row| Some((JobSetting::of(row)?, row)));
        let leads = self.leads(asked.filter(|&(setting, row)| barred.taints(row, setting)));
        leads.into_iter().map(move |(setting, lead)| self.describe(setting, lead, &why, needs_rows))
    }

    /// For rows that are in no curve, the size and value of each setting's greatest lead, if its leads are real.
    fn leads<'r, K: Ord>(&self, rows: impl Iterator<Item = (K, &'r Row)>) -> Vec<(K, (u64, Estimate))> {
        let (subject, Evidence { measurements, noise, .. }) = (self.partition.series.subject, self.evidence);
        let lead = |(setting, row): (K, &Row)| {
            let baseline = measurements.baseline(subject, &Variant::of(&row.cell), row.cell.bytes)?;
            let ratio = Estimate::of(&row.cost()?, *noise).over(Estimate::of(&baseline, *noise));
            Some((setting, (row.cell.bytes, self.lead(row.cell.bytes, ratio)?)))
        };
        let leads = grouped(rows.filter(|(_, row)| Subject::of(row) == subject).filter_map(lead));
        leads
            .into_iter()
            .filter_map(|(setting, leads)| Some((setting, self.margin.greatest_excess(leads)?)))
            .collect()
    }

    /// The advice's time over that of a setting, from the setting's time over the defaults'.
    fn lead(&self, bytes: u64, over_baseline: Estimate) -> Option<Estimate> {
        let series = self.partition.series;
        let at = series.sizes.binary_search(&bytes).ok().filter(|&at| series.weights()[at] > 0.0)?;
        Some(self.partition.time(at)?.over(series.baseline()?.time(at)?).over(over_baseline))
    }

    fn describe(
        &self,
        what: impl Display,
        (bytes, lead): (u64, Estimate),
        why: &str,
        needs_rows: bool,
    ) -> PassedOver {
        let (subject, size, lead) = (self.partition.series.subject, size::format(bytes), lead.value());
        let sentence =
            format!("Not advised: {what} is {lead:.2} times as fast for {subject}, at {size}, {why}");
        PassedOver { lead, sentence, needs_rows, limit: None }
    }
}
