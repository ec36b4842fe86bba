//! Cells and sizes in words, for `compare` and the report.

use collbench_core::collective::size;

/// Axes and their values as a phrase, such as `allreduce, ring, ll, 4 channels, in place`.
pub fn phrase<'a>(axes: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    Vec::from_iter(axes.into_iter().filter_map(|(axis, value)| word(axis, value))).join(", ")
}

/// `None` for a value that says only that the axis does not apply.
fn word(axis: &str, value: &str) -> Option<String> {
    Some(match (axis, value) {
        (_, "") | ("op" | "split", "none") | ("root", "-1") | ("protocol" | "threads", "auto") => {
            return None;
        }
        ("placement", "in") => "in place".into(),
        ("placement", _) => "out of place".into(),
        ("channels" | "ranks" | "nodes", "1") => format!("1 {}", axis.trim_end_matches('s')),
        ("channels" | "ranks" | "nodes" | "threads" | "buffers", _) => format!("{value} {axis}"),
        ("aggregate", _) => format!("groups of {value}"),
        ("group", "slowest") => "the slowest group".into(),
        ("root" | "split" | "group", _) => format!("{axis} {value}"),
        _ => value.into(),
    })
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
