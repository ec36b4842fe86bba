//! One attempt of the search: with speeds and path types fixed, adds channels by backtracking.

use std::cmp::Reverse;

use super::routes::{Route, Routes};
use crate::graph::GraphPattern;
use crate::machine::Machine;
use crate::paths::PathType;

/// The separate budget for trying the GPUs in the order of the file.
const FILE_ORDER_STEPS: u32 = 1 << 10;

/// What an attempt holds fixed.
#[derive(Clone, Copy)]
pub struct Terms {
    pub pattern: GraphPattern,
    pub intra_gb_s: f32,
    pub inter_gb_s: f32,
    pub intra_type: PathType,
    pub inter_type: PathType,
    pub same_channels: bool,
    pub cross_nic: u32,
    pub min_channels: usize,
    pub max_channels: usize,
}

/// A set of channels. GPUs and nets are indexes into the machine's lists.
#[derive(Clone)]
pub struct Found {
    pub terms: Terms,
    /// The channels' orders, end to end.
    pub gpus: Vec<usize>,
    /// Each channel's entry and exit. They mean nothing on a node without nets.
    pub nets: Vec<[usize; 2]>,
    pub hops: usize,
}

/// How an attempt ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Budget {
    StepsLeft(u32),
    /// It improved on the best with as many channels as are wanted.
    Perfect,
}

/// How the next GPU of a channel is chosen.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    OfFile,
    OfLastChannel,
    Free,
}

pub struct Attempt<'a> {
    machine: &'a Machine,
    routes: &'a Routes,
    best: &'a mut Found,
    /// The finished channels, and then the one in progress.
    current: Found,
    finished: usize,
    budget: Budget,
    spare_gb_s: Vec<f32>,
    spare_net_gb_s: Vec<f32>,
    entries: &'a [usize],
    exits: &'a [Vec<usize>],
}

/// Searches under `terms` for at most `steps`, and replaces `best` by anything better. Hops are counted from
/// `base_hops`.
pub fn run(
    machine: &Machine,
    routes: &Routes,
    terms: Terms,
    steps: u32,
    base_hops: usize,
    best: &mut Found,
) -> Budget {
    let gpus = machine.gpus.len();
    let exits: Vec<_> = (0..gpus).map(|gpu| routes.nets_of(gpu..gpu + 1, terms.inter_type)).collect();
    let mut attempt = Attempt {
        machine,
        routes,
        best,
        current: Found { terms, gpus: Vec::new(), nets: Vec::new(), hops: base_hops },
        finished: 0,
        budget: Budget::StepsLeft(steps),
        spare_gb_s: machine.links.iter().map(|link| link.gb_s).collect(),
        spare_net_gb_s: machine.nets.iter().map(|net| net.gb_s).collect(),
        entries: &routes.nets_of(0..gpus, terms.inter_type),
        exits: &exits,
    };
    attempt.start_channel();
    attempt.budget
}

impl<'a> Attempt<'a> {
    fn is_over(&self) -> bool {
        matches!(self.budget, Budget::StepsLeft(0) | Budget::Perfect)
    }

    fn spend_step(&mut self) -> bool {
        let Budget::StepsLeft(steps @ 1..) = self.budget else { return false };
        self.budget = Budget::StepsLeft(steps - 1);
        true
    }

    /// The GPUs of the channel in progress.
    fn placed(&self) -> &[usize] {
        &self.current.gpus[self.finished * self.machine.gpus.len()..]
    }

    /// The GPU that the last channel had at the next position.
    fn replayed(&self) -> usize {
        self.current.gpus[self.current.gpus.len() - self.machine.gpus.len()]
    }

    fn may_differ(&self) -> bool {
        self.finished == 0 || !self.current.terms.same_channels
    }

    /// The nets of the channel before, if this one must use them the other way round.
    fn partner(&self) -> Option<[usize; 2]> {
        let Terms { pattern, cross_nic, .. } = self.current.terms;
        (pattern == GraphPattern::Ring && cross_nic == 2 && self.finished % 2 == 1)
            .then(|| self.current.nets[self.finished - 1])
    }

    /// Runs `then` with the route's bandwidth reserved, if the terms and the links allow it.
    fn cross(&mut self, route: &Route, worst: PathType, gb_s: f32, then: impl FnOnce(&mut Self)) {
        let both_ways = self.current.terms.pattern != GraphPattern::Ring;
        let is_allowed = route.kind <= worst && (!both_ways || route.back_kind <= worst);
        // Between the hosts of an NVLink domain, a GPU without NVLink has no path.
        if is_allowed && route.gb_s > 0.0 && !self.is_over() && route.reserve(&mut self.spare_gb_s, gb_s) {
            self.current.hops += route.hops;
            then(self);
            self.current.hops -= route.hops;
            route.release(&mut self.spare_gb_s, gb_s);
        }
    }

    fn start_channel(&mut self) {
        self.current.nets.push([0, 0]);
        if self.machine.nets.is_empty() {
            match self.finished {
                0 => self.place(0, None, Order::OfFile),
                _ => self.place(self.replayed(), None, Order::OfLastChannel),
            }
            if self.may_differ() {
                (0..self.machine.gpus.len()).for_each(|gpu| self.place(gpu, None, Order::Free));
            }
        } else {
            for turn in 0..self.entries.len() {
                self.enter(self.entries[(self.finished + turn) % self.entries.len()]);
            }
        }
        self.current.nets.pop();
    }

    fn enter(&mut self, net: usize) {
        let whole_gb_s = self.current.terms.inter_gb_s.trunc();
        if self.spare_net_gb_s[net] < whole_gb_s || self.partner().is_some_and(|[_, exit]| exit != net) {
            return;
        }
        self.current.nets[self.finished][0] = net;
        self.charge_port(net, whole_gb_s);
        if self.finished > 0 {
            self.enter_at(net, self.replayed(), Order::OfLastChannel);
        } else if self.machine.nvswitch.is_none() {
            let outer = std::mem::replace(&mut self.budget, Budget::StepsLeft(FILE_ORDER_STEPS));
            self.enter_at(net, 0, Order::OfFile);
            if self.budget != Budget::Perfect {
                self.budget = outer;
            }
        }
        if self.may_differ() && !self.is_over() {
            let routes: &'a [Route] = &self.routes.from_nets[net];
            let nearness = |route: &Route| (route.gb_s, Reverse(route.hops));
            let nearest =
                routes.iter().map(nearness).reduce(|best, other| if other > best { other } else { best });
            for turn in 0..routes.len() {
                let gpu = (self.finished + turn) % routes.len();
                if Some(nearness(&routes[gpu])) == nearest {
                    self.enter_at(net, gpu, Order::Free);
                }
            }
        }
        self.charge_port(net, -whole_gb_s);
    }

    fn charge_port(&mut self, net: usize, gb_s: f32) {
        let nets = &self.machine.nets;
        for (other, spare) in nets.iter().zip(&mut self.spare_net_gb_s) {
            if other.port == nets[net].port {
                *spare -= gb_s;
            }
        }
    }

    fn enter_at(&mut self, net: usize, gpu: usize, order: Order) {
        let Terms { pattern, inter_type, inter_gb_s, .. } = self.current.terms;
        let exit_at = if pattern == GraphPattern::Ring { self.machine.gpus.len() - 1 } else { 0 };
        let routes = self.routes;
        self.cross(&routes.from_nets[net][gpu], inter_type, inter_gb_s, |this| {
            this.place(gpu, Some(exit_at), order)
        });
    }

    /// `exit_at` is the position in the channel of the next GPU that must reach a net.
    fn place(&mut self, gpu: usize, exit_at: Option<usize>, order: Order) {
        self.current.gpus.push(gpu);
        self.go_on(gpu, exit_at, order);
        self.current.gpus.pop();
    }

    fn go_on(&mut self, gpu: usize, exit_at: Option<usize>, order: Order) {
        if !self.spend_step() {
            return;
        }
        let Terms { pattern, intra_type, intra_gb_s, .. } = self.current.terms;
        let (position, routes) = (self.placed().len() - 1, self.routes);
        let onward = &routes.between_gpus[gpu];
        if exit_at == Some(position) {
            self.leave(gpu, position, order);
        } else if position + 1 < onward.len() {
            let step = |this: &mut Self, next: usize| {
                this.cross(&onward[next], intra_type, intra_gb_s, |this| this.place(next, exit_at, order));
            };
            match order {
                Order::OfFile => step(self, position + 1),
                Order::OfLastChannel => step(self, self.replayed()),
                Order::Free => {
                    for next in self.candidates(gpu, exit_at.map(|exit_at| exit_at - position)) {
                        step(self, next);
                    }
                }
            }
        } else if pattern == GraphPattern::Ring && self.machine.nets.is_empty() {
            self.cross(&onward[self.placed()[0]], intra_type, intra_gb_s, Self::finish_channel);
        } else {
            self.finish_channel();
        }
    }

    fn leave(&mut self, gpu: usize, position: usize, order: Order) {
        let Terms { pattern, inter_type, inter_gb_s, cross_nic, .. } = self.current.terms;
        let (nets, routes, exits) = (&self.machine.nets, self.routes, self.exits);
        let [entry, first_exit] = self.current.nets[self.finished];
        // A balanced tree's first two GPUs each send half, to one net.
        let is_balanced = pattern == GraphPattern::BalancedTree;
        let gb_s = if is_balanced { inter_gb_s / 2.0 } else { inter_gb_s };
        let next_exit_at = (is_balanced && position == 0).then_some(1);
        let only = match pattern {
            GraphPattern::Tree => Some(entry),
            GraphPattern::BalancedTree if position > 0 => Some(first_exit),
            _ => self.partner().map(|[entry, _]| entry),
        };
        for &net in &exits[gpu] {
            if only.is_none_or(|only| only == net) && (cross_nic != 0 || nets[net].port == nets[entry].port) {
                self.cross(&routes.to_nets[gpu][net], inter_type, gb_s, |this| {
                    this.current.nets[this.finished][1] = net;
                    this.go_on(gpu, next_exit_at, order);
                });
            }
        }
    }

    /// The GPUs to try after `gpu`, best first. An exit is due in `to_exit` hops.
    fn candidates(&self, gpu: usize, to_exit: Option<usize>) -> Vec<usize> {
        let onward = &self.routes.between_gpus[gpu];
        let ahead = |distance: usize| (gpu + distance) % onward.len();
        let is_free = |next: &usize| !self.placed().contains(next);
        if self.machine.nvswitch.is_some() {
            let (next, previous) = (ahead(1), ahead(onward.len() - 1));
            let mut neighbours = match self.current.terms.pattern {
                GraphPattern::Ring => vec![previous, next],
                GraphPattern::BalancedTree => vec![next, previous],
                _ => vec![next],
            };
            neighbours.dedup();
            neighbours.retain(is_free);
            return neighbours;
        }
        let inside = |next: usize| (Reverse(onward[next].gb_s as i32), onward[next].hops);
        let outside = |next: usize| {
            let route = &self.routes.from_nets[self.current.nets[self.finished][0]][next];
            let [up, down] = self.routes.pci_links[next];
            (
                Reverse(route.gb_s as i32),
                Reverse(self.spare_gb_s[up].min(self.spare_gb_s[down]) as i32),
                route.hops,
            )
        };
        // This is the search's hottest code: each key is made once, and the few GPUs are sorted as they come.
        let mut ranked = Vec::with_capacity(onward.len());
        let mut candidates = Vec::with_capacity(onward.len());
        for next in (1..onward.len()).map(ahead).filter(is_free) {
            let key = (to_exit.map(|_| outside(next)), inside(next));
            let position = ranked.partition_point(|earlier| *earlier <= key);
            ranked.insert(position, key);
            candidates.insert(position, next);
        }
        // With nothing to choose inside the node, the GPUs nearest the net are saved for the exit.
        if to_exit > Some(1) && ranked.iter().all(|key| key.1 == ranked[0].1) {
            candidates.reverse();
        }
        candidates
    }

    fn finish_channel(&mut self) {
        if !self.spend_step() {
            return;
        }
        self.finished += 1;
        let is_full = self.finished == self.current.terms.max_channels;
        if self.current.beats(self.best) {
            self.best.clone_from(&self.current);
            if is_full {
                self.budget = Budget::Perfect;
            }
        }
        if !is_full {
            self.start_channel();
        }
        self.finished -= 1;
    }
}

impl Found {
    pub fn channels(&self) -> usize {
        self.nets.len()
    }

    fn beats(&self, other: &Self) -> bool {
        let [mine, theirs] = [self, other].map(|found| found.channels() as f32 * found.terms.intra_gb_s);
        let is_alike =
            (self.terms.pattern, self.terms.cross_nic) == (other.terms.pattern, other.terms.cross_nic);
        self.channels() >= self.terms.min_channels
            && (mine > theirs || mine == theirs && is_alike && self.hops < other.hops)
    }
}
