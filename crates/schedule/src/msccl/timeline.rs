//! Puts a document's steps on a time axis and finds their longest chain. Unlike the verifier, it takes
//! broken files too: it ignores references to nothing, and cuts cycles.

use std::collections::BTreeMap;

use super::check::Steps;
use super::document::{Action, Document, Instruction};
use crate::verify::StepId;

/// Every table is indexed by [`StepId`].
pub struct Timeline {
    pub causes: Vec<Vec<(StepId, Edge)>>,
    pub starts: Vec<u32>,
    /// The chain with the most steps other than `nop`s, and of those the most messages, first step first.
    pub critical_path: Vec<StepId>,
    pub critical_steps: usize,
    pub critical_messages: usize,
}

/// Why a step comes after another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edge {
    Block,
    Dependency,
    Message,
}

/// The longest chain that ends at a step.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Chain {
    steps: usize,
    messages: usize,
    previous: Option<StepId>,
}

impl Timeline {
    /// A step starts when its last cause has ended and the link's delay has passed. Cycles are cut at
    /// the steps of `stuck` if they can be.
    pub fn of(
        document: &Document,
        stuck: &[StepId],
        duration: impl Fn(&Instruction) -> u32,
        delay: impl Fn(Edge) -> u32,
    ) -> Self {
        let steps: Vec<&Instruction> = document.steps().collect();
        let causes = causes(document);
        let mut starts = vec![0; steps.len()];
        let mut chains: Vec<Option<Chain>> = vec![None; steps.len()];
        for id in causes_first(&causes, stuck) {
            let mut longest = Chain::default();
            for &(cause, link) in &causes[id] {
                let Some(chain) = chains[cause as usize] else { continue };
                starts[id] =
                    starts[id].max(starts[cause as usize] + duration(steps[cause as usize]) + delay(link));
                let messages = chain.messages + usize::from(link == Edge::Message);
                longest = longest.max(Chain { messages, previous: Some(cause), ..chain });
            }
            longest.steps += usize::from(steps[id].action != Action::Nop);
            chains[id] = Some(longest);
        }
        let chain = |id: StepId| chains[id as usize].unwrap_or_default();
        let last = (0..steps.len() as StepId).rev().max_by_key(|&id| (chain(id).steps, chain(id).messages));
        let Chain { steps: critical_steps, messages: critical_messages, .. } =
            last.map(chain).unwrap_or_default();
        let mut critical_path: Vec<StepId> = std::iter::successors(last, |&id| chain(id).previous).collect();
        critical_path.reverse();
        Self { causes, starts, critical_path, critical_steps, critical_messages }
    }
}

fn causes(document: &Document) -> Vec<Vec<(StepId, Edge)>> {
    let ids = Steps::of(document);
    let mut causes = Vec::new();
    // For each (sender, receiver, channel), its (sends, receives).
    let mut connections: BTreeMap<_, (Vec<StepId>, Vec<StepId>)> = BTreeMap::new();
    for (gpu, block) in document.blocks() {
        for step in &block.steps {
            let id = causes.len() as StepId;
            let mut own = Vec::from_iter((step.number > 0).then(|| (id - 1, Edge::Block)));
            if let Some((block, number)) = step.dependency
                && gpu.step(block, number).is_some()
            {
                own.push((ids.id(gpu.id, block, number), Edge::Dependency));
            }
            causes.push(own);
            if step.sends() {
                connections.entry((gpu.id, block.send, block.channel)).or_default().0.push(id);
            }
            if step.receives() {
                connections.entry((block.receive, gpu.id, block.channel)).or_default().1.push(id);
            }
        }
    }
    for (send, receive) in
        connections.into_values().flat_map(|(sends, receives)| sends.into_iter().zip(receives))
    {
        causes[receive as usize].push((send, Edge::Message));
    }
    causes
}

/// Every step after its causes. If only cycles remain, a stuck step or else the first step left goes
/// next, which keeps the order within each block.
fn causes_first(causes: &[Vec<(StepId, Edge)>], stuck: &[StepId]) -> Vec<usize> {
    let mut effects = vec![Vec::new(); causes.len()];
    for (id, own) in causes.iter().enumerate() {
        own.iter().for_each(|&(cause, _)| effects[cause as usize].push(id));
    }
    let mut unplaced_causes: Vec<usize> = causes.iter().map(Vec::len).collect();
    let mut ready: Vec<usize> = (0..causes.len()).filter(|&id| causes[id].is_empty()).collect();
    let (mut order, mut placed) = (Vec::new(), vec![false; causes.len()]);
    let mut rest = stuck.iter().map(|&id| id as usize).chain(0..causes.len());
    while let Some(id) = ready.pop().or_else(|| rest.next()) {
        if std::mem::replace(&mut placed[id], true) {
            continue;
        }
        order.push(id);
        for &effect in &effects[id] {
            unplaced_causes[effect] -= 1;
            if unplaced_causes[effect] == 0 {
                ready.push(effect);
            }
        }
    }
    order
}
