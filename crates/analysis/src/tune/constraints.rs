//! What the advice may not do, whatever the rows say.

use collbench_core::settings::Settings;

use super::calls::Subject;
use super::{AdvisedRule, Barred, Recommendation};

#[derive(Clone, Debug, Default)]
pub struct Constraints {
    /// Those of NCCL under which the defaults were measured, and so those of the job.
    pub settings: Settings,
    pub without_limits: bool,
    /// The ranges that must be left to the engine.
    pub without_rules: Vec<AdvisedRule>,
    /// What went wrong in other rows than those given.
    pub barred: Vec<Barred>,
}

impl Constraints {
    /// Where confirming has withdrawn something, no later advice from the same rows goes beyond what it kept.
    pub fn keep_to(&mut self, confirmed: &Recommendation) {
        if confirmed.confirmation.as_ref().is_some_and(|confirmation| !confirmation.withdrawn.is_empty()) {
            self.without_limits |= !confirmed.has_limits();
            self.without_rules.extend(confirmed.rules.iter().filter(|rule| !rule.is_forced()).cloned());
            self.barred.extend(confirmed.barred.iter().cloned());
        }
    }

    pub fn forbids_rule(&self, subject: Subject, bytes: u64) -> bool {
        self.without_rules.iter().any(|range| {
            (range.collective, range.shape) == (subject.collective, subject.shape) && range.covers(bytes)
        })
    }

    /// Cuts out the forbidden parts of rules, which may lie between the sizes measured.
    pub fn cut(&self, mut rules: Vec<AdvisedRule>, limit: Option<u32>) -> Vec<AdvisedRule> {
        for range in &self.without_rules {
            let parts = |rule: AdvisedRule| match rule.within(range).filter(|_| rule.is_forced()) {
                None => vec![rule],
                Some(inside) => {
                    let below = (rule.min_bytes < inside.min_bytes)
                        .then(|| AdvisedRule { max_bytes: inside.min_bytes - 1, ..rule.clone() });
                    let above = (inside.max_bytes < rule.max_bytes)
                        .then(|| AdvisedRule { min_bytes: inside.max_bytes + 1, ..rule.clone() });
                    [below, Some(inside.left_to_engine(limit)), above].into_iter().flatten().collect()
                }
            };
            rules = AdvisedRule::merge_own(rules.into_iter().flat_map(parts).collect());
        }
        rules
    }
}
