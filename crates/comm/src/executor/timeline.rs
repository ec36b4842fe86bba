//! Turns the times that a lane noted into steps with phases.
//!
//! On a GPU, a lane's steps overlap. A step is charged only from the end of the one before, so a wait that
//! was hidden behind earlier work costs nothing, and a lane's steps add up to its whole time.

use collbench_core::event::{FurtherSend, KernelStep, Message, Trace};
use collbench_schedule::flat::{FlatProgram, Numbered};

/// One lane's launch, on the host's clock.
#[derive(Clone, Default)]
pub struct Timeline {
    pub start_ns: u64,
    pub steps: Vec<Stamps>,
}

/// Times since the lane started. A wait that never had to poll has 0.
#[derive(Clone, Copy, Default)]
pub struct Stamps {
    pub dependency_ns: u64,
    pub receive_ns: u64,
    pub credit_ns: u64,
    pub end_ns: u64,
    /// How long flags were polled during the moves, and when that stopped.
    pub polled_ns: u64,
    pub arrival_ns: u64,
    /// The port of the message that came last.
    pub late_port: u16,
}

pub fn trace(rank: u32, program: &FlatProgram, timelines: &[Timeline]) -> Trace {
    let mut trace = Trace::default();
    for ((lane, timeline), lane_index) in program.lanes.iter().zip(timelines).zip(0..) {
        trace.dropped += lane.step_count() - timeline.steps.len() as u64;
        let mut begin_ns = 0;
        for (((step, pass), stamps), index) in lane.steps().zip(&timeline.steps).zip(0..) {
            let message = |message: &Numbered| Message {
                peer: message.peer,
                number: message.first as u32 + pass * message.per_pass,
            };
            let late = step.receives.iter().find(|message| message.port == stamps.late_port);
            let phase_ns = stamps.phases(begin_ns);
            trace.kernel.push(KernelStep {
                rank,
                channel: lane.channel,
                lane: lane_index,
                index,
                received: late.or(step.receives.first()).map(message),
                sent: step.sends.first().map(message),
                bytes: step.bytes,
                start_ns: timeline.start_ns + begin_ns,
                phase_ns,
                operands: step.operands,
            });
            trace.further_sends.extend(step.sends.iter().skip(1).map(|sent| FurtherSend {
                rank,
                channel: lane.channel,
                lane: lane_index,
                index,
                message: message(sent),
            }));
            begin_ns += phase_ns.iter().sum::<u64>();
        }
    }
    trace
}

impl Stamps {
    /// The time in each of `KernelPhase::ALL`, for a step whose predecessor ended at `begin_ns`.
    fn phases(&self, begin_ns: u64) -> [u64; 4] {
        let end = self.end_ns.max(begin_ns);
        let dependency = self.dependency_ns.clamp(begin_ns, end);
        let receive = self.receive_ns.clamp(dependency, end);
        let credit = self.credit_ns.clamp(receive, end);
        let polled = self.polled_ns.min(self.arrival_ns.clamp(credit, end) - credit);
        [dependency - begin_ns, receive - dependency + polled, credit - receive, end - credit - polled]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_count_only_from_the_end_of_the_step_before() {
        let stamps =
            Stamps { dependency_ns: 50, receive_ns: 130, credit_ns: 150, end_ns: 200, ..Stamps::default() };
        assert_eq!(stamps.phases(0), [50, 80, 20, 50]);
        assert_eq!(stamps.phases(100), [0, 30, 20, 50]);
        assert_eq!(stamps.phases(180), [0, 0, 0, 20]);
    }

    #[test]
    fn polling_flags_is_waiting_for_a_peer() {
        let stamps = Stamps { polled_ns: 60, arrival_ns: 170, end_ns: 200, ..Stamps::default() };
        assert_eq!(stamps.phases(100), [0, 60, 0, 40]);
        assert_eq!(stamps.phases(150), [0, 20, 0, 30]);
    }
}
