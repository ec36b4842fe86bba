//! The buffers of all ranks as one row of equal cells. Chunks that alias are the same cell.

use collbench_core::collective::{Collective, Placement};
use itertools::Itertools;

use crate::BufferKind;

#[derive(Clone, Debug)]
pub struct CellMap {
    pub collective: Collective,
    pub placement: Placement,
    /// The ranks of the collective. Further ranks, such as a switch, have scratch alone.
    pub ranks: u32,
    /// The cells of one block, which is the API's count.
    pub block_cells: u32,
    /// Each rank's first cell, and then the number of cells.
    starts: Vec<u32>,
}

impl CellMap {
    /// The most cells, which keeps a check within about a gibibyte.
    pub const MAX_CELLS: u64 = 1 << 25;

    /// `scratch_cells` has an entry for each rank. Gives `None` above [`Self::MAX_CELLS`].
    pub fn new(
        collective: Collective,
        placement: Placement,
        ranks: u32,
        block_cells: u64,
        scratch_cells: &[u64],
    ) -> Option<Self> {
        let user_cells = user_blocks(collective, placement, ranks).checked_mul(block_cells)?;
        let mut starts = vec![0];
        let mut cells = 0u64;
        for &scratch in scratch_cells {
            cells = cells.saturating_add(user_cells).saturating_add(scratch);
            if cells > Self::MAX_CELLS {
                return None;
            }
            starts.push(cells as u32);
        }
        Some(Self { collective, placement, ranks, block_cells: block_cells as u32, starts })
    }

    /// The same buffers under another placement, for [`Self::local_cell`] alone.
    pub fn placed(&self, placement: Placement) -> Self {
        Self { placement, ..self.clone() }
    }

    pub fn cells(&self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }

    /// The cells of a rank's buffer.
    pub fn len(&self, rank: u32, buffer: BufferKind) -> u32 {
        let (input, output) = self.collective.blocks(self.ranks);
        match buffer {
            BufferKind::Input => input as u32 * self.block_cells,
            BufferKind::Output => output as u32 * self.block_cells,
            BufferKind::Scratch => self.starts[rank as usize + 1] - self.cell(rank, buffer, 0),
        }
    }

    pub fn cell(&self, rank: u32, buffer: BufferKind, index: u32) -> u32 {
        self.starts[rank as usize] + self.local_cell(rank, buffer, index)
    }

    /// A cell's number among those of its rank.
    pub fn local_cell(&self, rank: u32, buffer: BufferKind, index: u32) -> u32 {
        let (input, output) = match self.placement {
            Placement::In => self.collective.in_place_blocks(rank),
            Placement::Out => (0, self.collective.blocks(self.ranks).0),
        };
        let block = match buffer {
            BufferKind::Input => input,
            BufferKind::Output => output,
            BufferKind::Scratch => user_blocks(self.collective, self.placement, self.ranks),
        };
        block as u32 * self.block_cells + index
    }

    pub fn rank_of(&self, cell: u32) -> u32 {
        self.starts.partition_point(|&start| start <= cell) as u32 - 1
    }

    /// Where a cell lies in one of its rank's buffers, if it does.
    pub fn index_in(&self, rank: u32, buffer: BufferKind, cell: u32) -> Option<u32> {
        cell.checked_sub(self.cell(rank, buffer, 0)).filter(|&index| index < self.len(rank, buffer))
    }

    /// The buffers of `rank` in which a cell lies, each with its index there.
    pub fn names(&self, rank: u32, cell: u32) -> impl Iterator<Item = (BufferKind, u32)> {
        BufferKind::ALL
            .into_iter()
            .filter_map(move |buffer| Some((buffer, self.index_in(rank, buffer, cell)?)))
    }

    /// A cell as `s[3]`, or as `i[0] = o[4]` if it has two names.
    pub fn name(&self, cell: u32) -> String {
        let spell =
            |(buffer, index): (BufferKind, u32)| format!("{}[{index}]", ['i', 'o', 's'][buffer as usize]);
        self.names(self.rank_of(cell), cell).map(spell).join(" = ")
    }
}

/// The blocks that input and output take together.
fn user_blocks(collective: Collective, placement: Placement, ranks: u32) -> u64 {
    let (input, output) = collective.blocks(ranks);
    if placement == Placement::In { input.max(output) } else { input + output }
}
