//! Each test's bus bandwidth against what is expected, over all the groups that ran it.

use std::collections::HashSet;

use collbench_run::{Row, Run};
use serde::Serialize;

use super::collapse::Collapse;
use super::figures::{Figure, Figures};
use super::reading::{self, Reading, Standing, Test};
use super::traffic::Traffic;
use crate::nodes::hosts;

/// The figures are those of the test's median group.
#[derive(Serialize)]
pub struct Bandwidth<'a> {
    #[serde(flatten)]
    pub test: Test,
    pub groups: usize,
    pub bytes: u64,
    pub busbw_gb_s: f64,
    /// Those of the slowest group and of the fastest.
    pub range_gb_s: [f64; 2],
    /// `None` unless a figure holds at this size.
    pub expected_gb_s: Option<f64>,
    pub source: Option<&'a str>,
    /// That of the worst group.
    pub status: Standing,
    /// The groups that are below their figure, the slowest first.
    pub low: Vec<LowGroup<'a>>,
    /// One that nearly all groups have, unless they are below their figure.
    pub collapse: Option<Collapse>,
    /// The fault that the bandwidth points to, in any group that is below its figure.
    pub cause: Option<&'a str>,
    /// That of the topology's rings.
    pub ceiling_gb_s: Option<f32>,
    pub traffic: Option<Traffic>,
    #[serde(skip)]
    pub(super) figure: Option<&'a Figure>,
    /// Those for which there would be a figure.
    #[serde(skip)]
    pub(super) fabrics: Vec<&'a str>,
}

#[derive(Serialize)]
pub struct LowGroup<'a> {
    pub hosts: &'a [String],
    pub bytes: u64,
    pub busbw_gb_s: f64,
    pub expected_gb_s: f64,
    pub cause: Option<&'a str>,
    /// Whether each of its hosts is also in a group that is not low.
    #[serde(skip)]
    pub(super) are_hosts_cleared: bool,
}

impl<'a> Bandwidth<'a> {
    pub fn all(run: &'a Run, figures: &'a Figures) -> Vec<Self> {
        if run.is_recording() {
            return Vec::new();
        }
        let tests = reading::tests(run, &figures.inventory(run));
        let mut all = Vec::from_iter(
            tests.into_iter().filter_map(|(test, groups)| Self::of(test, &groups, run, figures)),
        );
        reading::drop_chance_causes(
            all.iter_mut().flat_map(|it| &mut it.low).map(|it| (it.hosts, &mut it.cause)),
        );
        all.iter_mut().for_each(|it| it.cause = it.low.iter().find_map(|group| group.cause));
        all
    }

    fn of(test: Test, groups: &[Vec<&'a Row>], run: &'a Run, figures: &'a Figures) -> Option<Self> {
        let curve = figures.curve(&test.machine, test.engine, test.collective);
        let mut readings = Vec::from_iter(groups.iter().filter_map(|rows| Reading::of(rows, &curve)));
        readings.sort_by(|a, b| a.rate.gb_s.total_cmp(&b.rate.gb_s));
        let Reading { rate, standing, figure, .. } = *readings.get(readings.len() / 2)?;
        let held = figure.filter(|_| standing != Standing::OtherSizes);
        let (low, others): (Vec<&Reading>, Vec<_>) =
            readings.iter().partition(|it| it.standing == Standing::Low);
        let cleared = HashSet::<_>::from_iter(others.iter().flat_map(|it| hosts(run, it.rate.row)));
        let collapse = Collapse::shared_by(groups).filter(|_| !others.is_empty());
        let low = low.into_iter().filter_map(|it| {
            Some(LowGroup {
                hosts: hosts(run, it.rate.row),
                bytes: it.rate.row.cell.bytes,
                busbw_gb_s: it.rate.gb_s,
                expected_gb_s: it.figure?.busbw_gb_s,
                cause: it.cause,
                are_hosts_cleared: hosts(run, it.rate.row).iter().all(|host| cleared.contains(host)),
            })
        });
        let topology =
            run.info.topologies.iter().find(|it| (it.engine, it.split) == (test.engine, test.split));
        Some(Self {
            groups: readings.len(),
            bytes: rate.row.cell.bytes,
            busbw_gb_s: rate.gb_s,
            range_gb_s: [readings.first()?, readings.last()?].map(|it| it.rate.gb_s),
            expected_gb_s: held.map(|it| it.busbw_gb_s),
            source: held.map(|it| it.source.as_str()),
            status: readings.iter().map(|it| it.standing).max()?,
            low: low.collect(),
            collapse,
            cause: None,
            ceiling_gb_s: topology.and_then(|it| it.ceiling_gb_s),
            traffic: Traffic::of(rate.row, &test.machine),
            figure,
            fabrics: figures.fabrics(&test.machine, test.engine, test.collective),
            test,
        })
    }
}
