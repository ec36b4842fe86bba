//! What can be wrong with a program, and a list that keeps the first few faults of each kind.

use collbench_core::named_enum;

/// One mistake often has thousands of symptoms, and the first few show it.
const KEPT_PER_KIND: usize = 8;

/// Steps are numbered in the order in which they were added, so those of a lane are consecutive.
pub type StepId = u32;

named_enum! {
    /// A kind of fault, in the order in which they are checked.
    pub enum FaultKind as "fault kind" {
        Malformed = "malformed",
        MissingAttribute = "missing-attribute",
        BadValue = "bad-value",
        BadId = "bad-id",
        BadPeer = "bad-peer",
        BadChannel = "bad-channel",
        DuplicateConnection = "duplicate-connection",
        OutOfBounds = "out-of-bounds",
        BadDep = "bad-dep",
        Unmatched = "unmatched",
        CountMismatch = "count-mismatch",
        Deadlock = "deadlock",
        Race = "race",
        UninitRead = "uninit-read",
        WrongResult = "wrong-result",
        InputClobbered = "input-clobbered",
        FifoDeadlock = "fifo-deadlock",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    /// The steps that the message is about, the main one first.
    pub steps: Vec<StepId>,
    /// The rank that it is about, if it has no step.
    pub rank: Option<u32>,
}

/// The faults found so far.
#[derive(Clone, Debug)]
pub struct Faults<T = Fault> {
    kept: Vec<T>,
    found: [usize; FaultKind::ALL.len()],
}

impl Fault {
    pub fn new(kind: FaultKind, steps: impl Into<Vec<StepId>>, message: String) -> Self {
        Self { kind, message, steps: steps.into(), rank: None }
    }
}

impl Faults {
    pub fn push(&mut self, fault: Fault) {
        self.add(fault.kind, || fault);
    }

    /// Adds a fault of some steps. The message is only made if the fault is kept.
    pub fn report(&mut self, kind: FaultKind, steps: &[StepId], message: impl FnOnce() -> String) {
        self.add(kind, || Fault::new(kind, steps, message()));
    }
}

impl<T> Faults<T> {
    /// Counts a fault, and makes and keeps it unless its kind has enough examples.
    pub fn add(&mut self, kind: FaultKind, fault: impl FnOnce() -> T) {
        self.found[kind as usize] += 1;
        if self.found[kind as usize] <= KEPT_PER_KIND {
            self.kept.push(fault());
        }
    }

    /// Takes over another list, converting the faults that it kept.
    pub fn absorb(&mut self, other: Faults, mut convert: impl FnMut(Fault) -> T) {
        let mut unseen = other.found;
        for fault in other.kept {
            unseen[fault.kind as usize] -= 1;
            self.add(fault.kind, || convert(fault));
        }
        for (found, unseen) in self.found.iter_mut().zip(unseen) {
            *found += unseen;
        }
    }

    /// How many were found, kept or not.
    pub fn count(&self) -> usize {
        self.found.iter().sum()
    }

    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    pub fn kept(&self) -> &[T] {
        &self.kept
    }
}

impl<T> Default for Faults<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), found: [0; FaultKind::ALL.len()] }
    }
}
