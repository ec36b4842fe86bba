//! The settings that went wrong in any cell, which are never recommended.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::size;
use collbench_run::{Engine, Row, Status};

use crate::tune::Barred;
use crate::tune::setting::{JobSetting, is_baseline, pair_used};

/// Each barred setting, with the first cell that showed why. A pair without channels stands for every count.
///
/// The defaults are never barred: a job that follows no advice runs them all the same.
#[derive(Default)]
pub struct BarredSettings(BTreeMap<JobSetting, String>);

impl BarredSettings {
    /// `earlier` is what other rows have barred.
    pub fn of(rows: &[&Row], earlier: &[Barred]) -> Self {
        let mut barred = Self::default();
        for row in rows.iter().filter(|row| row.is_fault()) {
            for setting in blamed(row) {
                barred.0.entry(setting).or_insert_with(|| describe_fault(row));
            }
        }
        let earlier = earlier.iter().filter(|it| it.setting != JobSetting::DEFAULTS);
        barred.0.extend(earlier.map(|it| (it.setting, it.reason.clone())));
        barred
    }

    pub fn bars(&self, setting: JobSetting) -> bool {
        self.0.contains_key(&setting)
            || setting.pair.is_some() && self.0.contains_key(&JobSetting { channels: None, ..setting })
    }

    /// Whether a row asked for a barred setting, or ran one.
    pub fn taints(&self, row: &Row, asked: JobSetting) -> bool {
        let ran = pair_used(row).map(|pair| JobSetting::forced(pair, row.used.channels));
        asked != JobSetting::DEFAULTS && (self.bars(asked) || ran.is_some_and(|ran| self.bars(ran)))
    }

    pub fn list(&self) -> Vec<Barred> {
        self.0.iter().map(|(&setting, reason)| Barred { setting, reason: reason.clone() }).collect()
    }
}

/// Wrong data comes from a race that any channel count may lose, so it bars the pair. A hang bars one count.
fn blamed(row: &Row) -> Vec<JobSetting> {
    let Some(asked) = JobSetting::of(row) else { return Vec::new() };
    let mut blamed = Vec::from_iter((asked.pair.is_none() && asked.channels.is_some()).then_some(asked));
    // One lost row of the defaults, whose other rows show what they run to be sound, says nothing against it.
    if let Some(pair) = asked.pair.or(pair_used(row)).filter(|_| !is_lost_baseline(row)) {
        let counts = [row.used.channels, asked.channels.filter(|_| asked.pair.is_some())];
        if row.status == Status::Wrong || counts == [None, None] {
            blamed.push(JobSetting::forced(pair, None));
        } else {
            let known = counts.into_iter().filter(Option::is_some);
            blamed.extend(known.map(|channels| JobSetting::forced(pair, channels)));
        }
    }
    blamed
}

pub fn is_lost_baseline(row: &Row) -> bool {
    matches!(row.status, Status::Timeout | Status::Failed) && is_baseline(row)
}

/// Such as `timeout in cell 7: allreduce of 1 MiB on 32 ranks`.
pub fn describe_fault(row: &Row) -> String {
    let cell = &row.cell;
    let bytes = size::format(cell.bytes);
    format!("{} in cell {}: {} of {bytes} on {} ranks", row.status, cell.number, cell.collective, cell.ranks)
}

/// Says that a job which follows no advice may get wrong data, if a row shows that.
pub fn wrong_defaults(rows: &[&Row]) -> Option<String> {
    let is_own = |row: &Row| JobSetting::of(row).is_some_and(|setting| setting.pair.is_none());
    let mut wrong =
        Vec::from_iter(rows.iter().filter(|row| row.status == Status::Wrong && !row.cell.is_msccl()));
    wrong.sort_by_key(|row| (!is_own(row), row.cell.channels));
    let pair = |row: &Row| pair_used(row).or(JobSetting::of(row)?.pair);
    let baseline = rows.iter().filter(|row| !wrong.is_empty() && is_baseline(row));
    let by_default = BTreeSet::from_iter(baseline.filter_map(|row| pair_used(row)));
    let row =
        wrong.into_iter().find(|row| is_own(row) || pair(row).is_some_and(|it| by_default.contains(&it)))?;
    let whose = if row.cell.engine == Engine::Nccl { "NCCL's" } else { "The native engine's" };
    let ran = pair(row).map_or(String::new(), |pair| format!(", {},", JobSetting::forced(pair, None)));
    Some(format!("{whose} own choice{ran} gave wrong data ({})", describe_fault(row)))
}
