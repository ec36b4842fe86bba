//! 8-bit floats to and from `f32` without branches or tables, so that loops over them are vectorised.

/// A format with `MANTISSA` stored bits: 3 is e4m3, which has no infinity, and 2 is e5m2.
pub struct Float8<const MANTISSA: u32>;

impl<const MANTISSA: u32> Float8<MANTISSA> {
    const BIAS: u32 = (1 << (6 - MANTISSA)) - 1;
    const SHIFT: u32 = 23 - MANTISSA;
    /// Turns an exponent of this format, once shifted, into one of `f32`.
    const REBIAS: u32 = (127 - Self::BIAS) << 23;
    const LARGEST: u32 = if MANTISSA == 3 { 0x7e } else { 0x7b };
    /// The smallest step, as an `f32` exponent field.
    const STEP_EXPONENT: u32 = 128 - Self::BIAS - MANTISSA;

    #[inline(always)]
    pub fn widen(bits: u8) -> f32 {
        let magnitude = u32::from(bits & 0x7f);
        let subnormal = (magnitude as i32 as f32 * f32::from_bits(Self::STEP_EXPONENT << 23)).to_bits();
        let finite =
            if magnitude >> MANTISSA == 0 { subnormal } else { (magnitude << Self::SHIFT) + Self::REBIAS };
        let special = if MANTISSA == 2 && magnitude == 0x7c { f32::INFINITY } else { f32::NAN };
        f32::from_bits(
            if magnitude > Self::LARGEST { special.to_bits() } else { finite } | u32::from(bits & 0x80) << 24,
        )
    }

    /// Rounds to the nearest value, ties to even, and saturates as the GPU does.
    #[inline(always)]
    pub fn narrow(value: f32) -> u8 {
        let magnitude = (value.to_bits() & 0x7fff_ffff).min((Self::LARGEST << Self::SHIFT) + Self::REBIAS);
        // Adding a number whose last place is the smallest step makes the hardware do the rounding.
        let anchor = (Self::STEP_EXPONENT + 23) << 23;
        let subnormal = (f32::from_bits(magnitude) + f32::from_bits(anchor)).to_bits().wrapping_sub(anchor);
        let half_less_one = (1 << (Self::SHIFT - 1)) - 1;
        let normal = (magnitude + half_less_one + (magnitude >> Self::SHIFT & 1)).wrapping_sub(Self::REBIAS)
            >> Self::SHIFT;
        let rounded = if magnitude < Self::REBIAS + (1 << 23) { subnormal } else { normal };
        (if value.is_nan() { 0x7f } else { rounded | value.to_bits() >> 24 & 0x80 }) as u8
    }
}
