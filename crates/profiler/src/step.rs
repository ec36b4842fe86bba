//! The three phases of one message between nodes.

/// When each phase of a proxy step began.
pub struct StepTimes {
    is_send: bool,
    times_ns: [Option<u64>; 3],
    pub bytes: u64,
}

impl StepTimes {
    pub fn new(is_send: bool, start_ns: u64) -> Self {
        Self { is_send, times_ns: [Some(start_ns), None, None], bytes: 0 }
    }

    /// NCCL repeats a state each time that it tries again, and the first time counts.
    pub fn enter_phase(&mut self, phase: usize, at_ns: u64, bytes: u64) {
        self.times_ns[phase].get_or_insert(at_ns);
        // In the other phases, the size is that of whichever step moved last.
        if phase == if self.is_send { 2 } else { 1 } {
            self.bytes = bytes;
        }
    }

    pub fn is_send(&self) -> bool {
        self.is_send
    }

    pub fn start_ns(&self) -> u64 {
        self.times_ns[0].unwrap_or_default()
    }

    /// A phase that was never entered took no time.
    pub fn phase_ns(&self, end_ns: u64) -> [u64; 3] {
        let third = self.times_ns[2].unwrap_or(end_ns);
        let times_ns = [self.start_ns(), self.times_ns[1].unwrap_or(third), third, end_ns];
        [0, 1, 2].map(|phase| times_ns[phase + 1].saturating_sub(times_ns[phase]))
    }
}
