//! The time that a size should take, going by the same setting's times at the sizes next to it.
//!
//! Time is a straight line in size, apart from a few bends and steps where the engine changes its ways. So a size
//! agrees with the sizes below it, or with those above, or lies between what the two sides predict.

/// One setting's time at another size, with room for its noise.
#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    pub bytes: u64,
    pub time: Interval,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub least_us: f64,
    pub most_us: f64,
}

/// No more than this many sizes on a side are used.
pub const REACH: usize = 3;

/// With sizes on one side only, a bend cannot be seen coming, so the time may be this much further off.
const ONE_SIDED: f64 = 1.1;
/// With three sizes or fewer, a step cannot be told from a stray either.
const FEW_SIZES: f64 = 1.3;

/// Each side starts with the nearest size. `None` if there is none.
pub fn expected(bytes: u64, below: &[Neighbour], above: &[Neighbour]) -> Option<Interval> {
    // So few sizes cannot show which of two is wrong, only that both cannot be right.
    let possible = || {
        let nearest = below.first().into_iter().chain(above.first());
        Some(nearest.map(|near| near.possible(bytes)).reduce(Interval::overlap)?.widened(FEW_SIZES))
    };
    lines(bytes, below, above, ONE_SIDED).or_else(possible)
}

/// The same without room for a bend that no other size shows. `None` with fewer than three sizes.
pub fn in_line(bytes: u64, below: &[Neighbour], above: &[Neighbour]) -> Option<Interval> {
    lines(bytes, below, above, 1.0)
}

fn lines(bytes: u64, below: &[Neighbour], above: &[Neighbour], one_sided: f64) -> Option<Interval> {
    let predictions = match (below, above) {
        ([low, lower, ..], [high, higher, ..]) => {
            vec![low.extended(lower, bytes), high.extended(higher, bytes), low.between(high, bytes)]
        }
        ([lone], [near, far, ..]) | ([near, far, ..], [lone]) => {
            vec![near.extended(far, bytes), lone.scaled_like(near, far, bytes), near.between(lone, bytes)]
        }
        // The nearest size may itself be the odd one, so the next two are asked as well.
        ([], [near, middle, far, ..]) | ([near, middle, far, ..], []) => {
            vec![near.extended(middle, bytes).widened(one_sided), middle.extended(far, bytes)]
        }
        _ => Vec::new(),
    };
    predictions.into_iter().reduce(Interval::hull)
}

/// How far a time lies from the straight line between the sizes on either side.
pub struct Residual {
    pub line_us: f64,
    log_ratio: f64,
    /// Its variance over that of one time, since the line has noise too.
    inflation: f64,
}

/// That of the middle one of three rising sizes, each in bytes and microseconds.
pub fn residual([(low, below_us), (middle, time_us), (high, above_us)]: [(u64, f64); 3]) -> Residual {
    let share = (middle - low) as f64 / (high - low) as f64;
    let parts_us = [(1.0 - share) * below_us, share * above_us];
    let line_us = parts_us[0] + parts_us[1];
    let inflation = 1.0 + (parts_us[0].hypot(parts_us[1]) / line_us).powi(2);
    Residual { line_us, log_ratio: (time_us / line_us).ln(), inflation }
}

impl Residual {
    /// As one draw of a time's noise, if the curve is really straight.
    pub fn noise(&self) -> f64 {
        self.log_ratio / self.inflation.sqrt()
    }

    /// The same if the curve really bends as another does, such as a like setting's or the same one's in another run.
    pub fn noise_beside(&self, other: &Self) -> f64 {
        (self.log_ratio - other.log_ratio) / (self.inflation + other.inflation).sqrt()
    }
}

#[derive(Clone, Copy, Default)]
pub struct ChanceError {
    /// The share by which chance has lengthened a time.
    pub share: f64,
    /// From 1 down to 0, as sizes lie further from the line than noise explains. It has shrunk `share` already.
    pub weight: f64,
}

/// That of the time at position `at`, going by a straight line fitted to all the sizes. A real bend or step has none.
pub fn chance_error(sizes: &[(u64, f64)], at: usize, noise: f64) -> ChanceError {
    const LEAST_SIZES: usize = 5;
    // Least squares of relative errors: `latency * u + rate * v` should be 1 at each size.
    let terms = Vec::from_iter(sizes.iter().map(|&(bytes, time_us)| (1.0 / time_us, bytes as f64 / time_us)));
    let sum = |term: &dyn Fn(f64, f64) -> f64| terms.iter().map(|&(u, v)| term(u, v)).sum::<f64>();
    let (uu, uv, vv) = (sum(&|u, _| u * u), sum(&|u, v| u * v), sum(&|_, v| v * v));
    let (us, vs, determinant) = (sum(&|u, _| u), sum(&|_, v| v), uu * vv - uv * uv);
    let (latency, rate) = ((us * vv - vs * uv) / determinant, (vs * uu - us * uv) / determinant);
    let error = |u: f64, v: f64| 1.0 - latency * u - rate * v;
    // Chance alone seldom gives more than twice the expected sum of squares.
    let explained = 2.0 * (sizes.len() as f64 - 2.0) * noise * noise;
    let weight = (explained / sum(&|u, v| error(u, v).powi(2))).min(1.0);
    let share = weight * error(terms[at].0, terms[at].1);
    if sizes.len() >= LEAST_SIZES && share.is_finite() {
        ChanceError { share, weight }
    } else {
        ChanceError::default()
    }
}

impl Interval {
    pub fn at(time_us: f64) -> Self {
        Self { least_us: time_us, most_us: time_us }
    }

    pub fn hull(self, other: Self) -> Self {
        Self { least_us: self.least_us.min(other.least_us), most_us: self.most_us.max(other.most_us) }
    }

    /// If they do not meet, every time lies outside it.
    fn overlap(self, other: Self) -> Self {
        Self { least_us: self.least_us.max(other.least_us), most_us: self.most_us.min(other.most_us) }
    }

    pub fn widened(self, factor: f64) -> Self {
        Self { least_us: self.least_us / factor, most_us: self.most_us * factor }
    }

    /// How many times too long or too short a time is. It is 1 for one inside.
    pub fn excess(self, time_us: f64) -> f64 {
        (time_us / self.most_us).max(self.least_us / time_us).max(1.0)
    }

    pub fn middle_us(self) -> f64 {
        (self.least_us * self.most_us).sqrt()
    }
}

impl Neighbour {
    fn size(&self) -> f64 {
        self.bytes.max(1) as f64
    }

    /// A larger call takes no less time, and no more time for each byte.
    fn possible(&self, bytes: u64) -> Interval {
        let ratio = bytes.max(1) as f64 / self.size();
        Interval {
            least_us: self.time.least_us * ratio.min(1.0),
            most_us: self.time.most_us * ratio.max(1.0),
        }
    }

    /// The straight line from `far` through this size, as far as that is possible.
    pub fn extended(&self, far: &Self, bytes: u64) -> Interval {
        let steps = (bytes as f64 - self.bytes as f64) / (self.bytes as f64 - far.bytes as f64);
        let bounds = self.possible(bytes);
        let line = |near_us: f64, far_us: f64| {
            (near_us + steps * (near_us - far_us)).max(bounds.least_us).min(bounds.most_us)
        };
        Interval {
            least_us: line(self.time.least_us, far.time.most_us),
            most_us: line(self.time.most_us, far.time.least_us),
        }
    }

    /// The straight line to another size.
    pub fn between(&self, other: &Self, bytes: u64) -> Interval {
        let share = (bytes as f64 - self.bytes as f64) / (other.bytes as f64 - self.bytes as f64);
        let line = |own_us: f64, other_us: f64| own_us + share * (other_us - own_us);
        Interval {
            least_us: line(self.time.least_us, other.time.least_us),
            most_us: line(self.time.most_us, other.time.most_us),
        }
    }

    /// This time, growing with the size as fast as that of two others does.
    fn scaled_like(&self, one: &Self, other: &Self, bytes: u64) -> Interval {
        let power = (one.time.middle_us() / other.time.middle_us()).ln() / (one.size() / other.size()).ln();
        let factor = (bytes.max(1) as f64 / self.size()).powf(power.clamp(0.0, 1.0));
        Interval { least_us: self.time.least_us * factor, most_us: self.time.most_us * factor }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The positions of the times that are over 15% from what the others predict. Each size doubles the last.
    fn odd(times_us: &[f64]) -> Vec<usize> {
        let all =
            (0..).zip(times_us).map(|(at, &time)| Neighbour { bytes: 1024 << at, time: Interval::at(time) });
        let all = Vec::from_iter(all);
        let is_odd = |&at: &usize| {
            let below = Vec::from_iter(all[..at].iter().rev().copied());
            expected(all[at].bytes, &below, &all[at + 1..]).is_some_and(|it| it.excess(times_us[at]) > 1.15)
        };
        (0..all.len()).filter(is_odd).collect()
    }

    #[test]
    fn one_odd_time_is_found_wherever_it_lies_and_its_neighbours_are_not() {
        let line = Vec::from_iter((0..12).map(|at| 20.0 + f64::from(1 << at)));
        for (at, factor) in (0..12).flat_map(|at| [0.01, 0.5, 2.0, 20.0].map(|factor| (at, factor))) {
            let mut times_us = line.clone();
            times_us[at] *= factor;
            assert_eq!(odd(&times_us), [at], "{factor}");
        }
    }

    #[test]
    fn a_dip_within_the_noise_is_put_down_to_chance_and_a_real_one_is_not() {
        let error = |factor: f64, noise| {
            let time_us = |at| (20.0 + f64::from(1 << at)) * if at == 4 { factor } else { 1.0 };
            chance_error(&Vec::from_iter((0..9).map(|at| (1024 << at, time_us(at)))), 4, noise).share
        };
        assert!(error(1.0, 0.02).abs() < 1e-9);
        assert!((-0.04..-0.03).contains(&error(0.96, 0.02)));
        assert!(error(0.96, 0.002).abs() < 0.002 && error(0.5, 0.02).abs() < 0.01);
    }

    #[test]
    fn steps_bends_and_slow_ranges_are_not_odd() {
        let step = [68.0, 72.0, 78.0, 81.0, 82.0, 84.0, 162.0, 169.0, 179.0, 202.0, 243.0, 345.0, 637.0];
        let bend = [20.0, 20.0, 22.0, 23.0, 24.0, 25.0, 42.0, 64.0, 120.0, 177.0, 286.0, 488.0, 863.0];
        assert_eq!([odd(&step), odd(&bend), odd(&[20.0, 45.0])], [[0usize; 0]; 3]);
        assert_eq!(odd(&[1021.0, 2000.0, 700.0]), [1, 2]);
        for first in 0..11 {
            let slowed =
                |at| (20.0 + f64::from(1 << at)) * if (first..first + 2).contains(&at) { 5.0 } else { 1.0 };
            assert!(
                odd(&Vec::from_iter((0..12).map(slowed))).iter().all(|at| !(first..first + 2).contains(at))
            );
        }
    }
}
