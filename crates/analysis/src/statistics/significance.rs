//! How far beyond the noise a result must be, and how likely it is by chance.

/// The standard errors on either side of a 95% interval.
pub const Z_95: f64 = 1.96;
/// The chance that noise alone is reported, in either direction, in any of many tests.
const FALSE_ALARM_RATE: f64 = 0.05;

/// How many deviations a change must exceed, so that among `tests` all noise stays below (Bonferroni).
pub fn critical_value(tests: usize) -> f64 {
    // Both tails beyond z hold less than 2 φ(z) / z.
    let scale = tests.max(1) as f64 * (2.0 / std::f64::consts::PI).sqrt() / FALSE_ALARM_RATE;
    (0..20).fold(2.0, |z: f64, _| (2.0 * (scale / z).ln()).sqrt())
}

/// How much wider Student's distribution is than the normal one, for a deviation from so few sizes.
pub fn student_factor(sizes: usize, critical: f64) -> f64 {
    // Trimming, or taking only the gains, leaves about half the degrees of freedom.
    let freedom = sizes as f64 / 2.0;
    (freedom * (critical.powi(2) * (freedom - 1.5) / (freedom - 1.0).powi(2)).exp_m1()).sqrt() / critical
}

/// A bound on the tail of the binomial distribution (Chernoff's), which is exact when all trials succeed.
pub fn chance_of_at_least(successes: usize, trials: usize, chance: f64) -> f64 {
    let share = successes as f64 / trials as f64;
    if share <= chance {
        return 1.0;
    }
    let term = |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    (-(trials as f64) * (term(share, chance) + term(1.0 - share, 1.0 - chance))).exp()
}
