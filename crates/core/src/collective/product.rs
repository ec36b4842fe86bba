//! The shape of the matrix product that stands for a model's computation.

use std::fmt;
use std::str::FromStr;

use super::{Backend, size};
use crate::{Error, Result, serde_as_text};

/// An `m` by `k` matrix times a `k` by `n` one, in bf16. It is spelled `gemm:MxNxK`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GemmShape {
    pub m: u32,
    pub n: u32,
    pub k: u32,
}

impl GemmShape {
    /// Up to this length, sums of the inputs that the check uses are exact in f32.
    pub const MAX_SIDE: u32 = 1 << 17;
    pub const ELEMENT_BYTES: u64 = 2;

    /// One that takes a millisecond or two.
    pub fn default_for(backend: Backend) -> Self {
        let side = if backend == Backend::Cpu { 128 } else { 8192 };
        Self { m: side, n: side, k: side }
    }

    /// The sizes of the two inputs and of the result.
    pub fn matrix_bytes(self) -> [u64; 3] {
        let [m, n, k] = [self.m, self.n, self.k].map(u64::from);
        [m * k, k * n, m * n].map(|elements| elements * Self::ELEMENT_BYTES)
    }
}

impl fmt::Display for GemmShape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "gemm:{}x{}x{}", self.m, self.n, self.k)
    }
}

impl FromStr for GemmShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unreadable =
            || Error::Invalid(format!("`{text}` is not gemm:MxNxK, such as gemm:8192x8192x4096"));
        let side = |text: &str| match size::parse(text).map_err(|_| unreadable())? {
            side if (1..=Self::MAX_SIDE.into()).contains(&side) => Ok(side as u32),
            side => Err(Error::Invalid(format!("{side} is outside the limits of 1 to {}", Self::MAX_SIDE))),
        };
        let lower = text.to_lowercase();
        let (_, sides) =
            lower.split_once(':').filter(|(kind, _)| kind.trim() == "gemm").ok_or_else(unreadable)?;
        match sides.split(['x', '×']).map(side).collect::<Result<Vec<_>>>()?[..] {
            [m, n, k] => Ok(Self { m, n, k }),
            _ => Err(unreadable()),
        }
    }
}

serde_as_text!(GemmShape);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_are_read_as_people_write_them() {
        for text in ["gemm:8192x64x1024", " GEMM : 8K X 64 x 1k", "gemm:8192×64×1024"] {
            assert_eq!(text.parse::<GemmShape>().unwrap().to_string(), "gemm:8192x64x1024");
        }
        let refusal = |text: &str| text.parse::<GemmShape>().unwrap_err().to_string();
        for text in ["gemm:1x2", "gemm:1x2x3x4", "conv:1x2x3", "gemm:ax2x3", "gemm:"] {
            assert!(refusal(text).contains("is not gemm:MxNxK"), "{text}");
        }
        assert_eq!(refusal("gemm:1x0x1"), "0 is outside the limits of 1 to 131072");
    }
}
