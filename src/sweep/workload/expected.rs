//! Inputs whose reduction has the same bits in every order, and those bits.
//!
//! The arithmetic here is on whole numbers and `f64`, with an encoder of its own. It shares nothing with the
//! executors, so that a mistake there cannot hide by being made twice.

use collbench_core::collective::{DataType, ReduceOp};
use fastrand::Rng;

/// What the inputs are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Copy,
    Reduce(ReduceOp),
    /// Sums of any this many elements, wherever they come from.
    AnySum(u64),
}

/// A rank's scalar under `premulsum`.
pub fn scalar(rank: u32) -> u64 {
    1 + u64::from(rank % 2)
}

/// Draws one element for each rank into `inputs`, and returns the bits of their reduction.
pub fn draw(dtype: DataType, purpose: Purpose, rng: &mut Rng, inputs: &mut [u64]) -> u64 {
    match (Format::of(dtype), purpose) {
        (Some(format), Purpose::Reduce(op)) => {
            let mut values = vec![0.0; inputs.len()];
            let result = format.draw(op, rng, &mut values);
            inputs.iter_mut().zip(values).for_each(|(input, value)| *input = format.encode(value));
            format.encode(result)
        }
        (Some(format), Purpose::AnySum(terms)) => {
            inputs.fill_with(|| {
                format.encode(rng.u64(1..=(format.largest_whole() / terms.max(1)).max(1)) as f64)
            });
            0
        }
        _ => {
            // Even factors would soon make every product 0.
            let odd = u64::from(purpose == Purpose::Reduce(ReduceOp::Prod));
            inputs.fill_with(|| truncate(dtype, i128::from(rng.u64(..) | odd)));
            if let Purpose::Reduce(op) = purpose { reduce_integers(dtype, op, inputs) } else { 0 }
        }
    }
}

/// The sum of elements that were drawn for [`Purpose::AnySum`].
pub fn sum(dtype: DataType, terms: impl Iterator<Item = u64>) -> u64 {
    match Format::of(dtype) {
        Some(format) => format.encode(terms.map(|bits| format.decode(bits)).sum()),
        None => truncate(dtype, terms.map(i128::from).sum()),
    }
}

/// Whether a sum of this many non-zero elements can be exact.
pub fn can_sum(dtype: DataType, terms: u64) -> bool {
    Format::of(dtype).is_none_or(|format| terms <= format.largest_whole())
}

fn truncate(dtype: DataType, value: i128) -> u64 {
    value.rem_euclid(1 << (8 * dtype.bytes())) as u64
}

fn reduce_integers(dtype: DataType, op: ReduceOp, inputs: &[u64]) -> u64 {
    let modulus = 1i128 << (8 * dtype.bytes());
    let value = |bits: u64| {
        i128::from(bits)
            - if dtype.is_signed_integer() && i128::from(bits) >= modulus / 2 { modulus } else { 0 }
    };
    let values = inputs.iter().map(|&bits| value(bits));
    let result = match op {
        ReduceOp::Sum => values.sum(),
        ReduceOp::Prod => values.fold(1, i128::wrapping_mul),
        ReduceOp::Min => values.min().unwrap_or_default(),
        ReduceOp::Max => values.max().unwrap_or_default(),
        ReduceOp::Avg => value(truncate(dtype, values.sum())) / inputs.len() as i128,
        ReduceOp::PreMulSum => values.zip(0..).map(|(value, rank)| value * i128::from(scalar(rank))).sum(),
    };
    truncate(dtype, result)
}

/// A binary floating-point format.
#[derive(Clone, Copy)]
pub struct Format {
    exponent_bits: i32,
    /// Counting the hidden bit.
    precision: i32,
}

impl Format {
    pub fn of(dtype: DataType) -> Option<Self> {
        let (exponent_bits, precision) = match dtype {
            DataType::F8E4M3 => (4, 4),
            DataType::F8E5M2 => (5, 3),
            DataType::F16 => (5, 11),
            DataType::Bf16 => (8, 8),
            DataType::F32 => (8, 24),
            DataType::F64 => (11, 53),
            _ => return None,
        };
        Some(Self { exponent_bits, precision })
    }

    /// Also the highest exponent at which every significand is finite.
    fn bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    /// Every whole number up to this is exact.
    fn largest_whole(self) -> u64 {
        (1 << self.precision) - 1
    }

    /// The bits of the nearest value, ties to even. It must not overflow.
    pub fn encode(self, value: f64) -> u64 {
        let stored = self.precision - 1;
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(1 - self.bias());
        let significand = (value.abs() / power(exponent) * power(stored)).round_ties_even() as u64;
        // The hidden bit, or a carry out of rounding, adds itself to the exponent field.
        let magnitude = (((exponent + self.bias() - 1) as u64) << stored) + significand;
        u64::from(value.is_sign_negative()) << (self.exponent_bits + stored) | magnitude
    }

    /// The value of finite bits.
    pub fn decode(self, bits: u64) -> f64 {
        let stored = self.precision - 1;
        let field = (bits >> stored) as i32 & ((1 << self.exponent_bits) - 1);
        let significand = bits & ((1 << stored) - 1) | u64::from(field > 0) << stored;
        let sign = if bits >> (self.exponent_bits + stored) == 0 { 1.0 } else { -1.0 };
        sign * significand as f64 / power(stored) * power(field.max(1) - self.bias())
    }

    /// Fills `values`, which start as zeros, and returns their reduction.
    fn draw(self, op: ReduceOp, rng: &mut Rng, values: &mut [f64]) -> f64 {
        // A new order for each element, so that a rank which adds nothing to one matters in others.
        let mut order: Vec<usize> = (0..values.len()).collect();
        rng.shuffle(&mut order);
        let sign = |rng: &mut Rng| if rng.bool() { 1.0 } else { -1.0 };
        let significand = |rng: &mut Rng| {
            rng.u64(1 << (self.precision - 1)..=self.largest_whole()) as f64 / power(self.precision - 1)
        };
        let unit = sign(rng) * power(rng.i32(-3..=3));
        match op {
            ReduceOp::Min | ReduceOp::Max => {
                values.fill_with(|| sign(rng) * significand(rng) * power(rng.i32(-3..=3)));
                values.iter().copied().fold(values[0], if op == ReduceOp::Min { f64::min } else { f64::max })
            }
            ReduceOp::Sum => {
                // Each half's total is exact, so every partial sum is. The totals differ, so the result is not 0.
                let (plus, minus) = order.split_at(order.len().div_ceil(2));
                let larger = self.share(rng, plus, self.largest_whole(), |_| 1, unit, values);
                (larger - self.share(rng, minus, larger - 1, |_| 1, -unit, values)) as f64 * unit
            }
            ReduceOp::PreMulSum => {
                self.share(rng, &order, self.largest_whole(), scalar, unit, values) as f64 * unit
            }
            ReduceOp::Prod => {
                let mut room = self.bias();
                for (position, &rank) in order.iter().enumerate() {
                    let exponent = rng.i32(1..=3).min(room);
                    room -= exponent;
                    values[rank] =
                        sign(rng) * power(exponent) * if position == 0 { significand(rng) } else { 1.0 };
                }
                values.iter().product()
            }
            ReduceOp::Avg => {
                // Both products are exact, so there is one rounding, whatever the order.
                order.iter().take(2).for_each(|&rank| values[rank] = power(rng.i32(0..=3)));
                let share = self.decode(self.encode(1.0 / values.len() as f64));
                values.iter().map(|value| value * share).sum()
            }
        }
    }

    /// Gives `ranks` whole multiples of `unit` whose weighted total is at most `limit`, and returns that total.
    fn share(
        self,
        rng: &mut Rng,
        ranks: &[usize],
        limit: u64,
        weight: fn(u32) -> u64,
        unit: f64,
        values: &mut [f64],
    ) -> u64 {
        let mut total = 0;
        for &rank in ranks {
            let weight = weight(rank as u32);
            let amount =
                rng.u64(1..=(limit / ranks.len() as u64 / weight).max(1)).min((limit - total) / weight);
            total += amount * weight;
            values[rank] = if amount == 0 { 0.0 } else { amount as f64 * unit };
        }
        total
    }
}

/// 2 to a normal exponent.
fn power(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoder_agrees_with_the_crates() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..20_000 {
            let value = f64::from((rng.f32() - 0.5) * 2f32.powi(rng.i32(-12..8)));
            for dtype in DataType::ALL.iter().copied().filter(|dtype| !dtype.is_integer()) {
                let format = Format::of(dtype).unwrap();
                let bits = format.encode(value);
                assert_eq!(bits, truncate(dtype, dtype.repeated_bits(value).into()), "{value} as {dtype}");
                assert_eq!(format.encode(format.decode(bits)), bits);
            }
        }
    }

    #[test]
    fn float_results_are_the_same_in_any_order_with_rounding_at_every_hop() {
        let mut rng = Rng::with_seed(2);
        for (&dtype, &op) in
            DataType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (dtype, op)))
        {
            let Some(format) = Format::of(dtype) else { continue };
            let round = |value| format.decode(format.encode(value));
            for ranks in [1, 2, 3, 8, 17, 64].repeat(20).into_iter().chain([1025, 12_000, 16_384]) {
                let mut inputs = vec![0; ranks];
                let wanted = draw(dtype, Purpose::Reduce(op), &mut rng, &mut inputs);
                let factor = |rank| match op {
                    ReduceOp::Avg => round(1.0 / ranks as f64),
                    ReduceOp::PreMulSum => scalar(rank) as f64,
                    _ => 1.0,
                };
                let mut values: Vec<f64> = inputs
                    .iter()
                    .zip(0..)
                    .map(|(&bits, rank)| round(format.decode(bits) * factor(rank)))
                    .collect();
                while values.len() > 1 {
                    let [a, b] = [(); 2].map(|()| values.swap_remove(rng.usize(..values.len())));
                    values.push(round(match op {
                        ReduceOp::Prod => a * b,
                        ReduceOp::Min => a.min(b),
                        ReduceOp::Max => a.max(b),
                        _ => a + b,
                    }));
                }
                assert_eq!(format.encode(values[0]), wanted, "{dtype} {op} on {ranks} ranks");
                // Only where the type is too narrow for the average's factor does every order give 0.
                assert_eq!(values[0] == 0.0, factor(0) == 0.0, "{dtype} {op} on {ranks} ranks");
                assert!(values[0] != 0.0 || ranks > 64);
            }
        }
    }

    #[test]
    fn integers_wrap_and_averages_round_toward_zero() {
        assert_eq!(reduce_integers(DataType::U8, ReduceOp::Sum, &[200, 100]), 44);
        assert_eq!(reduce_integers(DataType::I8, ReduceOp::Avg, &[0xf9, 0]), 0xfd);
        assert_eq!(reduce_integers(DataType::I8, ReduceOp::Min, &[0x80, 1]), 0x80);
        assert_eq!(reduce_integers(DataType::U8, ReduceOp::Min, &[0x80, 1]), 1);
    }
}
