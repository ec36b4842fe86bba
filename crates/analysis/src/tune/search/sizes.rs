//! The sizes that the search measures: the grid's, or some of them, and others between those.

use std::collections::BTreeSet;

use collbench_core::{Error, Result};

/// How often the sizes around each crossover are halved.
pub const REFINEMENTS: usize = 2;
/// The search holds every row that it measures, so it takes on no more of a grid than this.
const MOST_CELLS: usize = 50_000;
/// From 1 KiB to 1 GiB, these are 6% apart.
const MOST_SIZES: usize = 256;

/// All of `grid`, or as many as the search can take, evenly spread on a logarithmic axis from end to end.
pub fn searched_sizes(grid: &[u64], cells_per_size: usize) -> Result<Vec<u64>> {
    let most = MOST_SIZES.min(MOST_CELLS / cells_per_size.max(1));
    if most < grid.len().min(2) {
        return Err(Error::Invalid(format!(
            "each size has {cells_per_size} cells, and it takes at most {}. Sweep them without it, and give that run \
             to `tune`",
            MOST_CELLS / 2
        )));
    }
    Ok(thinned(grid, most))
}

/// At most `most` of some rising sizes, but always the first and the last.
pub fn thinned(grid: &[u64], most: usize) -> Vec<u64> {
    if grid.len() <= most {
        return grid.into();
    }
    let (low, high) = (grid[0], grid[grid.len() - 1]);
    let next_from = |step: usize| {
        let wanted = logarithmic(low, high, step as f64 / (most - 1) as f64).round() as u64;
        grid[grid.partition_point(|&size| size < wanted.min(high))]
    };
    BTreeSet::from_iter((1..most - 1).map(next_from).chain([low, high])).into_iter().collect()
}

fn logarithmic(low: u64, high: u64, share: f64) -> f64 {
    (low.max(1) as f64).powf(1.0 - share) * (high as f64).powf(share)
}

/// A round size about `share` of the way from `low` to `high` on a logarithmic axis, if there is room for one.
pub fn between(low: u64, high: u64, share: f64) -> Option<u64> {
    let exact = logarithmic(low, high, share);
    let unit = (1u64 << (exact as u64 / 8).min((high - low) / 4).max(1).ilog2()).max(16);
    Some((exact / unit as f64).round() as u64 * unit).filter(|&size| low < size && size < high)
}

/// The grid, and every size between that the search may ask for.
pub fn possible_sizes(grid: &[u64]) -> Vec<u64> {
    (0..REFINEMENTS).fold(grid.to_vec(), |sizes, _| {
        let halfway = sizes.windows(2).filter_map(|two| between(two[0], two[1], 0.5));
        BTreeSet::from_iter(halfway.chain(sizes.iter().copied())).into_iter().collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_large_a_grid_keeps_its_ends_and_spreads_the_rest_by_ratio() {
        let grid = Vec::from_iter(1..=10_000);
        assert_eq!(searched_sizes(&grid[..256], 195).unwrap(), grid[..256]);
        assert_eq!(searched_sizes(&grid[1_000..], 1).unwrap().len(), 256);
        assert_eq!(searched_sizes(&grid, 10_000).unwrap(), [1, 10, 100, 1_000, 10_000]);
        assert_eq!(searched_sizes(&[0, 64, 4096], 25_000).unwrap(), [0, 4096]);
        assert!(searched_sizes(&grid, 25_001).unwrap_err().to_string().contains("at most 25000"));
    }
}
