//! NCCL 2.26's search for the rings and trees of one node: a sequence of attempts under ever looser terms.
//!
//! Budgets count steps and not time, so the result depends on the input alone.

mod attempt;
mod routes;

use attempt::{Budget, Found, Terms};
use routes::Routes;

use super::graph::{self, Channel, GraphPattern, MAX_SEARCHED, TopoGraph};
use super::machine::{LinkKind, Machine, Make, UNLIMITED_GB_S};
use super::paths::{PathType, Paths};
use super::warnings::Warnings;

const SAME_CHANNELS_STEPS: u32 = 1 << 8;
const ATTEMPT_STEPS: u32 = 1 << 14;
const TOTAL_STEPS: u32 = 1 << 19;
/// The speed of the one channel that NCCL uses when it finds none.
const LAST_RESORT_GB_S: f32 = 0.1;

pub struct Search<'a> {
    paths: &'a Paths<'a>,
    machine: &'a Machine,
    routes: Routes,
    /// `NCCL_CROSS_NIC`.
    cross_nic: u32,
    /// The speeds to try, in GB/s, fastest first.
    speeds: &'static [f32],
    /// The most that any GPU can send.
    total_gb_s: f32,
    /// The widest path that a channel must cross.
    widest_gb_s: f32,
    /// The best and the worst type between GPUs, and from a GPU to a net.
    intra_types: [PathType; 2],
    inter_types: [PathType; 2],
}

impl<'a> Search<'a> {
    /// The machine must have a GPU.
    pub fn new(paths: &'a Paths<'a>, cross_nic: u32) -> Self {
        let machine = paths.machine;
        let inside: Vec<_> = paths.gpu_pairs().map(|(from, to)| paths.get(from, to)).collect();
        let outside: Vec<_> = paths.net_pairs().map(|(from, to)| paths.get(from, to)).collect();
        let [intra_types, inter_types] =
            [(&inside, PathType::Loc), (&outside, PathType::Pix)].map(|(paths, default)| {
                let kinds = paths.iter().map(|path| path.kind);
                [kinds.clone().min().unwrap_or(default), kinds.max().unwrap_or(default)]
            });
        let crossed = if outside.is_empty() { &inside } else { &outside };
        let widths = machine.gpus.iter().flat_map(|gpu| {
            [LinkKind::Pci, LinkKind::NvLink].map(|kind| machine.width_gb_s(gpu.vertex, kind))
        });
        Self {
            paths,
            machine,
            routes: Routes::new(paths),
            cross_nic: if machine.nets.len() > 1 { cross_nic } else { 0 },
            speeds: speeds(machine),
            total_gb_s: if crossed.is_empty() { UNLIMITED_GB_S } else { widths.fold(0.0, f32::max) },
            widest_gb_s: crossed.iter().map(|path| path.gb_s).reduce(f32::max).unwrap_or(UNLIMITED_GB_S),
            intra_types,
            inter_types,
        }
    }

    pub fn rings(&self, warnings: &mut Warnings) -> TopoGraph {
        // One ring would leave one direction between two NVLink islands idle.
        let islands = self.paths.groups(PathType::Nvl);
        let is_split = islands.len() == 2 && islands.iter().all(|island| island.len() > 1);
        self.find(graph::RING, GraphPattern::Ring, [if is_split { 2 } else { 1 }, MAX_SEARCHED], warnings)
    }

    pub fn trees(&self, channels: usize, warnings: &mut Warnings) -> TopoGraph {
        let pattern =
            if self.machine.gpus.len() == 1 { GraphPattern::Tree } else { GraphPattern::BalancedTree };
        self.find(graph::TREE, pattern, [channels, channels], warnings)
    }

    fn find(
        &self,
        id: u32,
        pattern: GraphPattern,
        [min_channels, max_channels]: [usize; 2],
        warnings: &mut Warnings,
    ) -> TopoGraph {
        let terms = Terms {
            pattern,
            intra_gb_s: 0.0,
            inter_gb_s: 0.0,
            intra_type: self.intra_types[0],
            inter_type: self.inter_types[0],
            same_channels: true,
            cross_nic: u32::from(self.cross_nic == 1 && pattern != GraphPattern::Tree),
            min_channels,
            max_channels,
        };
        let mut best = Found { terms, gpus: Vec::new(), nets: Vec::new(), hops: 0 };
        self.loosen(&mut best);
        if best.channels() == 0 {
            warnings.add(format!(
                "the search found no {pattern}; like NCCL, it uses one channel at a nominal {LAST_RESORT_GB_S} GB/s"
            ));
            let (gb_s, kind) = (LAST_RESORT_GB_S, PathType::Sys);
            best.terms =
                Terms { intra_gb_s: gb_s, inter_gb_s: gb_s, intra_type: kind, inter_type: kind, ..terms };
            (best.gpus, best.nets) = ((0..self.machine.gpus.len()).collect(), vec![[0, 0]]);
        } else {
            self.duplicate(&mut best);
            self.speed_up(&mut best);
        }
        self.to_graph(id, &best)
    }

    /// Runs an attempt, and gives its budget before and after.
    fn attempt(&self, terms: Terms, base_hops: usize, best: &mut Found) -> (u32, Budget) {
        let steps = if terms.same_channels { SAME_CHANNELS_STEPS } else { ATTEMPT_STEPS };
        (steps, attempt::run(self.machine, &self.routes, terms, steps, base_hops, best))
    }

    /// The position of the first speed that `fits`, or else of the last.
    fn first_speed(&self, fits: impl Fn(f32) -> bool) -> usize {
        self.speeds.iter().position(|&speed| fits(speed)).unwrap_or(self.speeds.len() - 1)
    }

    /// The first pass. Each way of loosening the terms is used up before the next, which resets it.
    fn loosen(&self, best: &mut Found) {
        let (start, gpus) = (best.terms, self.machine.gpus.len() as f64);
        // A chain has one hop fewer than a ring.
        let share = if start.pattern != GraphPattern::Ring && gpus > 1.0 { gpus / (gpus - 1.0) } else { 1.0 };
        let room_gb_s = (f64::from(self.total_gb_s) * share) as f32;
        let mut speed = self
            .first_speed(|speed| speed <= self.widest_gb_s && speed * start.min_channels as f32 <= room_gb_s);
        let (mut terms, mut spent) = (start, 0);
        loop {
            (terms.intra_gb_s, terms.inter_gb_s) = (self.speeds[speed], self.speeds[speed]);
            let (steps, Budget::StepsLeft(left)) = self.attempt(terms, 0, best) else { return };
            if best.channels() as f32 * best.terms.inter_gb_s >= self.total_gb_s {
                return;
            }
            let crosses_amd_sockets = self.machine.make() == Make::Amd && terms.intra_type == PathType::Sys;
            if terms.same_channels && !crosses_amd_sockets {
                (terms.same_channels, spent) = (false, spent + steps);
                continue;
            }
            (terms.same_channels, spent) = (true, spent + steps - left);
            if spent > TOTAL_STEPS && best.channels() > 0 {
                return;
            }
            if self.loosen_shape(&mut terms, &start, best) {
                continue;
            }
            match self.speeds.get(speed + 1) {
                Some(slower) if best.channels() == 0 || f64::from(slower / best.terms.inter_gb_s) > 0.49 => {
                    speed += 1
                }
                _ => return,
            }
        }
    }

    /// Loosens the pattern, a path type or the choice of nets. If none can be, all are back at their start.
    fn loosen_shape(&self, terms: &mut Terms, start: &Terms, best: &Found) -> bool {
        let (has_nets, is_empty) = (!self.machine.nets.is_empty(), best.channels() == 0);
        if self.machine.lowest_sm() >= 90 && terms.pattern == GraphPattern::BalancedTree {
            terms.pattern = GraphPattern::Tree;
            return true;
        }
        terms.pattern = best.terms.pattern;

        let worst_intra = if has_nets { terms.inter_type } else { self.intra_types[1] };
        if (is_empty || terms.intra_type < best.terms.intra_type)
            && let Some(worse) = terms.intra_type.worse().filter(|&worse| worse <= worst_intra)
        {
            terms.intra_type = worse;
            return true;
        }
        terms.intra_type = start.intra_type;

        if (is_empty || terms.inter_type < best.terms.inter_type.max(PathType::Pxn))
            && let Some(worse) = terms.inter_type.worse().filter(|&worse| worse <= self.inter_types[1])
        {
            terms.inter_type = worse;
            return true;
        }
        terms.inter_type = start.inter_type;

        let may_cross = self.cross_nic == 2 && terms.cross_nic == 0 && terms.pattern != GraphPattern::Tree;
        terms.cross_nic = if may_cross { 2 } else { start.cross_nic };
        may_cross
    }

    /// Splits channels that are too fast for one block to fill.
    fn duplicate(&self, best: &mut Found) {
        let (channels, gb_s) = (best.channels(), best.terms.intra_gb_s);
        if gb_s < 25.0 || self.machine.lowest_sm() > 80 && gb_s < 50.0 && channels > 4 {
            return;
        }
        let added = channels.min(best.terms.max_channels - channels);
        best.gpus.extend_from_within(..added * self.machine.gpus.len());
        best.nets.extend_from_within(..added);
        if added > 0 {
            best.terms.intra_gb_s /= 2.0;
            best.terms.inter_gb_s /= 2.0;
        }
    }

    /// The second pass: as many channels or more, but faster.
    fn speed_up(&self, best: &mut Found) {
        let speed = self.first_speed(|speed| speed <= best.terms.inter_gb_s);
        let gb_s = self.speeds[speed];
        let mut terms =
            Terms { intra_gb_s: gb_s, inter_gb_s: gb_s, min_channels: best.channels(), ..best.terms };
        // NCCL goes on counting from the first pass's hops, so a tie never replaces that result.
        let base_hops = best.hops;
        for &faster in self.speeds[..speed].iter().rev() {
            if terms.pattern == GraphPattern::Ring {
                terms.inter_gb_s = faster;
            } else if terms.intra_gb_s != best.terms.intra_gb_s || terms.intra_gb_s >= 2.0 * terms.inter_gb_s
            {
                return;
            }
            terms.intra_gb_s = faster;
            if self.attempt(terms, base_hops, best).1 == Budget::StepsLeft(0) {
                return;
            }
        }
    }

    fn to_graph(&self, id: u32, found: &Found) -> TopoGraph {
        let Machine { gpus, nets, .. } = self.machine;
        let Terms {
            pattern, intra_gb_s, inter_gb_s, intra_type, inter_type, same_channels, cross_nic, ..
        } = found.terms;
        let channel = |(order, ends): (&[usize], &[usize; 2])| Channel {
            gpus: order.iter().map(|&gpu| gpus[gpu].dev).collect(),
            nets: (!nets.is_empty()).then(|| ends.map(|net| nets[net].dev)),
        };
        let last_entry = found.nets.last().and_then(|&[entry, _]| nets.get(entry));
        TopoGraph {
            id,
            pattern,
            cross_nic,
            intra_gb_s,
            inter_gb_s,
            net_latency_us: last_entry.map_or(0.0, |net| net.latency_us),
            intra_type,
            inter_type,
            same_channels,
            channels: found.gpus.chunks(gpus.len()).zip(&found.nets).map(channel).collect(),
        }
    }
}

/// The speeds that a channel may have, in GB/s, fastest first.
pub fn speeds(machine: &Machine) -> &'static [f32] {
    match (machine.lowest_sm(), machine.nets.is_empty()) {
        (..90, true) => &[40., 30., 20., 18., 15., 12., 10., 9., 7., 6., 5., 4., 3.],
        (..90, false) => {
            &[48., 30., 28., 24., 20., 18., 15., 12., 10., 9., 7., 6., 5., 4., 3., 2.4, 1.2, 0.24, 0.12]
        }
        (90..100, true) => &[60., 50., 40., 30., 24., 20., 15., 12., 11., 6., 3.],
        (100.., true) => &[90., 80., 70., 60., 50., 40., 30., 24., 20., 19.],
        (90.., false) => {
            &[48., 45., 42., 40., 30., 24., 22., 20., 17.5, 15., 12., 6., 3., 2.4, 1.2, 0.24, 0.12]
        }
    }
}
