//! Reads the corpus's tables of what upstream's own code computes.

use std::collections::HashMap;
use std::path::PathBuf;

#[derive(Debug)]
pub struct GoldenRow(HashMap<String, String>);

pub fn rows(file: &str) -> Vec<GoldenRow> {
    let corpus = PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set"));
    let mut reader = csv::Reader::from_path(corpus.join("golden").join(file)).unwrap();
    reader.deserialize().map(|row| GoldenRow(row.unwrap())).collect()
}

impl GoldenRow {
    pub fn text(&self, column: &str) -> &str {
        &self.0[column]
    }

    /// An empty cell reads as -1, which is also how the tables write "no peer".
    pub fn number(&self, column: &str) -> i64 {
        if self.text(column).is_empty() { -1 } else { self.text(column).parse().unwrap() }
    }
}
