//! `NCCL_TESTS_SPLIT`: which processes form a communicator.

use collbench_core::{Error, Result};

/// Gives each process's number a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SplitRule {
    And(u64),
    Or(u64),
    Modulo(u64),
    Divide(u64),
}

impl SplitRule {
    /// Reads an operator and a number, such as `MOD 8` or `&0x7`.
    pub fn parse(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let operators = [
            (["and", "&"], Self::And as fn(u64) -> Self),
            (["or", "|"], Self::Or),
            (["mod", "%"], Self::Modulo),
            (["div", "/"], Self::Divide),
        ];
        let split = operators.into_iter().find_map(|(names, make)| {
            let operand = names.iter().find_map(|name| lower.strip_prefix(name))?.trim();
            let (digits, radix) = match operand.split_at_checked(2) {
                Some(("0x", digits)) => (digits, 16),
                Some(("0b", digits)) => (digits, 2),
                _ => (operand, 10),
            };
            u64::from_str_radix(digits, radix).ok().map(make)
        });
        match split {
            Some(Self::Modulo(0) | Self::Divide(0)) => Err(Error::Invalid(format!("`{text}` divides by 0"))),
            Some(split) => Ok(split),
            None => Err(Error::Invalid(format!("`{text}` is not AND, OR, MOD or DIV and a number"))),
        }
    }

    /// Reads `NCCL_TESTS_SPLIT_MASK`, which is hexadecimal even without `0x`.
    pub fn parse_mask(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let mask = u64::from_str_radix(lower.strip_prefix("0x").unwrap_or(&lower), 16);
        mask.map(Self::And).map_err(|_| Error::Invalid(format!("`{text}` is not a hexadecimal number")))
    }

    pub fn group(self, process: u32) -> u64 {
        let process = u64::from(process);
        match self {
            Self::And(mask) => process & mask,
            Self::Or(mask) => process | mask,
            Self::Modulo(divisor) => process % divisor,
            Self::Divide(divisor) => process / divisor,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_and_radices_follow_nccl_tests() {
        let groups = ["AND 0x7", "or0b11", "MOD 010", "/ 8", "%5"]
            .map(|text| SplitRule::parse(text).unwrap().group(29));
        assert_eq!(groups, [5, 31, 9, 3, 4]);
        assert_eq!(SplitRule::parse_mask("10"), Ok(SplitRule::And(16)));
        assert!(["MOD 0", "XOR 1", "8", "AND", "AND é"].iter().all(|text| SplitRule::parse(text).is_err()));
    }
}
