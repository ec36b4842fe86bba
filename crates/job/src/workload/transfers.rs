//! Takes the wait for peers out of calls' times. Only differences on one rank's clock are used.

use std::collections::HashMap;

use collbench_analysis::tune;
use collbench_core::collective::Collective;
use collbench_records::{Call, Record};

#[derive(Default)]
pub struct Transfers<'a> {
    by_number: HashMap<Number<'a>, Least>,
    /// The shortest of all like calls.
    by_kind: HashMap<tune::Call, f64>,
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub duration_us: f64,
    /// From the last member's launch to its start.
    pub queued_us: f64,
}

/// A group's name, and which of its collectives.
type Number<'a> = (&'a str, Collective, u64);

/// Over the members that were recorded.
#[derive(Clone, Copy)]
struct Least {
    duration_us: f64,
    launch_to_end_us: f64,
    members: u32,
}

impl<'a> Transfers<'a> {
    pub fn add(&mut self, record: &'a Record, call: &Call, kind: tune::Call) {
        let Some(own) = Least::of(call) else { return };
        let shortest_us = self.by_kind.entry(kind).or_insert(own.duration_us);
        *shortest_us = shortest_us.min(own.duration_us);
        if let Some(number) = number(record, call, kind) {
            self.by_number.entry(number).and_modify(|least| least.add(own)).or_insert(own);
        }
    }

    /// The member that came last waited for nobody. If that may not be among those recorded, or the call is a send,
    /// the shortest like call stands in.
    pub fn of_call(&self, record: &Record, call: &Call, kind: tune::Call) -> Option<Transfer> {
        let joined = number(record, call, kind).and_then(|number| self.by_number.get(&number).copied());
        let least = joined.or_else(|| Least::of(call))?;
        Some(Transfer {
            duration_us: if least.members >= kind.ranks { least.duration_us } else { self.by_kind[&kind] },
            queued_us: (least.launch_to_end_us - least.duration_us).max(0.0),
        })
    }
}

fn number<'a>(record: &'a Record, call: &Call, kind: tune::Call) -> Option<Number<'a>> {
    let sequence =
        call.sequence.filter(|_| kind.collective != Collective::SendRecv && call.duration_us.is_some())?;
    Some((&record.group_of(call)?.name, kind.collective, sequence))
}

impl Least {
    fn of(call: &Call) -> Option<Self> {
        let launch_and_kernel = call.issued_us.zip(call.kernel.as_ref());
        let launch_to_end_us =
            launch_and_kernel.map_or(f64::INFINITY, |(issued_us, it)| it.span.end_us - issued_us);
        Some(Self { duration_us: call.duration_us?, launch_to_end_us, members: 1 })
    }

    fn add(&mut self, other: Self) {
        self.duration_us = self.duration_us.min(other.duration_us);
        self.launch_to_end_us = self.launch_to_end_us.min(other.launch_to_end_us);
        self.members += other.members;
    }
}
