//! Where the timed part of a batch starts and ends. Both engines are timed by this.

use std::time::Duration;

use crate::device::{Device, Marks};
use crate::error::{Error, Result};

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

    /// The time of a batch that has ended.
    pub fn read(stopwatch: Option<&Self>) -> Result<Duration> {
        let untimed = || Error::Failed("the batch was not made for timing".into());
        Ok(stopwatch.ok_or_else(untimed)?.marks.between(START, END))
    }
}
