//! Keeps what differs between hosts from passing for a setting's gain.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use collbench_core::collective::distinct;
use collbench_core::collective::quantile::median;
use collbench_run::{Axis, Cell, Row, Run};

use crate::grouped;
use crate::tune::setting::is_baseline;

/// Hosts are alike if the cells that both ran differ by less than this share: in the median of the small sizes, of the middle
/// ones and of the large ones.
const MOST_DIFFERENCE: f64 = 0.025;
const BANDS: usize = 3;

/// The rows that are left out.
#[derive(Default)]
pub struct UnlikeHosts(HashSet<*const Row>);

impl UnlikeHosts {
    pub fn ran(&self, row: &Row) -> bool {
        self.0.contains(&std::ptr::from_ref(row))
    }
}

/// One collective's rows on one set of hosts.
struct Measured<'a> {
    hosts: BTreeSet<&'a str>,
    rows: Vec<&'a Row>,
    /// The median of each cell's repeats, if any has a time.
    times_us: BTreeMap<Cell, Option<f64>>,
}

/// The timed rows that would be set against those of other hosts, although nothing shows the hosts to be alike. The hosts
/// that measured the defaults and the most cells stay. So do all that measured the same cells, since those favour no setting.
pub fn on_unlike_hosts<'a>(
    rows: impl Iterator<Item = (&'a Run, &'a Row)>,
    warnings: &mut Vec<String>,
) -> UnlikeHosts {
    let hosts = |run: &'a Run, row: &'a Row| match &row.location.nodes[..] {
        [] if run.is_folder() => &run.info.hosts[..],
        own => own,
    };
    let kind = |Cell { ranks, nodes, collective, .. }: &Cell| (*ranks, *nodes, *collective);
    let placed = rows.map(|(run, row)| (kind(&row.cell), (hosts(run, row), row)));
    let (mut unlike, mut sentences) = (UnlikeHosts::default(), Vec::new());
    for rows in grouped(placed.filter(|(_, (hosts, _))| !hosts.is_empty())).into_values() {
        let as_set =
            |(hosts, rows): (&'a [String], _)| (BTreeSet::from_iter(hosts.iter().map(String::as_str)), rows);
        let by_hosts = grouped(grouped(rows).into_iter().map(as_set));
        if by_hosts.len() < 2 {
            continue;
        }
        let all =
            Vec::from_iter(by_hosts.into_iter().map(|(hosts, rows)| Measured::new(hosts, rows.concat())));
        let merit = |it: &&Measured| (it.has_baseline(), it.times_us.len());
        let Some(kept) = all.iter().rev().max_by_key(merit) else { continue };
        for other in all.iter().filter(|other| !other.is_like(kept) && !other.stands_apart_from(kept)) {
            let timed = Vec::from_iter(other.rows.iter().copied().filter(|row| row.timing.is_some()));
            unlike.0.extend(timed.iter().map(|&row| std::ptr::from_ref(row)));
            sentences.extend((!timed.is_empty()).then(|| {
                format!(
                    "Left out: rows from {}, since nothing shows those hosts to be as fast as {}. Measure the same settings \
                     on each.",
                    other.name(),
                    kept.name()
                )
            }));
        }
    }
    warnings.extend(distinct(sentences));
    unlike
}

impl<'a> Measured<'a> {
    fn new(hosts: BTreeSet<&'a str>, rows: Vec<&'a Row>) -> Self {
        let cell = |row: &Row| row.cell.only(|axis| !matches!(axis, Axis::Group | Axis::Split));
        let repeats = grouped(rows.iter().map(|row| (cell(row), row.cost().map(|timing| timing.median_us))));
        let times_us =
            repeats.into_iter().map(|(cell, times_us)| (cell, median(times_us.into_iter().flatten())));
        Self { hosts, rows, times_us: times_us.collect() }
    }

    fn is_like(&self, other: &Self) -> bool {
        let log_ratio = |(cell, own_us): (&Cell, &Option<f64>)| {
            Some((cell.bytes, ((*own_us)? / (*other.times_us.get(cell)?)?).ln()))
        };
        let by_size = Vec::from_iter(grouped(self.times_us.iter().filter_map(log_ratio)).into_values());
        let agrees =
            |band: &[Vec<f64>]| median(band.concat()).is_some_and(|log| log.abs() < MOST_DIFFERENCE.ln_1p());
        self.times_us.keys().eq(other.times_us.keys())
            || !by_size.is_empty() && by_size.chunks(by_size.len().div_ceil(BANDS)).all(agrees)
    }

    /// Whether it has its own defaults, and only sizes beyond the other's.
    fn stands_apart_from(&self, other: &Self) -> bool {
        let [own, others] =
            [self, other].map(|it| BTreeSet::from_iter(it.rows.iter().map(|row| row.cell.bytes)));
        self.has_baseline() && (own.last() < others.first() || own.first() > others.last())
    }

    fn has_baseline(&self) -> bool {
        self.rows.iter().any(|row| is_baseline(row))
    }

    fn name(&self) -> String {
        match Vec::from_iter(self.hosts.iter().copied())[..] {
            [first, _, _, .., last] => format!("{first} to {last}"),
            ref few => few.join(", "),
        }
    }
}
