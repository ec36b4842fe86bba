//! The rules by which four widely used programs read nccl-tests' output.

/// SuperBench: each row's size, and its in-place time, algbw and busbw.
pub fn superbench(output: &str) -> Vec<(u64, [f64; 3])> {
    let lines: Vec<&str> = output.lines().collect();
    let last = |text: &str| lines.iter().rposition(|line| line.contains(text)).unwrap();
    let table = &lines[last("out-of-place") + 1..last("Out of bounds values")];
    let is_header = |line: &&&str| ["size", "time", "algbw", "busbw"].iter().all(|name| line.contains(name));
    let names: Vec<&str> =
        table.iter().find(is_header).unwrap().trim_start_matches('#').split_whitespace().collect();
    let size = names.iter().position(|&name| name == "size").unwrap();
    let from_right =
        ["time", "algbw", "busbw"].map(|name| names.iter().rev().position(|&each| each == name).unwrap());
    let read = |row: Vec<&str>| {
        (row[size].parse().unwrap(), from_right.map(|at| row[row.len() - 1 - at].parse().unwrap()))
    };
    rows(table.iter().copied()).into_iter().map(read).collect()
}

/// CloudAI: the rows of 13 fields and the number of ranks, or `None` for a run that it counts as failed.
pub fn cloud_ai(output: &str) -> Option<(Vec<Vec<&str>>, usize)> {
    let has_failed = output.contains("Test NCCL failure") || output.contains("Test failure");
    let is_whole = output.contains("# Out of bounds values") && output.contains("# Avg bus bandwidth");
    let is_rank = |line: &&str| ["Rank", "device", "NVIDIA"].iter().all(|word| line.contains(word));
    let table = rows(output.lines()).into_iter().filter(|row| row.len() == 13).collect();
    (is_whole && !has_failed).then(|| (table, output.lines().filter(is_rank).count()))
}

/// Google's cluster health scanner: each row's in-place time and busbw, and the mean's whole part.
pub fn health_scanner(output: &str) -> (Vec<[f64; 2]>, u64) {
    let fields = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let table = fields.filter(|row| row.len() == 13 && row[2] == "float");
    let (_, mean) = output.split_once("# Avg bus bandwidth").unwrap().1.split_once(':').unwrap();
    let whole: String = mean.trim_start().chars().take_while(char::is_ascii_digit).collect();
    (table.map(|row| [9, 11].map(|field| row[field].parse().unwrap())).collect(), whole.parse().unwrap())
}

/// Azure's node health checks: the mean, or `None` for a run that they count as failed.
pub fn node_health(output: &str) -> Option<f64> {
    let line = output.lines().find(|line| line.contains("FAILED") || line.contains("bandwidth"))?;
    (!line.contains("FAILED")).then(|| line.split_whitespace().nth(5).unwrap().parse().unwrap())
}

/// The fields of the lines that start with a digit.
pub fn rows<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Vec<&'a str>> {
    let is_row = |line: &&str| line.trim_start().starts_with(|first: char| first.is_ascii_digit());
    lines.filter(is_row).map(|line| line.split_whitespace().collect()).collect()
}
