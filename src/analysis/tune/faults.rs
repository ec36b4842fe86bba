//! The settings that went wrong in any cell, which are never recommended.

use std::collections::BTreeMap;

use super::Barred;
use super::setting::{Limit, Setting, pair_used};
use crate::collective::size;
use crate::run::{Row, Status};

/// Each barred setting, with the first cell that showed why. A pair without channels stands for every count.
#[derive(Default)]
pub struct Faults(BTreeMap<Setting, String>);

impl Faults {
    pub fn of(rows: &[&Row]) -> Self {
        let mut faults = Self::default();
        for row in rows.iter().filter(|row| !matches!(row.status, Status::Ok | Status::Skipped)) {
            let cell = &row.cell;
            let reason = format!(
                "{} in cell {}: {} of {} on {} ranks",
                row.status,
                cell.number,
                cell.collective,
                size::format(cell.bytes),
                cell.ranks
            );
            for setting in blamed(row) {
                faults.0.entry(setting).or_insert_with(|| reason.clone());
            }
        }
        faults
    }

    pub fn bars(&self, setting: Setting) -> bool {
        self.0.contains_key(&setting)
            || setting.pair.is_some() && self.0.contains_key(&Setting { channels: None, ..setting })
    }

    pub fn bars_limit(&self, limit: Limit) -> bool {
        self.bars(Setting::own(limit))
    }

    /// Whether a row asked for a barred setting, or ran one.
    pub fn taints(&self, row: &Row, asked: Setting) -> bool {
        let ran = pair_used(row).map(|pair| Setting { pair: Some(pair), channels: row.used.channels });
        !self.0.is_empty() && (self.bars(asked) || ran.is_some_and(|ran| self.bars(ran)))
    }

    pub fn list(&self) -> Vec<Barred> {
        let barred = |(setting, reason): (&Setting, &String)| {
            let (algorithm, protocol) = setting.names();
            Barred { algorithm, protocol, channels: setting.channels, reason: reason.clone() }
        };
        self.0.iter().map(barred).collect()
    }
}

/// Wrong data comes from a race that any channel count may lose, so it bars the pair. A hang bars one count.
fn blamed(row: &Row) -> Vec<Setting> {
    let Some(asked) = Setting::of(row) else { return Vec::new() };
    let mut blamed = Vec::from_iter(asked.pair.is_none().then_some(asked));
    if let Some(pair) = asked.pair.or(pair_used(row)) {
        let counts = [row.used.channels, asked.channels.filter(|_| asked.pair.is_some())];
        if row.status == Status::Wrong || counts == [None, None] {
            blamed.push(Setting { pair: Some(pair), channels: None });
        } else {
            let known = counts.into_iter().filter(Option::is_some);
            blamed.extend(known.map(|channels| Setting { pair: Some(pair), channels }));
        }
    }
    blamed
}
