//! Times one operation and one matrix product on a rank, alone or started together.

use std::time::Duration;

use collbench_comm::device::Gemm;
use collbench_core::Result;
use collbench_core::collective::Backend;
use serde::{Deserialize, Serialize};

use crate::engine::{Batch, Engine};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parts {
    Collective,
    Gemm,
    Both,
}

/// What did not run on the rank took no time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lap {
    pub collective: Duration,
    pub product: Duration,
    /// From the first start to the last end.
    pub both: Duration,
    /// From the collective's start to the product's.
    pub lag: Duration,
    pub wrong_elements: u64,
    /// The offset of the first of them, in the product of the first rank that has any.
    pub first_wrong: Option<u64>,
}

impl Lap {
    /// The slowest rank's times, and all ranks' wrong elements.
    pub fn join(self, other: Self) -> Self {
        Self {
            collective: self.collective.max(other.collective),
            product: self.product.max(other.product),
            both: self.both.max(other.both),
            lag: self.lag.max(other.lag),
            wrong_elements: self.wrong_elements + other.wrong_elements,
            first_wrong: self.first_wrong.or(other.first_wrong),
        }
    }
}

/// `product` is `None` on a rank whose device has another rank's.
pub fn time<E: Engine>(
    engine: &mut E,
    batch: &Batch<E>,
    mut product: Option<&mut Gemm>,
    parts: Parts,
) -> Result<Lap> {
    // Also before the collective alone, which must find the caches in the same state.
    product.as_deref_mut().map(Gemm::poison).transpose()?;
    match (product, parts) {
        (Some(product), Parts::Both) => together(engine, batch, product),
        (Some(product), Parts::Gemm) => {
            product.queue_alone()?;
            let multiplied = product.finish()?;
            let product = between(multiplied.span_ns.start, multiplied.span_ns.end);
            let (wrong_elements, first_wrong) = (multiplied.wrong_elements, multiplied.first_wrong);
            Ok(Lap { product, both: product, wrong_elements, first_wrong, ..Lap::default() })
        }
        (None, Parts::Gemm) => Ok(Lap::default()),
        _ => batch.time(engine).map(|collective| Lap { collective, both: collective, ..Lap::default() }),
    }
}

/// The product waits for the mark at which the collective starts, and so finds its blocks in place.
fn together<E: Engine>(engine: &mut E, batch: &Batch<E>, product: &mut Gemm) -> Result<Lap> {
    batch.reset()?;
    engine.stream().hold()?;
    if engine.stream().device().backend() == Backend::Cpu {
        // Launching may run the whole operation.
        batch.start_with(product)?;
        engine.launch(batch)?;
    } else {
        // If the streams share a hardware queue, a waiting product must not stand before what it waits for.
        engine.launch(batch)?;
        batch.start_with(product)?;
    }
    let waited = engine.wait();
    let multiplied = product.finish();
    let (collective, multiplied) = (waited.and_then(|()| batch.span_ns())?, multiplied?);
    let product = multiplied.span_ns;
    Ok(Lap {
        collective: between(collective.start, collective.end),
        product: between(product.start, product.end),
        both: between(collective.start.min(product.start), collective.end.max(product.end)),
        lag: between(collective.start, product.start),
        wrong_elements: multiplied.wrong_elements,
        first_wrong: multiplied.first_wrong,
    })
}

fn between(start_ns: u64, end_ns: u64) -> Duration {
    Duration::from_nanos(end_ns.saturating_sub(start_ns))
}
