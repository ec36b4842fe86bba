//! When a rule may be slower at a size than the engine's own choice, although its row is not.

use crate::statistics::{Estimate, Margin};
use crate::tune::evidence::{Curve, MOST_DISTURBED, Point, Series};
use crate::tune::setting::{JobSetting, Limit};

use super::ranges::{Z_IN_DOUBT, Z_RANGE, Z_RULE};

/// The bends of real curves seldom put a row in more doubt than this.
pub const FAR_OFF: f64 = 0.1;

/// A rule and the engine's own choice under a limit, at one size.
struct RuleAgainstOwn<'a> {
    series: &'a Series,
    limit: Limit,
    tolerance: f64,
    rule: &'a Curve,
    own: &'a Curve,
    at: usize,
    rule_point: Point,
    own_point: Point,
}

/// Whether a rule for a curve's setting may be slower at a size than leaving the choice to the engine.
pub fn may_lose(series: &Series, rule: &Curve, limit: Limit, at: usize, tolerance: f64) -> bool {
    let own = series.witnesses.iter().find(|it| it.setting == JobSetting::own(limit));
    let Some(own) = own.filter(|_| rule.setting.pair.is_some()) else { return false };
    let Some((rule_point, own_point)) = rule.points[at].zip(own.points[at]) else { return false };
    let comparison = RuleAgainstOwn { series, limit, tolerance, rule, own, at, rule_point, own_point };
    comparison.loses_at_worst()
        || comparison.loses_without_a_bend()
        || comparison.may_lose_in_a_gap()
        || comparison.rests_on_few_rows_beside_a_gap()
        || comparison.loses_to_a_like_setting()
        || comparison.is_far_off_and_unsupported()
}

impl RuleAgainstOwn<'_> {
    fn loses_at_worst(&self) -> bool {
        self.exceeds(self.z(), self.rule_point.at_worst_over(self.own_point))
    }

    /// Where one row alone shows a bend, the straight line must do too.
    fn loses_without_a_bend(&self) -> bool {
        let (rule, own) = (self.rule_point, self.own_point);
        let (bend, is_same) =
            (rule.lone_bend.max(-own.lone_bend), own.ran().is_some() && own.ran() == rule.ran());
        bend > 0.0 && !is_same && self.exceeds(Z_IN_DOUBT, rule.time.over(own.time).shifted(bend))
    }

    /// Nothing shows where in a gap a loss begins, or a gain ends.
    fn may_lose_in_a_gap(&self) -> bool {
        if self.rule_point.is_bridged {
            return self.loses_at_any(&self.nearest(|rule, _| !rule.is_bridged));
        }
        self.own_point.is_lost && {
            let sides = self.nearest(|rule, own| !rule.is_bridged && !own.is_bridged);
            self.gains_at_any(Z_RANGE, &sides) && sides.iter().any(|side| side.log > 0.0)
        }
    }

    /// Whether its gain comes from too few of the defaults' rows to outlast a disturbance, beside one that is missing.
    fn rests_on_few_rows_beside_a_gap(&self) -> bool {
        let Self { series, rule, own, at, .. } = *self;
        if self.limit.is_some() || !self.own_point.is_lone {
            return false;
        }
        let gains = |at: &usize| {
            rule.points[*at]
                .zip(own.points[*at])
                .is_some_and(|(rule, own)| !own.is_lost && self.exceeds(Z_RANGE, own.time.over(rule.time)))
        };
        let first = (0..=at).rev().take_while(gains).last();
        let Some((first, last)) = first.zip((at..series.sizes.len()).take_while(gains).last()) else {
            return false;
        };
        let is_missing = |at: usize| own.points[at].is_none_or(|it| it.is_lost);
        let lacks_below = if first == 0 { series.lacks_smallest } else { is_missing(first - 1) };
        let lacks_above =
            if last + 1 == series.sizes.len() { series.lacks_largest } else { is_missing(last + 1) };
        last - first < MOST_DISTURBED && (lacks_below || lacks_above)
    }

    /// Without its row, the engine may be as fast as it is on fewer channels, and if that is in doubt as any setting.
    fn loses_to_a_like_setting(&self) -> bool {
        let is_in_doubt = self.own_point.doubt < 0.0;
        let stands_in = |setting: JobSetting| match (setting.pair, setting.channels) {
            (None, Some(channels)) if self.limit.is_none_or(|limit| channels < limit) => {
                is_in_doubt || self.own_point.is_lone && self.limit.is_none()
            }
            _ => is_in_doubt && self.series.allows(setting, self.limit),
        };
        let others = self.series.witnesses.iter().filter(|it| stands_in(it.setting));
        let mut others =
            others.filter_map(|it| it.points[self.at]).filter(|it| is_in_doubt || !it.is_bridged);
        others.any(|other| self.exceeds(Z_RULE, self.rule_point.time.over(other.time.shifted(other.doubt))))
    }

    /// At an end or far off, a row may be more wrong than it seems, so only the nearest sure sizes speak for a rule.
    fn is_far_off_and_unsupported(&self) -> bool {
        let is_far_off = self.rule_point.doubt_against(self.own_point) > FAR_OFF;
        if self.own_point.doubt >= 0.0 && !is_far_off {
            return false;
        }
        let sides = self.nearest(|rule, own| own.doubt >= 0.0 && rule.doubt <= 0.0);
        (is_far_off || sides.len() == 1)
            && (!self.gains_at_any(self.z(), &sides) || self.loses_at_any(&sides))
    }

    /// The rule's time over the engine's, at the nearest size on each side whose points will do.
    fn nearest(&self, will_do: impl Fn(Point, Point) -> bool) -> Vec<Estimate> {
        let ratio = |at: usize| {
            let (rule, own) = self.rule.points[at].zip(self.own.points[at])?;
            will_do(rule, own).then(|| rule.time.over(own.time))
        };
        let sides =
            [(0..self.at).rev().find_map(ratio), (self.at + 1..self.series.sizes.len()).find_map(ratio)];
        sides.into_iter().flatten().collect()
    }

    fn gains_at_any(&self, z: f64, ratios: &[Estimate]) -> bool {
        ratios.iter().any(|ratio| self.exceeds(z, ratio.inverse()))
    }

    fn loses_at_any(&self, ratios: &[Estimate]) -> bool {
        ratios.iter().any(|&ratio| self.exceeds(Z_RANGE, ratio))
    }

    fn z(&self) -> f64 {
        let is_in_doubt = self.rule_point.doubt_against(self.own_point) > 0.0 || self.own_point.is_bridged;
        if is_in_doubt { Z_IN_DOUBT } else { Z_RANGE }
    }

    fn exceeds(&self, z: f64, ratio: Estimate) -> bool {
        Margin::new(self.tolerance, z).is_exceeded_by(ratio)
    }
}
