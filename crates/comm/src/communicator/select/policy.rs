//! What the settings say about `auto`. Every rank follows rank 0's, so that all choose alike.

use std::collections::BTreeMap;

use collbench_core::Result;
use collbench_core::collective::Collective;
use collbench_core::settings::tuner::{Rule, RuleFile};
use collbench_core::settings::{Restriction, Settings};
use collbench_topology::Dialect;

use super::CallTotals;
use super::one_device::JobSize;
use super::thresholds::Thresholds;

pub struct Policy {
    restrictions: BTreeMap<Collective, Restriction>,
    tuner: RuleFile,
    pub thresholds: Option<Thresholds>,
}

impl Policy {
    pub fn new(settings: &Settings, tuner: RuleFile, dialect: Dialect) -> Result<Self> {
        let restriction = |&collective| Ok((collective, Restriction::read(settings, collective)?));
        Ok(Self {
            restrictions: Collective::ALL.iter().map(restriction).collect::<Result<_>>()?,
            tuner,
            thresholds: Thresholds::read(settings, dialect)?,
        })
    }

    pub fn restriction(&self, collective: Collective) -> &Restriction {
        &self.restrictions[&collective]
    }

    /// The tuner's rules for these calls, in order, each with its file and line.
    pub fn rules(&self, totals: &CallTotals, job_size: JobSize) -> impl Iterator<Item = (&Rule, String)> {
        let matches = move |rule: &Rule| {
            rule.collective == totals.collective
                && (rule.min_bytes..=rule.max_bytes).contains(&totals.bytes)
                && is_for(rule, job_size)
                && rule.calls.is_none_or(|calls| calls == totals.calls)
                && rule.registered.is_none_or(|registered| registered == totals.zero_copy)
        };
        let RuleFile { name, rules, lines, .. } = &self.tuner;
        rules
            .iter()
            .zip(lines)
            .filter(move |(rule, _)| matches(rule))
            .map(move |(rule, line)| (rule, format!("{name}:{line}")))
    }

    /// Why the tuner's file will do less than it seems to, if it will.
    pub fn doubts(&self, job_size: JobSize) -> Vec<String> {
        let RuleFile { name, rules, lines, warnings } = &self.tuner;
        let fits = |rule: &Rule| is_for(rule, job_size);
        let mut doubts = warnings.clone();
        if !name.is_empty() && !rules.iter().any(fits) {
            doubts.push(format!(
                "{name} has no rule for nRanks {} and nNodes {}",
                job_size.ranks, job_size.nodes
            ));
        }
        let obstacle =
            |rule: &Rule| rule.algorithm.refusal(rule.collective, Some(rule.protocol), job_size.nodes);
        let unusable = |(rule, line): (&Rule, &u32)| {
            Some(format!(
                "{name}:{line}: the native engine passes over this rule: {}",
                obstacle(rule).filter(|_| fits(rule))?
            ))
        };
        doubts.extend(rules.iter().zip(lines).find_map(unusable));
        doubts
    }
}

fn is_for(rule: &Rule, JobSize { ranks, nodes, .. }: JobSize) -> bool {
    rule.nodes.is_none_or(|wanted| wanted == nodes) && rule.ranks.is_none_or(|wanted| wanted == ranks)
}
