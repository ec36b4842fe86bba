//! NCCL's forced settings run in another process than its own choice. On a shared GPU each process adds a cost of its
//! own to every launch, which would pass for a gain or a loss of every rule at small sizes.

use collbench_core::collective::quantile::median;
use collbench_run::{Engine, Row};

use crate::grouped;
use crate::statistics::launches::{launch_offset_us, launch_slack_us, without_offset_us};
use crate::tune::calls::{Subject, Variant};
use crate::tune::setting::pair_used;

/// The rows as if one process had measured them all, going by the cells in which both ran the same. `None` if that
/// changes nothing.
pub fn without_launch_offset(rows: &[&Row]) -> Option<Vec<Row>> {
    let is_forced = |row: &Row| !row.cell.algorithm.is_auto();
    let varying = rows.iter().filter(|row| row.cell.engine == Engine::Nccl && launch_slack_us(row) > 0.0);
    let by_work = grouped(varying.filter_map(|row| {
        let call = (Subject::of(row), Variant::of(&row.cell), row.cell.bytes);
        Some(((call, pair_used(row)?, row.used.channels?), (is_forced(row), row.timing?.median_us)))
    }));
    let offset_us = launch_offset_us(by_work.values().filter_map(|times| {
        let time_us = |forced: bool| median(times.iter().filter(|it| it.0 == forced).map(|it| it.1));
        time_us(false).zip(time_us(true))
    }));
    let shifted = |&row: &&Row| {
        let mut row = row.clone();
        let (slack_us, is_forced) = (launch_slack_us(&row), is_forced(&row));
        if let Some(timing) = row.timing.as_mut().filter(|_| is_forced) {
            for time_us in [&mut timing.median_us, &mut timing.low_us, &mut timing.high_us] {
                *time_us = without_offset_us(*time_us, offset_us, slack_us);
            }
        }
        row
    };
    (offset_us != 0.0).then(|| rows.iter().map(shifted).collect())
}
