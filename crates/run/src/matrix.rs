//! The sizes of an all-to-all-v: how much each rank sends to each other.

use std::path::Path;
use std::sync::Arc;

use collbench_core::collective::limits::MAX_MATRIX_RANKS;
use collbench_core::collective::{DataType, size};
use collbench_core::{Error, Result, table};
use collbench_files::read_text;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Matrix {
    /// Each pair's weight is drawn evenly from `1 - skew` to `1 + skew`.
    Skewed { skew: f64, seed: u64 },
    /// Row `r` is what rank `r` sends to each rank.
    Bytes(Vec<Vec<u64>>),
}

impl Default for Matrix {
    fn default() -> Self {
        Self::Skewed { skew: Self::DEFAULT_SKEW, seed: 0 }
    }
}

impl Matrix {
    pub const DEFAULT_SKEW: f64 = 0.5;

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    /// Reads a square table of sizes, set apart by spaces, commas or semicolons. `#` starts a comment.
    fn parse(path: &Path, text: &str) -> Result<Self> {
        let is_title =
            |fields: &[String]| !fields.iter().any(|field| field.starts_with(|c: char| c.is_ascii_digit()));
        let lines = table::lines(text).map(|(line, number)| (number, table::fields(line)));
        let mut rows: Vec<(u32, Vec<u64>)> = Vec::new();
        for (number, fields) in lines.skip_while(|(_, fields)| is_title(fields)) {
            let refuse = |cause| Error::invalid(format!("{}:{number}", path.display()), cause);
            let sizes = fields.iter().flat_map(|field| field.trim_end_matches(',').split_ascii_whitespace());
            let row = sizes.map(|field| size::parse(&table::whole_number(field)?));
            let row = row.collect::<Result<Vec<_>>>().map_err(refuse)?;
            if row.len().max(rows.len() + row.len().min(1)) > MAX_MATRIX_RANKS as usize {
                return Err(refuse(Error::Invalid(format!(
                    "the matrix is for more than {MAX_MATRIX_RANKS} ranks"
                ))));
            }
            rows.extend((!row.is_empty()).then_some((number, row)));
        }
        if let Some((number, row)) = rows.iter().find(|(_, row)| row.len() != rows.len()) {
            let cause = format!("the row has {} sizes, and the matrix has {} rows", row.len(), rows.len());
            return Err(Error::invalid(format!("{}:{number}", path.display()), cause));
        }
        Ok(Self::Bytes(rows.into_iter().map(|(_, row)| row).collect()))
    }

    pub fn check(&self, ranks: u32) -> Result<()> {
        match self {
            Self::Bytes(rows) if rows.len() != ranks as usize => Err(Error::invalid(
                "--alltoallv-matrix",
                format!("it has {} rows, and there are {ranks} ranks", rows.len()),
            )),
            _ => Ok(()),
        }
    }

    /// The size at which a file's figures are used as they stand.
    pub fn own_size(&self) -> Option<u64> {
        if let Self::Bytes(rows) = self { Some(largest_total(&rows.concat(), rows.len())) } else { None }
    }

    /// Element counts, row by row, scaled so that the most any rank sends or receives is about `size_bytes`.
    pub fn counts(&self, ranks: u32, size_bytes: u64, dtype: DataType) -> Arc<[u64]> {
        let weights = match *self {
            Self::Bytes(ref rows) => rows.concat(),
            Self::Skewed { skew, seed } => {
                let mut rng = fastrand::Rng::with_seed(seed);
                (0..ranks * ranks).map(|_| ((1.0 + skew * (2.0 * rng.f64() - 1.0)) * 1e6) as u64).collect()
            }
        };
        let total = u128::from(largest_total(&weights, ranks as usize).max(1));
        weights
            .iter()
            .map(|&weight| (u128::from(weight) * u128::from(size_bytes) / total) as u64 / dtype.bytes())
            .collect()
    }
}

/// As `run.json` has it.
impl std::fmt::Display for Matrix {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}", serde_json::json!(self))
    }
}

/// The largest sum of a row or a column.
pub fn largest_total(matrix: &[u64], ranks: usize) -> u64 {
    let sum = |first: usize, stride: usize| {
        (0..ranks).fold(0u64, |sum, at| sum.saturating_add(matrix[first + at * stride]))
    };
    (0..ranks).map(|rank| sum(rank * ranks, 1).max(sum(rank, ranks))).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Matrix> {
        Matrix::parse(Path::new("sizes.csv"), text)
    }

    #[test]
    fn a_file_keeps_its_proportions_at_any_size() {
        let matrix = read("\u{feff}# to 0, to 1\r\n0, 1K\r\n\r\n8;16\r\n").unwrap();
        assert_eq!(matrix.own_size(), Some(1040));
        assert_eq!(*matrix.counts(2, 1040, DataType::F32), [0, 256, 2, 4]);
        assert_eq!(*matrix.counts(2, 2080, DataType::U8), [0, 2048, 16, 32]);
    }

    #[test]
    fn a_spreadsheets_title_and_thousands_are_read_and_never_guessed() {
        for text in ["Bytes sent\nto 0;to 1\n0;1.024\n8;16", "0,\"1,024\"\r8,16\r", "0 1K\n8\t\t16"] {
            assert_eq!(*read(text).unwrap().counts(2, 1040, DataType::U8), [0, 1024, 8, 16], "{text}");
        }
        assert!(read("0;1.000\n8;16").err().unwrap().to_string().contains("thousands separator"));
    }

    #[test]
    fn a_ragged_file_is_refused_by_line() {
        assert!(read("1 2\n3\n").err().unwrap().to_string().contains(":2: the row has 1 sizes"));
    }

    #[test]
    fn a_skew_follows_its_seed() {
        let counts = |skew, seed| Matrix::Skewed { skew, seed }.counts(4, 4096, DataType::U8);
        assert_eq!(*counts(0.0, 1), [1024; 16]);
        assert_eq!(counts(1.0, 1), counts(1.0, 1));
        assert_ne!(counts(1.0, 1), counts(1.0, 2));
    }
}
