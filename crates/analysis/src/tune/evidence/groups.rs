//! Calls that ran in a group, as `--aggregate` makes them. A rule reaches them too, so it must not slow them.

use std::collections::BTreeSet;

use collbench_run::{Engine, Row};

use crate::tune::calls::Subject;
use crate::tune::setting::JobSetting;

/// The sizes at which single calls have a time.
pub struct SingleCalls(BTreeSet<(Subject, u64)>);

impl SingleCalls {
    pub fn of(rows: &[&Row]) -> Self {
        let single = rows.iter().filter(|row| row.cell.aggregate == 1 && row.timing.is_some());
        Self(single.map(|row| (Subject::of(row), row.cell.bytes)).collect())
    }

    /// No rule may rest on groups alone. A limit reaches every size, so groups beyond the single calls' sizes count for that.
    pub fn admit(&self, row: &Row) -> bool {
        let (subject, bytes) = (Subject::of(row), row.cell.bytes);
        let from = if JobSetting::of(row).is_some_and(|it| it.pair.is_none()) { 0 } else { bytes };
        row.cell.aggregate == 1 || self.0.range((subject, from)..=(subject, bytes)).next().is_some()
    }
}

/// Copies of the rows, if some are of NCCL's groups. NCCL asks a tuner once for all calls of a group, with their total size.
/// So a group's row moves there, or to the single calls' size just below.
pub fn with_sizes_of_groups(rows: &[&Row]) -> Option<Vec<Row>> {
    let is_group = |row: &Row| row.cell.aggregate > 1 && row.cell.engine == Engine::Nccl;
    rows.iter().find(|row| is_group(row))?;
    let SingleCalls(sizes) = SingleCalls::of(rows);
    let moved = |&row: &&Row| {
        let (subject, mut row) = (Subject::of(row), row.clone());
        if is_group(&row) {
            let total = row.cell.bytes.saturating_mul(row.cell.aggregate.into());
            let below = sizes.range((subject, 0)..=(subject, total)).next_back();
            let is_within = sizes.range((subject, total)..=(subject, u64::MAX)).next().is_some();
            row.cell.bytes = below.filter(|_| is_within).map_or(total, |&(_, bytes)| bytes);
        }
        row
    };
    Some(rows.iter().map(moved).collect())
}
