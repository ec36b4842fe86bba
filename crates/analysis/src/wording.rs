//! Cells and sizes in words, for `compare` and the report.

use collbench_core::collective::size;
use collbench_run::Axis;

/// Axes and their values as a phrase, such as `allreduce, ring, ll, 4 channels, in place`.
pub fn phrase<'a>(axes: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let words = |(name, value)| Axis::ALL.into_iter().find(|axis| axis.name() == name)?.words(value);
    Vec::from_iter(axes.into_iter().filter_map(words)).join(", ")
}

/// Where a group ran, briefly.
pub fn hosts(nodes: &[String]) -> String {
    match nodes {
        [first, rest @ ..] if rest.len() > 1 => format!("{first} and {} more", rest.len()),
        _ => nodes.join(", "),
    }
}

pub fn size_range(min_bytes: u64, max_bytes: u64) -> String {
    match min_bytes == max_bytes {
        true => size::format(min_bytes),
        false => format!("{} to {}", size::format(min_bytes), size::format(max_bytes)),
    }
}
