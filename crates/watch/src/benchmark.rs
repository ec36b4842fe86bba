//! What a sweep of the same machine says of a call: how long it should take, and which rule it should follow.

use std::collections::BTreeMap;

use collbench_analysis::statistics::median;
use collbench_core::collective::{Algorithm, Collective, DataType};
use collbench_core::settings::tuner::Rule;
use collbench_profiler::watch::Member;
use collbench_run::{Engine, Row, Used};

/// NCCL drops channels that a call would not fill. With this much for each, it drops only a few, in rounding.
const FULL_CHANNEL_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub struct Benchmark {
    rows: Vec<Row>,
    rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuleUse {
    /// No rule covers the call, or NCCL does not say what it ran.
    None,
    Followed,
    Ignored,
}

impl RuleUse {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Followed => "followed",
            Self::Ignored => "ignored",
        }
    }
}

impl Benchmark {
    pub fn new(mut rows: Vec<Row>, mut rules: Vec<Rule>) -> Self {
        rows.retain(|row| row.cell.engine == Engine::Nccl && row.cell.aggregate == 1 && row.timing.is_some());
        rules.retain(Rule::suits_nccl);
        Self { rows, rules }
    }

    pub fn has_times(&self) -> bool {
        !self.rows.is_empty()
    }

    /// The time of the cells that ran as the call did, or else of those that were left to NCCL and do not say otherwise.
    pub(crate) fn time_us(
        &self,
        member: &Member,
        collective: Collective,
        bytes: u64,
        dtype: Option<DataType>,
        used: &Used,
    ) -> Option<f64> {
        let rows = Vec::from_iter(self.rows.iter().filter(|row| {
            let nodes = row.used.nccl_nodes.unwrap_or(row.cell.nodes);
            (row.cell.collective, row.cell.ranks, nodes) == (collective, member.ranks, member.nodes)
        }));
        let ran_alike = |row: &Row| {
            used.algorithm.is_some()
                && (&row.used.algorithm, row.used.protocol) == (&used.algorithm, used.protocol)
                && row.used.channels == used.channels
        };
        let was_left_to_nccl = |row: &Row| {
            let cell = &row.cell;
            let is_plain = cell.protocol.is_none() && cell.channels.is_none() && cell.env.is_baseline();
            cell.algorithm.is_auto() && is_plain
        };
        let choices: [&dyn Fn(&Row) -> bool; 2] = [&ran_alike, &was_left_to_nccl];
        choices.into_iter().find_map(|is_chosen| {
            let chosen = || rows.iter().copied().filter(|row| is_chosen(row));
            time_at(chosen().filter(|row| Some(row.cell.dtype) == dtype), bytes)
                .or_else(|| time_at(chosen(), bytes))
        })
    }

    pub(crate) fn rule_use(
        &self,
        member: &Member,
        collective: Collective,
        bytes: u64,
        used: &Used,
    ) -> RuleUse {
        let covers = |rule: &&Rule| {
            rule.collective == collective
                && (rule.min_bytes..=rule.max_bytes).contains(&bytes)
                && rule.ranks.is_none_or(|ranks| ranks == member.ranks)
                && rule.nodes.is_none_or(|nodes| nodes == member.nodes)
                && rule.calls.is_none_or(|calls| calls == 1)
        };
        let is_followed = |rule: &Rule| {
            (Some(rule.algorithm.into()), Some(rule.protocol)) == (used.algorithm.clone(), used.protocol)
                && rule.channels.zip(used.channels).is_none_or(|(asked, ran)| {
                    let is_full = matches!(rule.algorithm, Algorithm::Ring | Algorithm::Tree)
                        && bytes >= u64::from(asked) * FULL_CHANNEL_BYTES;
                    ran <= asked && (!is_full || ran >= asked - asked / 8)
                })
        };
        // Symmetric kernels have no protocol, and no tuner is asked about them.
        let rules = Vec::from_iter(self.rules.iter().filter(covers).filter(|_| used.protocol.is_some()));
        match rules.iter().any(|rule| is_followed(rule)) {
            true => RuleUse::Followed,
            // NCCL does not say whether a call's buffers are registered.
            false if rules.iter().all(|rule| rule.registered.is_some()) => RuleUse::None,
            false => RuleUse::Ignored,
        }
    }
}

/// On the straight line between the nearest sizes. Nothing is known beyond those that were measured.
fn time_at<'a>(rows: impl Iterator<Item = &'a Row>, bytes: u64) -> Option<f64> {
    let mut times_us = BTreeMap::<u64, Vec<f64>>::new();
    rows.for_each(|row| {
        times_us.entry(row.cell.bytes).or_default().extend(row.timing.map(|it| it.median_us))
    });
    let point = |(&size, times_us): (&u64, &Vec<f64>)| Some((size as f64, median(times_us.iter().copied())?));
    let (below, below_us) = point(times_us.range(..=bytes).next_back()?)?;
    let (above, above_us) = point(times_us.range(bytes..).next()?)?;
    let share = if above > below { (bytes as f64 - below) / (above - below) } else { 0.0 };
    Some(below_us + share * (above_us - below_us))
}

#[cfg(test)]
mod tests {
    use collbench_core::settings::tuner;

    use super::RuleUse::{Followed, Ignored};
    use super::*;

    #[test]
    fn a_rule_is_followed_with_fewer_channels_only_where_nccl_would_drop_them() {
        let cases = [
            ("ring,simple,24,1,4", 32 << 20, 24, Followed),
            ("ring,simple,24,1,4", 32 << 20, 22, Followed),
            ("ring,simple,24,1,4", 32 << 20, 16, Ignored),
            ("ring,simple,24,1,4", 64 << 10, 2, Followed),
            ("ring,simple,24,1,4", 64 << 10, 32, Ignored),
            ("ring,simple,0,1,4", 32 << 20, 1, Followed),
            ("tree,ll,0,1,4,1,-1", 32 << 20, 1, Ignored),
            ("tree,ll,0,1,4,2,-1", 32 << 20, 1, RuleUse::None),
            ("tree,ll,0,1,4,-1,1", 32 << 20, 1, RuleUse::None),
        ];
        let member = Member { ranks: 4, nodes: 1, ..Member::default() };
        for (rule, bytes, channels, expected) in cases {
            let rules = tuner::parse("rules", &format!("allreduce,0,-1,{rule}")).unwrap().rules;
            let used = Used::of_nccl("RING", "SIMPLE", channels, 16);
            let found =
                Benchmark::new(Vec::new(), rules).rule_use(&member, Collective::AllReduce, bytes, &used);
            assert_eq!(found, expected, "{rule}, {bytes} bytes on {channels}");
        }
    }
}
