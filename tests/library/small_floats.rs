//! The narrow float types against the `half` and `float8` crates, with rounding, overflow and NaN.

use collbench::{Call, Config, DataType, Device, ReduceOp};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::{gpu, on_ranks};

fn widen(dtype: DataType, bits: u16) -> f32 {
    match dtype {
        DataType::F8E4M3 => F8E4M3::from_bits(bits as u8).to_f32(),
        DataType::F8E5M2 => F8E5M2::from_bits(bits as u8).to_f32(),
        DataType::F16 => f16::from_bits(bits).to_f32(),
        _ => bf16::from_bits(bits).to_f32(),
    }
}

fn round(dtype: DataType, value: f32) -> f32 {
    match dtype {
        DataType::F8E4M3 => F8E4M3::from_f32(value).to_f32(),
        DataType::F8E5M2 => F8E5M2::from_f32(value).to_f32(),
        DataType::F16 => f16::from_f32(value).to_f32(),
        _ => bf16::from_f32(value).to_f32(),
    }
}

/// All pairs of 8-bit patterns. In a 16-bit type they are the high byte, above a scrambled low one.
fn all_pairs_agree(device: &Device) {
    on_ranks(device, 2, &Config::default(), |rank| {
        for dtype in [DataType::F8E4M3, DataType::F8E5M2, DataType::F16, DataType::Bf16] {
            let size = dtype.bytes() as usize;
            let bits = |pair: u32, rank: u32| {
                let byte = (pair >> (8 * rank) & 0xff) as u16;
                if size == 1 {
                    byte
                } else {
                    byte << 8 | ((pair + rank).wrapping_mul(0x9e37_79b9) >> 24) as u16
                }
            };
            let own: Vec<u8> = (0..1 << 16)
                .flat_map(|pair| bits(pair, rank.number).to_le_bytes().into_iter().take(size))
                .collect();
            let (input, output) = (rank.buffer(&own), rank.buffer(&own));
            for &op in ReduceOp::ALL {
                let call = Call::all_reduce(&input, &output, 1 << 16, dtype, op);
                let call = if op == ReduceOp::PreMulSum {
                    call.with_scalar([1.5, -3.0][rank.number as usize])
                } else {
                    call
                };
                rank.communicator.run(&[call], &mut rank.stream).unwrap();
                for (found, pair) in rank.read::<u8>(&output).chunks(size).zip(0..) {
                    let found =
                        widen(dtype, found.iter().rev().fold(0, |bits, &byte| bits << 8 | u16::from(byte)));
                    let (a, b) = (widen(dtype, bits(pair, 0)), widen(dtype, bits(pair, 1)));
                    let wanted = round(
                        dtype,
                        match op {
                            ReduceOp::Sum => a + b,
                            ReduceOp::Prod => a * b,
                            ReduceOp::Min => a.min(b),
                            ReduceOp::Max => a.max(b),
                            ReduceOp::Avg => round(dtype, a * 0.5) + round(dtype, b * 0.5),
                            _ => round(dtype, a * 1.5) + round(dtype, b * -3.0),
                        },
                    );
                    // Either zero is the least and the greatest of the two.
                    let either_zero =
                        matches!(op, ReduceOp::Min | ReduceOp::Max) && a == 0.0 && b == 0.0 && found == 0.0;
                    let agrees = found.to_bits() == wanted.to_bits()
                        || found.is_nan() && wanted.is_nan()
                        || either_zero;
                    assert!(agrees, "{dtype} {op} of {a} and {b} gave {found}, not {wanted}");
                }
            }
        }
    });
}

#[test]
fn all_pairs_agree_on_the_host() {
    all_pairs_agree(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn all_pairs_agree_on_the_gpu() {
    all_pairs_agree(&gpu());
}
