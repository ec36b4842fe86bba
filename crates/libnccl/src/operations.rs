//! NCCL's numbers for types and reductions, and the sums with a scalar that a communicator has made.

use std::ffi::{c_int, c_void};

use collbench_core::collective::{DataType, ReduceOp};
use collbench_core::nccl_abi as abi;
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::communicators::{Handle, Rank, find};
use crate::errors::{answer, give, lacks};

/// `ncclNumOps`.
const FIRST_SCALED_SUM: usize = 5;

/// Each one's type and scalar, until it is destroyed.
#[derive(Default)]
pub struct ScaledSums(Vec<Option<(DataType, f64)>>);

pub fn data_type(number: c_int) -> Result<DataType> {
    let found = DataType::ALL.iter().find(|&&dtype| abi::data_type(dtype) == number);
    found.copied().ok_or_else(|| Error::Invalid(format!("{number} is not a data type")))
}

/// The operation, and its scalar if it has one.
pub fn reduce_op(number: c_int, dtype: DataType, rank: &Rank) -> Result<(ReduceOp, Option<f64>)> {
    if let Some(&op) = ReduceOp::ALL.iter().find(|&&op| abi::reduce_op(op) == Some(number)) {
        return Ok((op, None));
    }
    match *lock(&rank.scaled_sums).find(number)? {
        Some((own, scalar)) if own == dtype => Ok((ReduceOp::PreMulSum, Some(scalar))),
        _ => Err(Error::Invalid(format!("reduction {number} was made for another type than {dtype}"))),
    }
}

impl ScaledSums {
    fn find(&mut self, number: c_int) -> Result<&mut Option<(DataType, f64)>> {
        let found = (number as usize).checked_sub(FIRST_SCALED_SUM).and_then(|at| self.0.get_mut(at));
        found
            .filter(|it| it.is_some())
            .ok_or_else(|| Error::Invalid(format!("{number} is not a reduction of this communicator")))
    }

    fn add(&mut self, dtype: DataType, scalar: f64) -> c_int {
        let at = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        self.0.resize(self.0.len().max(at + 1), None);
        self.0[at] = Some((dtype, scalar));
        (FIRST_SCALED_SUM + at) as c_int
    }
}

/// The value of an element, from its bits.
fn value(dtype: DataType, bits: u64) -> Result<f64> {
    let value = match dtype {
        DataType::F16 => f16::from_bits(bits as u16).to_f64(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f64(),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        DataType::F64 => f64::from_bits(bits),
        DataType::F8E4M3 => F8E4M3::from_bits(bits as u8).to_f64(),
        DataType::F8E5M2 => F8E5M2::from_bits(bits as u8).to_f64(),
        // Products wrap, so only the bits count.
        _ if bits as i64 as f64 as i128 == i128::from(bits as i64) => bits as i64 as f64,
        _ => return Err(lacks("integer scalars of more than 53 bits")),
    };
    Ok(value)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: *mut c_int,
    scalar: *const c_void,
    dtype: c_int,
    residence: c_int,
    handle: Handle,
) -> c_int {
    answer("ncclRedOpCreatePreMulSum", || {
        let (rank, dtype, mut bits) = (find(handle)?, data_type(dtype)?, [0; 8]);
        if residence != abi::SCALAR_ON_HOST {
            return Err(lacks("scalars in GPU memory"));
        } else if scalar.is_null() {
            return Err(Error::Invalid("the scalar is null".into()));
        }
        // SAFETY: the caller gives one element on the host, and an out-pointer.
        unsafe {
            scalar.cast::<u8>().copy_to_nonoverlapping(bits.as_mut_ptr(), dtype.bytes() as usize);
            give(op, lock(&rank.scaled_sums).add(dtype, value(dtype, u64::from_le_bytes(bits))?))
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclRedOpDestroy(op: c_int, handle: Handle) -> c_int {
    answer("ncclRedOpDestroy", || lock(&find(handle)?.scaled_sums).find(op).map(|sum| *sum = None))
}
