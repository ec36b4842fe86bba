//! The ranges of sizes that gain most from each part of the advice, and all that lose.

use super::env_gain::GainRange;
use super::{AdvisedRule, Recommendation};

/// The gains that are listed for the variables, for the limits and rules, and for each kind of buffer.
const MOST_GAINS: usize = 3;

impl Recommendation {
    /// Such as `2.60x as fast for allreduce of 1 MiB to 64 MiB, with the variables`. The losses come last.
    pub fn largest_gains(&self) -> Vec<String> {
        let of_env = self.env_gain.iter().map(|gain| ("the variables".to_string(), gain.ranges()));
        let of_buffers = self.buffers.iter().map(|it| (format!("{} buffers", it.buffers), it.gain.ranges()));
        let of_files = (!self.keeps_defaults()).then(|| (self.files_hold().to_string(), self.rule_ranges()));
        let mut listed = Vec::new();
        for (source, ranges) in of_env.chain(of_files).chain(of_buffers) {
            let ranges = ranges.into_iter().enumerate();
            let kept = ranges.filter(|(at, range)| *at < MOST_GAINS || range.speedup < 1.0);
            listed.extend(kept.map(|(_, range)| (range, source.clone())));
        }
        listed.sort_by(|a, b| b.0.speedup.total_cmp(&a.0.speedup));
        let line = |(GainRange { calls, speedup }, source): (GainRange, String)| match speedup < 1.0 {
            true => format!("{:.2}x as slow for {calls}, with {source}", 1.0 / speedup),
            false => format!("{speedup:.2}x as fast for {calls}, with {source}"),
        };
        listed.into_iter().filter(|_| self.wrong_defaults.is_none()).map(line).collect()
    }

    fn files_hold(&self) -> &'static str {
        match (self.has_limits(), self.has_rules()) {
            (true, true) => "the limits and rules",
            (true, false) => "the limits",
            (false, _) => "the rules",
        }
    }

    /// Those that differ from the defaults beyond the tolerance and the noise, from the greatest gain.
    fn rule_ranges(&self) -> Vec<GainRange> {
        let has_shapes = self.rules.iter().any(|rule| rule.shape != self.rules[0].shape);
        let range = |rule: &AdvisedRule| {
            let gain = if self.confirmation.is_some() { rule.confirmed } else { rule.gain.rules }?;
            let is_clear =
                gain.speedup.ln().abs() > self.basis.tolerance && !(gain.low..=gain.high).contains(&1.0);
            let shape = if has_shapes { format!(" for {}", rule.shape) } else { String::new() };
            let calls = format!("{} of {}{shape}", rule.collective, rule.sizes());
            (is_clear && (rule.is_forced() || self.has_limits()))
                .then_some(GainRange { calls, speedup: gain.speedup })
        };
        let mut ranges = Vec::from_iter(self.rules.iter().filter_map(range));
        ranges.sort_by(|a, b| b.speedup.total_cmp(&a.speedup));
        ranges
    }
}
