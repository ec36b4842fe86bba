//! What each collective reads and writes, and nccl-tests' rules for counts and bandwidth.

use super::{Collective, DataType};

impl Collective {
    /// Whether the collective combines elements, so that the operation matters.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    pub const fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// How many blocks of `count` elements the (input, output) hold, on a rank that has that buffer.
    pub const fn blocks(self, ranks: u32) -> (u64, u64) {
        let ranks = ranks as u64;
        match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce | Self::SendRecv | Self::Custom => (1, 1),
            Self::AllGather | Self::Gather => (1, ranks),
            Self::ReduceScatter | Self::Scatter => (ranks, 1),
            Self::AllToAll | Self::AllToAllV => (ranks, ranks),
        }
    }

    /// How many blocks the larger buffer holds.
    pub fn most_blocks(self, ranks: u32) -> u64 {
        let (input, output) = self.blocks(ranks);
        input.max(output)
    }

    /// Whether a rank has an (input, output). Some buffers exist on the root alone.
    pub const fn buffers_used(self, is_root: bool) -> (bool, bool) {
        match self {
            Self::Broadcast | Self::Scatter => (is_root, true),
            Self::Reduce | Self::Gather => (true, is_root),
            _ => (true, true),
        }
    }

    /// In place, the block of the larger buffer at which the (input, output) starts.
    pub const fn in_place_blocks(self, rank: u32) -> (u64, u64) {
        match self {
            Self::AllGather | Self::Gather => (rank as u64, 0),
            Self::ReduceScatter | Self::Scatter => (0, rank as u64),
            _ => (0, 0),
        }
    }

    /// The API's element count for a requested size. As in nccl-tests, blocks are whole multiples of 16 bytes.
    pub fn count_for_size(self, size_bytes: u64, dtype: DataType, ranks: u32) -> u64 {
        let per_block = !matches!(self.blocks(2), (1, 1));
        let block_bytes = if per_block { size_bytes / u64::from(ranks) / 16 * 16 } else { size_bytes };
        block_bytes / dtype.bytes()
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub fn bus_factor(self, ranks: u32) -> f64 {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Broadcast | Self::Reduce | Self::SendRecv | Self::Custom => 1.0,
            _ => others,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_follow_nccl_tests() {
        assert_eq!(Collective::AllReduce.count_for_size(1027, DataType::F32, 8), 256);
        assert_eq!(Collective::AllGather.count_for_size(1024, DataType::F32, 3), 84);
        assert_eq!(Collective::AllToAll.count_for_size(64, DataType::U8, 8), 0);
    }

    #[test]
    fn bus_factors_follow_nccl_tests() {
        assert_eq!(Collective::AllReduce.bus_factor(8), 1.75);
        assert_eq!(Collective::ReduceScatter.bus_factor(4), 0.75);
        assert_eq!(Collective::Broadcast.bus_factor(4), 1.0);
    }
}
