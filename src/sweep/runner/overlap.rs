//! Times one operation and one GEMM on a rank, alone or started together.

use std::time::Duration;

use collbench_comm::device::Gemm;
use collbench_core::Result;
use collbench_core::collective::Backend;
use serde::{Deserialize, Serialize};

use crate::engine::{Batch, EngineRank};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OverlapParts {
    Collective,
    Gemm,
    Both,
}

/// What did not run on the rank took no time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct OverlapRun {
    pub collective: Duration,
    pub gemm: Duration,
    /// From the first start to the last end.
    pub both: Duration,
    /// From the collective's start to the GEMM's.
    pub lag: Duration,
    pub wrong_elements: u64,
    /// The offset of the first of them, in the GEMM of the first rank that has any.
    pub first_wrong: Option<u64>,
}

impl OverlapRun {
    /// The slowest rank's times, and all ranks' wrong elements.
    pub fn join(self, other: Self) -> Self {
        Self {
            collective: self.collective.max(other.collective),
            gemm: self.gemm.max(other.gemm),
            both: self.both.max(other.both),
            lag: self.lag.max(other.lag),
            wrong_elements: self.wrong_elements + other.wrong_elements,
            first_wrong: self.first_wrong.or(other.first_wrong),
        }
    }
}

/// `gemm` is `None` on a rank whose device has another rank's.
pub fn time<E: EngineRank>(
    engine: &mut E,
    batch: &Batch<E>,
    mut gemm: Option<&mut Gemm>,
    parts: OverlapParts,
) -> Result<OverlapRun> {
    // Also before the collective alone, which must find the caches in the same state.
    gemm.as_deref_mut().map(Gemm::poison).transpose()?;
    match (gemm, parts) {
        (Some(gemm), OverlapParts::Both) => together(engine, batch, gemm),
        (Some(gemm), OverlapParts::Gemm) => {
            gemm.queue_alone()?;
            let multiplied = gemm.finish()?;
            let gemm = between(multiplied.span_ns.start, multiplied.span_ns.end);
            let (wrong_elements, first_wrong) = (multiplied.wrong_elements, multiplied.first_wrong);
            Ok(OverlapRun { gemm, both: gemm, wrong_elements, first_wrong, ..OverlapRun::default() })
        }
        (None, OverlapParts::Gemm) => Ok(OverlapRun::default()),
        _ => batch.time(engine).map(|collective| OverlapRun {
            collective,
            both: collective,
            ..OverlapRun::default()
        }),
    }
}

/// The GEMM waits for the mark at which the collective starts, and so finds its blocks in place.
fn together<E: EngineRank>(engine: &mut E, batch: &Batch<E>, gemm: &mut Gemm) -> Result<OverlapRun> {
    batch.reset()?;
    engine.stream().hold()?;
    if engine.stream().device().backend() == Backend::Cpu {
        // Launching may run the whole operation.
        batch.start_with(gemm)?;
        engine.launch(batch)?;
    } else {
        // If the streams share a hardware queue, a waiting GEMM must not stand before what it waits for.
        engine.launch(batch)?;
        batch.start_with(gemm)?;
    }
    let waited = engine.wait();
    let multiplied = gemm.finish();
    let (collective, multiplied) = (waited.and_then(|()| batch.span_ns())?, multiplied?);
    let gemm = multiplied.span_ns;
    Ok(OverlapRun {
        collective: between(collective.start, collective.end),
        gemm: between(gemm.start, gemm.end),
        both: between(collective.start.min(gemm.start), collective.end.max(gemm.end)),
        lag: between(collective.start, gemm.start),
        wrong_elements: multiplied.wrong_elements,
        first_wrong: multiplied.first_wrong,
    })
}

fn between(start_ns: u64, end_ns: u64) -> Duration {
    Duration::from_nanos(end_ns.saturating_sub(start_ns))
}
