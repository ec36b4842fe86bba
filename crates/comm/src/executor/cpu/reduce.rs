//! Reductions on the host, written over short arrays that the compiler turns into vector instructions.

use std::ops::{Add, Mul};

use collbench_core::collective::{DataType, ReduceOp};
use collbench_schedule::flat::Reduction;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::float8::Float8;

/// The elements handled at once.
const LANES: usize = 32;

/// Each function takes a target, a source, one more argument and a length in bytes. The pointers need no
/// alignment, and the target may be a source.
pub struct Arithmetic {
    /// The argument is the other source.
    pub combine: unsafe fn(*mut u8, *const u8, *const u8, usize),
    /// The argument is the scalar, repeated to fill 8 bytes.
    pub scale: unsafe fn(*mut u8, *const u8, u64, usize),
    /// The argument is the divisor.
    pub divide: unsafe fn(*mut u8, *const u8, u64, usize),
}

impl Arithmetic {
    pub fn of(Reduction { dtype, op }: Reduction) -> Self {
        match dtype {
            DataType::I8 => Self::typed::<i8>(op),
            DataType::U8 => Self::typed::<u8>(op),
            DataType::I32 => Self::typed::<i32>(op),
            DataType::U32 => Self::typed::<u32>(op),
            DataType::I64 => Self::typed::<i64>(op),
            DataType::U64 => Self::typed::<u64>(op),
            DataType::F16 => Self::typed::<f16>(op),
            DataType::F32 => Self::typed::<f32>(op),
            DataType::F64 => Self::typed::<f64>(op),
            DataType::Bf16 => Self::typed::<bf16>(op),
            DataType::F8E4M3 => Self::typed::<Float8<3>>(op),
            DataType::F8E5M2 => Self::typed::<Float8<2>>(op),
        }
    }

    fn typed<E: Element>(op: ReduceOp) -> Self {
        let combine = match op {
            ReduceOp::Sum | ReduceOp::Avg | ReduceOp::PreMulSum => combine::<E, { ReduceOp::Sum as u8 }>,
            ReduceOp::Prod => combine::<E, { ReduceOp::Prod as u8 }>,
            ReduceOp::Min => combine::<E, { ReduceOp::Min as u8 }>,
            ReduceOp::Max => combine::<E, { ReduceOp::Max as u8 }>,
        };
        Self { combine, scale: scale::<E>, divide: divide::<E> }
    }
}

/// A type as it is stored, and the type in which it is combined.
trait Element {
    type Stored: Copy + Default;
    type Wide: Number;
    fn widen(stored: [Self::Stored; LANES]) -> [Self::Wide; LANES];
    fn narrow(wide: [Self::Wide; LANES]) -> [Self::Stored; LANES];
}

trait Number: Copy + Default {
    fn apply(self, op: u8, other: Self) -> Self;
    fn divided(self, divisor: u64) -> Self;
}

macro_rules! numbers {
    ($($type:ty),+; $sum:ident, $prod:ident, $quotient:ty) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply(self, op: u8, other: Self) -> Self {
                match ReduceOp::ALL[usize::from(op)] {
                    ReduceOp::Prod => self.$prod(other),
                    ReduceOp::Min => self.min(other),
                    ReduceOp::Max => self.max(other),
                    _ => self.$sum(other),
                }
            }

            #[inline(always)]
            fn divided(self, divisor: u64) -> Self {
                (<$quotient>::from(self) / divisor as $quotient) as Self
            }
        }

        impl Element for $type {
            type Stored = Self;
            type Wide = Self;

            #[inline(always)]
            fn widen(stored: [Self; LANES]) -> [Self; LANES] {
                stored
            }

            #[inline(always)]
            fn narrow(wide: [Self; LANES]) -> [Self; LANES] {
                wide
            }
        }
    )+};
}

numbers!(i8, i32, i64; wrapping_add, wrapping_mul, i64);
numbers!(u8, u32, u64; wrapping_add, wrapping_mul, u64);
numbers!(f32, f64; add, mul, f64);

impl Element for f16 {
    type Stored = Self;
    type Wide = f32;

    #[inline(always)]
    fn widen(stored: [Self; LANES]) -> [f32; LANES] {
        let mut wide = [0.0; LANES];
        stored.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow(wide: [f32; LANES]) -> [Self; LANES] {
        let mut stored = [Self::ZERO; LANES];
        stored.convert_from_f32_slice(&wide);
        stored
    }
}

impl Element for bf16 {
    type Stored = Self;
    type Wide = f32;

    #[inline(always)]
    fn widen(stored: [Self; LANES]) -> [f32; LANES] {
        each(|lane| f32::from_bits(u32::from(stored[lane].to_bits()) << 16))
    }

    #[inline(always)]
    fn narrow(wide: [f32; LANES]) -> [Self; LANES] {
        // The crate's conversion branches. A NaN made from bf16 operands has no low bits to round away.
        let round = |bits: u32| bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        each(|lane| Self::from_bits(round(wide[lane].to_bits()) as u16))
    }
}

impl<const MANTISSA: u32> Element for Float8<MANTISSA> {
    type Stored = u8;
    type Wide = f32;

    #[inline(always)]
    fn widen(stored: [u8; LANES]) -> [f32; LANES] {
        each(|lane| Self::widen(stored[lane]))
    }

    #[inline(always)]
    fn narrow(wide: [f32; LANES]) -> [u8; LANES] {
        each(|lane| Self::narrow(wide[lane]))
    }
}

/// Like `std::array::from_fn`, but sure to be inlined into a function that may use wider vectors.
#[inline(always)]
fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

unsafe fn combine<E: Element, const OP: u8>(
    target: *mut u8,
    first: *const u8,
    second: *const u8,
    bytes: usize,
) {
    // SAFETY: the caller gives three ranges of `bytes`.
    unsafe { map::<E>(target, [first, second], bytes, |a, b| a.apply(OP, b)) }
}

unsafe fn scale<E: Element>(target: *mut u8, source: *const u8, scalars: u64, bytes: usize) {
    // SAFETY: an element is at most 8 bytes, and the caller gives two ranges of `bytes`.
    unsafe {
        let scalar = E::widen([std::ptr::from_ref(&scalars).cast::<E::Stored>().read(); LANES])[0];
        map::<E>(target, [source; 2], bytes, |value, _| value.apply(ReduceOp::Prod as u8, scalar));
    }
}

unsafe fn divide<E: Element>(target: *mut u8, source: *const u8, divisor: u64, bytes: usize) {
    // SAFETY: the caller gives two ranges of `bytes`.
    unsafe { map::<E>(target, [source; 2], bytes, |value, _| value.divided(divisor)) }
}

/// Applies `function` to each pair of elements, with the widest vectors that the processor has.
///
/// # Safety
/// All three pointers must have room for `bytes`.
#[inline(always)]
unsafe fn map<E: Element>(
    target: *mut u8,
    sources: [*const u8; 2],
    bytes: usize,
    function: impl Fn(E::Wide, E::Wide) -> E::Wide,
) {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide<E: Element>(
            target: *mut u8,
            sources: [*const u8; 2],
            bytes: usize,
            function: impl Fn(E::Wide, E::Wide) -> E::Wide,
        ) {
            // SAFETY: the caller's promise is the same.
            unsafe { map_arrays::<E>(target, sources, bytes, function) }
        }
        // SAFETY: the processor has AVX2, and the caller vouches for the rest.
        return unsafe { wide::<E>(target, sources, bytes, function) };
    }
    // SAFETY: the caller's promise is the same.
    unsafe { map_arrays::<E>(target, sources, bytes, function) }
}

#[inline(always)]
unsafe fn map_arrays<E: Element>(
    target: *mut u8,
    sources: [*const u8; 2],
    bytes: usize,
    function: impl Fn(E::Wide, E::Wide) -> E::Wide,
) {
    let stride = size_of::<[E::Stored; LANES]>();
    let (whole, rest) = (bytes - bytes % stride, bytes % stride);
    let mut padded = [[E::Stored::default(); LANES]; 2];
    let [first, second] = padded.each_mut().map(|array| array.as_mut_ptr().cast::<u8>());
    // SAFETY: whole arrays lie inside the ranges, and the rest goes through `padded`. Any bits are a valid
    // element, and both sources are read before the target is written.
    unsafe {
        if rest > 0 {
            first.copy_from_nonoverlapping(sources[0].add(whole), rest);
            second.copy_from_nonoverlapping(sources[1].add(whole), rest);
        }
        for (target, [a, b], bytes) in [(target, sources, whole), (first, [first.cast_const(), second], rest)]
        {
            let mut offset = 0;
            while offset < bytes {
                let a = E::widen(a.add(offset).cast::<[E::Stored; LANES]>().read_unaligned());
                let b = E::widen(b.add(offset).cast::<[E::Stored; LANES]>().read_unaligned());
                target
                    .add(offset)
                    .cast::<[E::Stored; LANES]>()
                    .write_unaligned(E::narrow(each(|lane| function(a[lane], b[lane]))));
                offset += stride;
            }
        }
        target.add(whole).copy_from_nonoverlapping(first, rest);
    }
}
