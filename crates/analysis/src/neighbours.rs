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
    let predictions = match (below, above) {
        ([low, lower, ..], [high, higher, ..]) => {
            vec![low.extended(lower, bytes), high.extended(higher, bytes), low.between(high, bytes)]
        }
        ([lone], [near, far, ..]) | ([near, far, ..], [lone]) => {
            vec![near.extended(far, bytes), lone.scaled_like(near, far, bytes), near.between(lone, bytes)]
        }
        // The nearest size may itself be the odd one, so the next two are asked as well.
        ([], [near, middle, far, ..]) | ([near, middle, far, ..], []) => {
            vec![near.extended(middle, bytes).widened(ONE_SIDED), middle.extended(far, bytes)]
        }
        // So few sizes cannot show which of two is wrong, only that both cannot be right.
        ([low], [high]) => vec![low.possible(bytes).overlap(high.possible(bytes)).widened(FEW_SIZES)],
        ([], [near, ..]) | ([near, ..], []) => vec![near.possible(bytes).widened(FEW_SIZES)],
        ([], []) => Vec::new(),
    };
    predictions.into_iter().reduce(Interval::hull)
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
