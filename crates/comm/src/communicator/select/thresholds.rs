//! The rule that NCCL had before its cost model. It picks LL or Simple, the threads and the rings from the size.

use collbench_core::Result;
use collbench_core::collective::Protocol;
use collbench_core::settings::{self, Settings};
use collbench_topology::Dialect;

/// The threads of a block unless more are asked for, and the most that LL uses.
pub const USUAL_THREADS: u32 = 256;
/// What an LL thread moves at a time.
const LINE_BYTES: u64 = 8;

#[derive(Clone, Copy)]
pub struct Thresholds {
    least_threads: u32,
    /// LL serves while no thread has more than this.
    thread_bytes: u64,
    /// If it is set, LL serves up to this size and no further.
    ll_bytes: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Resources {
    pub protocol: Protocol,
    pub threads: u32,
    pub rings: u32,
}

impl Thresholds {
    /// The rule is in force if either of its settings is.
    pub fn read(settings: &Settings, dialect: Dialect) -> Result<Option<Self>> {
        let bytes =
            |name| Ok(settings.integer(name, -1..=i64::MAX)?.and_then(|bytes| u64::try_from(bytes).ok()));
        let (ll_bytes, thread_bytes) = (bytes(settings::LL_THRESHOLD)?, bytes(settings::THREAD_THRESHOLD)?);
        let usual = if dialect == Dialect::Rccl { 256 } else { 64 };
        let rule =
            Self { least_threads: usual, thread_bytes: thread_bytes.unwrap_or(usual.into()), ll_bytes };
        Ok(ll_bytes.or(thread_bytes).map(|_| rule))
    }

    /// `bytes` is the larger buffer, and `threads` and `rings` are all that there are.
    pub fn resources(&self, bytes: u64, ranks: u32, threads: u32, rings: u32) -> Resources {
        let simple = Resources { protocol: Protocol::Simple, threads, rings };
        if self.ll_bytes.is_some_and(|most| bytes > most) {
            return simple;
        }
        let (ranks, most_threads) = (u64::from(ranks), threads.min(USUAL_THREADS));
        let rings_needed = |threads: u32| bytes.div_ceil(LINE_BYTES * u64::from(threads) * ranks);
        let ll = |threads| Resources {
            protocol: Protocol::Ll,
            threads,
            rings: rings_needed(threads).clamp(1, rings.into()) as u32,
        };
        let holds = |ll: &Resources, thread_bytes: u64| {
            bytes <= thread_bytes.saturating_mul(ranks * u64::from(ll.rings * ll.threads))
        };
        // A few ranks would rather have more threads than more rings.
        let narrow_rings = if ranks <= 4 { 1 } else { u64::from(most_threads / self.least_threads) };
        let mut narrow =
            (0..).map(|doublings| self.least_threads << doublings).take_while(|&each| each < most_threads);
        let suffices = |&each: &u32| {
            rings_needed(each) <= narrow_rings && holds(&ll(each), self.thread_bytes.min(LINE_BYTES))
        };
        match narrow.find(suffices) {
            Some(threads) => ll(threads),
            None if self.ll_bytes.is_some() || holds(&ll(most_threads), self.thread_bytes) => {
                ll(most_threads)
            }
            None => simple,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the corpus in COLLBENCH_CORPUS"]
    fn resources_match_the_corpus() {
        let rows = collbench_testing::golden::rows("coll_resources.csv");
        assert!(rows.len() > 500);
        for row in rows {
            let number = |column| row.number(column) as u32;
            let dialect = if number("ll_min_threads") == 256 { Dialect::Rccl } else { Dialect::Nccl };
            let settings = Settings::of(&[
                (settings::THREAD_THRESHOLD, row.text("thread_threshold")),
                (settings::LL_THRESHOLD, row.text("ll_threshold")),
            ]);
            let rule = Thresholds::read(&settings, dialect).unwrap().unwrap();
            assert_eq!(rule.least_threads, number("ll_min_threads"));
            let protocol = row.text("protocol").parse().unwrap();
            let expected = Resources { protocol, threads: number("threads"), rings: number("rings_used") };
            let [from, to] = ["bytes_from", "bytes_to"].map(|column| row.number(column) as u64);
            for bytes in [from, from.midpoint(to), to] {
                let found = rule.resources(bytes, number("ranks"), number("max_threads"), number("rings"));
                assert_eq!(found, expected, "{bytes} bytes of {row:?}");
            }
        }
    }
}
