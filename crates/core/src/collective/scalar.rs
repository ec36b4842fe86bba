//! The scalar by which a rank's input is multiplied.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::DataType;

impl DataType {
    /// `value` rounded to this type and repeated to fill 8 bytes. Integers are truncated, and wrap.
    pub fn repeated_bits(self, value: f64) -> u64 {
        let bits = match self {
            Self::F16 => f16::from_f32(round_to_odd(value)).to_bits().into(),
            Self::Bf16 => bf16::from_f32(round_to_odd(value)).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
            Self::F8E4M3 => F8E4M3::from_f64(value).to_bits().into(),
            Self::F8E5M2 => F8E5M2::from_f64(value).to_bits().into(),
            _ => value as i128 as u64,
        };
        let mask = u64::MAX >> (64 - 8 * self.bytes());
        (bits & mask) * (u64::MAX / mask)
    }
}

/// An `f32` that rounds to a narrower type as `value` would. `half` drops the low half of an `f64` unseen,
/// and so takes a value just above a tie for the tie.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    match nearest.to_bits() & 1 {
        0 if f64::from(nearest) < value => nearest.next_up(),
        0 if f64::from(nearest) > value => nearest.next_down(),
        _ => nearest,
    }
}
