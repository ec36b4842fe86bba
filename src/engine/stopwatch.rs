//! Where the timed part of a batch starts and ends. Both engines are timed by this.

use std::ops::Range;
use std::time::Duration;

use collbench_comm::device::{Device, Gemm, Marks};
use collbench_core::{Error, Result};

const START: usize = 0;
const END: usize = 1;

pub struct Stopwatch {
    pub marks: Marks,
    /// The operations that run before it starts, and all of them.
    untimed: usize,
    total: usize,
}

impl Stopwatch {
    pub fn new(device: &Device, untimed: usize, total: usize) -> Result<Self> {
        Ok(Self { marks: Marks::new(device, 2)?, untimed, total })
    }

    /// The mark that follows the operation at this position, if one does.
    pub fn mark_after(&self, position: usize) -> Option<usize> {
        [(self.untimed, START), (self.total, END)]
            .into_iter()
            .find(|&(count, _)| count == position + 1)
            .map(|(_, mark)| mark)
    }

    /// A batch's stopwatch, which only a timed one has.
    pub fn of(stopwatch: Option<&Self>) -> Result<&Self> {
        stopwatch.ok_or_else(|| Error::Failed("the batch was not made for timing".into()))
    }

    /// The time of a batch that has ended.
    pub fn read(stopwatch: Option<&Self>) -> Result<Duration> {
        Ok(Self::of(stopwatch)?.marks.between(START, END))
    }

    pub fn span_ns(&self) -> Range<u64> {
        self.marks.time_ns(START)..self.marks.time_ns(END)
    }

    /// Forgets the last launch, so that a product can wait for the next.
    pub fn reset(&self) {
        self.marks.clear(START);
    }

    /// Queues a product that starts when this does.
    pub fn start_with(&self, product: &mut Gemm) -> Result<()> {
        product.queue_after(&self.marks, START)
    }
}
