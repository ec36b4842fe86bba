//! The lists of `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`, such as `eth`, `^docker,lo` or `=mlx5_0:1`.

/// Names match by prefix, or exactly after a leading `=`. A leading `^` admits all that do not match.
pub struct NameFilter {
    excludes: bool,
    is_exact: bool,
    /// Each name, and its port if only one is meant.
    entries: Vec<(String, Option<u32>)>,
}

impl NameFilter {
    /// Without `NCCL_SOCKET_IFNAME`, the first of these lists that admits an interface is used.
    pub const DEFAULT_INTERFACES: [&str; 5] = ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"];

    pub fn parse(text: &str) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (is_exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let entry = |text: &str| match text.split_once(':') {
            Some((name, port)) => (name.to_string(), port.parse().ok()),
            None => (text.to_string(), None),
        };
        let entries = text.split(',').map(str::trim).filter(|text| !text.is_empty()).map(entry).collect();
        Self { excludes, is_exact, entries }
    }

    /// An empty list matches everything.
    pub fn admits(&self, name: &str, port: Option<u32>) -> bool {
        let matches = |(listed, listed_port): &(String, Option<u32>)| {
            let is_named = if self.is_exact { name == listed } else { name.starts_with(listed) };
            is_named && listed_port.zip(port).is_none_or(|(listed, port)| listed == port)
        };
        (self.entries.is_empty() || self.entries.iter().any(matches)) != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_by_prefix_unless_told_otherwise() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("efa0", 1)];
        let admitted =
            |text| ports.map(|(name, port)| u8::from(NameFilter::parse(text).admits(name, Some(port))));
        assert_eq!(admitted("mlx5_1"), [1, 1, 1, 0]);
        assert_eq!(admitted("=mlx5_1:2,efa0"), [0, 1, 0, 1]);
        assert_eq!(admitted("^=mlx5_1"), [0, 0, 1, 1]);
        assert_eq!(admitted(""), [1; 4]);
    }
}
