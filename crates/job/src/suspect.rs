//! A rank at fault, and the evidence against it.

use collbench_core::collective::DataType;
use collbench_records::{Call, Frame, Operation};
use serde::{Serialize, Serializer};

#[derive(Debug, Serialize)]
pub struct Suspect {
    pub rank: u32,
    pub kind: SuspectKind,
    #[serde(serialize_with = "crate::as_text")]
    pub evidence: Evidence,
    pub host: Option<String>,
    /// The call at which it shows.
    pub call: Option<CallName>,
    /// What it costs the other ranks in each step.
    pub delay_us: Option<f64>,
    /// Of `call`, innermost frame first.
    pub stack: Vec<Frame>,
}

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SuspectKind {
    Mismatch,
    Missing,
    /// It loses time before its calls.
    Late,
    /// It loses time inside them.
    Slow,
}

#[derive(Debug)]
pub enum Evidence {
    /// It made another call than the others of its group.
    OtherCall {
        own: CallName,
        usual: CallName,
        others: Vec<u32>,
    },
    /// Ranks wait for each other in a circle, and it broke the order of its own earlier calls.
    OutOfOrder {
        own: CallName,
        awaited: CallName,
    },
    /// Others wait for it, and it waits for nobody.
    NeverCalled {
        call: CallName,
        waiting: Vec<u32>,
        last: Option<CallName>,
    },
    /// The others' kernels run, and nothing that is recorded holds up its own.
    NeverStarted {
        call: CallName,
    },
    /// The others finished a call that it did not.
    NeverFinished {
        call: CallName,
    },
    /// All waits lead to it, and it left no dump, but its log ends before the call.
    NoDump {
        call: CallName,
        waiting: Vec<u32>,
    },
    /// Its process fell silent before the others began to wait.
    Silent,
    Late(Lateness),
    /// It is the one rank that these slow groups share.
    Slow {
        groups: Vec<SlowGroup>,
    },
}

#[derive(Debug)]
pub struct Lateness {
    /// How much longer its peers wait than it does, in a step in which it is late.
    pub waited_us: f64,
    pub step_us: Option<f64>,
    pub late_steps: usize,
    pub steps: usize,
    /// Whether the record marks steps. Otherwise they are repeats of its calls.
    pub has_steps: bool,
    /// Whether it counts only for being steady. The same delay may then be waited for in each call of a step.
    pub is_short: bool,
    /// The call to which it comes latest in a step, and by how much.
    pub latest: Option<(CallName, f64)>,
    /// How much longer than its peers it computes in a step.
    pub extra_compute_us: Option<f64>,
}

/// A group whose transfers take longer than those of like groups.
#[derive(Clone, Debug)]
pub struct SlowGroup {
    pub name: String,
    pub members: Vec<u32>,
    pub ratio: f64,
    pub extra_us_per_step: Option<f64>,
}

/// A call, as people are told of it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CallName {
    pub group: Option<String>,
    pub description: Option<String>,
    #[serde(serialize_with = "operation_as_text")]
    pub operation: Operation,
    pub sequence: Option<u64>,
    pub dtype: Option<DataType>,
    pub bytes: Option<u64>,
}

fn operation_as_text<S: Serializer>(operation: &Operation, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&crate::words::operation(*operation))
}

impl Suspect {
    pub(crate) fn new(rank: u32, evidence: Evidence) -> Self {
        use {Evidence::*, SuspectKind as Kind};
        let (kind, call, delay_us) = match &evidence {
            OtherCall { own, .. } | OutOfOrder { own, .. } => (Kind::Mismatch, Some(own), None),
            NeverCalled { call, .. }
            | NeverStarted { call }
            | NeverFinished { call }
            | NoDump { call, .. } => (Kind::Missing, Some(call), None),
            Silent => (Kind::Missing, None, None),
            Late(late) => (Kind::Late, late.latest.as_ref().map(|(call, _)| call), Some(late.delay_us())),
            Slow { groups } => (Kind::Slow, None, groups.iter().map(|group| group.extra_us_per_step).sum()),
        };
        Self { rank, kind, call: call.cloned(), delay_us, evidence, host: None, stack: Vec::new() }
    }

    pub(crate) fn with_stack_of(self, call: &Call) -> Self {
        Self { stack: call.stack.as_deref().cloned().unwrap_or_default(), ..self }
    }
}

impl Lateness {
    /// The call and the delay, if one delay is most of the waiting.
    pub fn single_delay(&self) -> Option<&(CallName, f64)> {
        self.latest.as_ref().filter(|(_, delay_us)| self.is_short || *delay_us >= self.waited_us / 2.0)
    }

    /// After one long delay, the peers' hosts have run ahead, so their GPUs then wait for time that is not lost.
    pub fn delay_us(&self) -> f64 {
        self.single_delay().map_or(self.waited_us, |(_, delay_us)| delay_us.min(self.waited_us))
    }
}
