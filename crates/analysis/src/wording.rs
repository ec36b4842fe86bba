//! Cells, hosts and sizes in words.

use collbench_core::collective::size;
use collbench_run::Axis;

/// A sentence lists this many names.
const MOST_LISTED: usize = 16;

/// Axes and their values as a phrase, such as `allreduce, ring, ll, 4 channels, in place`.
pub fn phrase(axes: impl IntoIterator<Item = (Axis, impl AsRef<str>)>) -> String {
    Vec::from_iter(axes.into_iter().filter_map(|(axis, value)| axis.words(value.as_ref()))).join(", ")
}

pub fn listed(names: &[impl AsRef<str>]) -> String {
    let text = Vec::from_iter(names.iter().take(MOST_LISTED).map(AsRef::as_ref)).join(", ");
    match names.len().saturating_sub(MOST_LISTED) {
        0 => text,
        more => format!("{text} and {more} more"),
    }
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
