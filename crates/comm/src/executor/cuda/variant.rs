//! The variants of `kernels/executor.cu`: one for each protocol and set of reductions, traced or not.

use std::collections::HashSet;
use std::sync::Mutex;

use collbench_core::collective::limits::MAX_THREADS;
use collbench_core::collective::{DataType, Protocol, ReduceOp};
use collbench_core::threads::{lock, on_threads};
use collbench_core::{Error, Result};
use collbench_schedule::FIFO_SLOTS;
use collbench_schedule::flat::{
    FENCE_NONE, FENCE_SYSTEM, FORM_ALIGNED, FORM_COPY, FORM_COPY_FLAGGED, FORM_PAIR, FORM_PAIR_FLAGGED,
    FORM_RAGGED, ITEM_NOTICE, ITEM_PLAIN, ITEM_WAIT_DATA, ITEM_WAIT_LANE, LAUNCH_ADDRESSES, MAX_PORTS,
    OWN_PORT, PORT_SHIFT, QUEUE_DEPTH, Reduction, TAG_FLAGGED, TAG_SCALED,
};

use super::TICK_SHIFT;
use crate::device::cuda::KernelVariant;
use crate::executor::relocation::{
    EXCHANGE_SLOT_BYTES, EXCHANGE_TAG_SHIFT, FIRST_PEER_ADDRESS, MAX_EXCHANGING_RANKS,
};

/// The first architecture that converts fp8.
const FP8_ARCHITECTURE: u32 = 89;

/// The names and values of constants that the kernel shares with the host. In hexadecimal, a value takes
/// whichever C type holds it.
macro_rules! constants {
    ($($name:ident),+) => { [$((stringify!($name), format!("{:#x}", $name))),+] };
}

pub fn of(
    protocol: Protocol,
    reductions: &[Reduction],
    traced: bool,
    architecture: u32,
) -> Result<KernelVariant> {
    let is_fp8 = |reduction: &&Reduction| matches!(reduction.dtype, DataType::F8E4M3 | DataType::F8E5M2);
    if let Some(reduction) = reductions.iter().find(is_fp8).filter(|_| architecture < FP8_ARCHITECTURE) {
        return Err(Error::Unsupported(format!("reducing {} needs compute capability 8.9", reduction.dtype)));
    }
    let protocol = match protocol {
        Protocol::Ll => "Ll",
        Protocol::Ll128 => "Ll128",
        Protocol::Simple => "Simple",
    };
    let reductions: Vec<String> = reductions.iter().map(|&reduction| type_name(reduction)).collect();
    let mut defines = vec![
        ("PROTOCOL", protocol.into()),
        ("REDUCTIONS", reductions.join(", ")),
        ("TRACED", traced.to_string()),
    ];
    defines.extend(constants!(
        EXCHANGE_SLOT_BYTES,
        EXCHANGE_TAG_SHIFT,
        FENCE_NONE,
        FENCE_SYSTEM,
        FIRST_PEER_ADDRESS,
        FORM_ALIGNED,
        FORM_COPY,
        FORM_COPY_FLAGGED,
        FORM_PAIR,
        FORM_PAIR_FLAGGED,
        FORM_RAGGED,
        FIFO_SLOTS,
        ITEM_NOTICE,
        ITEM_PLAIN,
        ITEM_WAIT_DATA,
        ITEM_WAIT_LANE,
        LAUNCH_ADDRESSES,
        MAX_EXCHANGING_RANKS,
        MAX_PORTS,
        MAX_THREADS,
        OWN_PORT,
        PORT_SHIFT,
        QUEUE_DEPTH,
        TAG_FLAGGED,
        TAG_SCALED,
        TICK_SHIFT
    ));
    Ok(KernelVariant { file: "executor.cu", defines })
}

/// The further definition of a kernel whose marked steps take longer.
pub fn slowed() -> (&'static str, String) {
    ("SLOWED", "true".into())
}

/// The further definition of a kernel that takes its buffers' addresses from the launch.
pub fn relocatable() -> (&'static str, String) {
    ("RELOCATABLE", "true".into())
}

/// Reductions that come to the same bits share a kernel.
fn type_name(Reduction { dtype, op }: Reduction) -> String {
    let op = if op == ReduceOp::Avg && !dtype.is_integer() { ReduceOp::PreMulSum } else { op };
    let dtype = match (dtype, matches!(op, ReduceOp::Sum | ReduceOp::Prod | ReduceOp::PreMulSum)) {
        (DataType::I8, true) => DataType::U8,
        (DataType::I32, true) => DataType::U32,
        (DataType::I64, true) => DataType::U64,
        _ => dtype,
    };
    format!("Reduction<Type::{dtype}, Op::{op}>")
}

/// Fills the kernel cache on all cores, so that preparing does not compile one variant at a time.
/// What the architecture cannot run is passed over.
pub fn precompile(wanted: &[(Protocol, Reduction, bool)], architecture: u32) -> Result<()> {
    let variant = |&(protocol, reduction, traced)| of(protocol, &[reduction], traced, architecture).ok();
    let variants: HashSet<_> = wanted.iter().filter_map(variant).chain([KernelVariant::support()]).collect();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(variants.len());
    let variants = Mutex::new(variants.into_iter());
    let next = || lock(&variants).next();
    let compile =
        |_| std::iter::from_fn(next).try_for_each(|variant| variant.compile(architecture).map(drop));
    on_threads(0..threads, compile).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_reduction() -> impl Iterator<Item = Reduction> {
        DataType::ALL.iter().flat_map(|&dtype| ReduceOp::ALL.iter().map(move |&op| Reduction { dtype, op }))
    }

    #[test]
    #[ignore = "needs NVRTC in COLLBENCH_NVRTC"]
    fn nvrtc_compiles_every_reduction_under_every_protocol_for_hopper() {
        // Tracing takes turns, so that each reduction and each protocol is compiled with it and without.
        let each = |(turn, reduction): (usize, Reduction)| {
            (turn..).zip(Protocol::ALL).map(move |(turn, &protocol)| (protocol, reduction, turn % 2 == 0))
        };
        precompile(&every_reduction().enumerate().flat_map(each).collect::<Vec<_>>(), 90).unwrap();
    }

    #[test]
    #[ignore = "needs NVRTC in COLLBENCH_NVRTC"]
    fn nvrtc_compiles_groups_and_for_other_architectures() {
        let reduction = |dtype, op| Reduction { dtype, op };
        let group = [
            reduction(DataType::Bf16, ReduceOp::Avg),
            reduction(DataType::F16, ReduceOp::Max),
            reduction(DataType::I8, ReduceOp::Avg),
        ];
        for (protocol, architecture) in [(Protocol::Ll, 80), (Protocol::Simple, 100)] {
            assert!(
                !of(protocol, &group, true, architecture).unwrap().compile(architecture).unwrap().is_empty()
            );
        }
    }

    #[test]
    #[ignore = "needs NVRTC in COLLBENCH_NVRTC"]
    fn nvrtc_compiles_slowed_and_relocatable_kernels() {
        for (protocol, traced) in [(Protocol::Ll, false), (Protocol::Simple, true)] {
            let sum = [Reduction { dtype: DataType::F32, op: ReduceOp::Sum }];
            let mut variant = of(protocol, &sum, traced, 90).unwrap();
            let plain = variant.compile(90).unwrap();
            for define in [slowed(), relocatable()] {
                variant.defines.push(define);
                assert_ne!(variant.compile(90).unwrap(), plain);
                variant.defines.pop();
            }
        }
    }

    /// A spill there raises the cost of timing every step from 3% to 15%.
    #[test]
    #[ignore = "needs NVRTC in COLLBENCH_NVRTC"]
    fn nvrtc_keeps_traced_ll128_in_registers() {
        let sum = [Reduction { dtype: DataType::F32, op: ReduceOp::Sum }];
        of(Protocol::Ll128, &sum, true, 90).unwrap().compile_without_spills(90).unwrap();
    }

    #[test]
    fn fp8_is_refused_where_it_cannot_be_converted() {
        let fp8 = [Reduction { dtype: DataType::F8E4M3, op: ReduceOp::Sum }];
        assert!(matches!(of(Protocol::Ll, &fp8, false, 80), Err(Error::Unsupported(_))));
        assert!(of(Protocol::Ll, &fp8, false, 90).is_ok());
    }
}
