//! What a hop between GPUs and nets takes from each link, and what the links have left.

use itertools::Itertools;

use crate::machine::{LinkKind, Make};
use crate::paths::{PathType, Paths};

/// A path, prepared for the search's inner loop.
pub struct Route {
    pub kind: PathType,
    /// The type of the way back.
    pub back_kind: PathType,
    pub gb_s: f32,
    pub hops: usize,
    charges: Vec<Charge>,
}

/// A link gives up a fraction of the hop's speed. The division comes last, so that it rounds as in NCCL.
struct Charge {
    link: usize,
    times: f32,
    over: f32,
}

/// The routes of a node, by the indexes of its GPUs and nets: the source first.
pub struct Routes {
    pub between_gpus: Vec<Vec<Route>>,
    pub to_nets: Vec<Vec<Route>>,
    pub from_nets: Vec<Vec<Route>>,
    pub local_nets: Vec<Vec<usize>>,
    /// Each GPU's PCI link, up and down.
    pub pci_links: Vec<[usize; 2]>,
}

impl Routes {
    pub fn new(paths: &Paths) -> Self {
        let machine = paths.machine;
        let gpus: Vec<usize> = machine.gpus.iter().map(|gpu| gpu.vertex).collect();
        let nets: Vec<usize> = machine.nets.iter().map(|net| net.vertex).collect();
        let table = |sources: &[usize], targets: &[usize]| {
            let row = |&from: &usize| targets.iter().map(|&to| Route::new(paths, from, to)).collect();
            sources.iter().map(row).collect()
        };
        let pci_links = |&gpu: &usize| {
            let parent = machine.vertices[gpu].parent.expect("a GPU is on PCI");
            [(gpu, parent), (parent, gpu)]
                .map(|(from, to)| machine.link(from, to, LinkKind::Pci).expect("a GPU is on PCI"))
        };
        Self {
            between_gpus: table(&gpus, &gpus),
            to_nets: table(&gpus, &nets),
            from_nets: table(&nets, &gpus),
            local_nets: machine.gpus.iter().map(|gpu| paths.local_nets(gpu)).collect(),
            pci_links: gpus.iter().map(pci_links).collect(),
        }
    }

    /// The nets that `gpus` may use: their local ones, and then the others up to `worst`, by type.
    pub fn nets_of(&self, gpus: std::ops::Range<usize>, worst: PathType) -> Vec<usize> {
        let others = self.to_nets[gpus.clone()].iter().flat_map(|routes| routes.iter().enumerate());
        let others = others.filter(|(_, route)| route.kind <= worst).sorted_by_key(|(_, route)| route.kind);
        self.local_nets[gpus].iter().flatten().copied().chain(others.map(|(net, _)| net)).unique().collect()
    }
}

impl Route {
    fn new(paths: &Paths, from: usize, to: usize) -> Self {
        let (machine, path) = (paths.machine, paths.get(from, to));
        let gpu_at = |vertex: usize| machine.gpus.iter().find(|gpu| gpu.vertex == vertex);
        let from_gpu = gpu_at(from).is_some();
        // An Intel root complex splits a GPU's writes into small packets.
        let is_split = from_gpu
            && path.kind == PathType::Phb
            && path.links.iter().any(|&link| machine.make_at(machine.links[link].to) == Some(Make::Intel));
        let (mut charges, mut at) = (Vec::new(), from);
        for &index in &path.links {
            let link = machine.links[index];
            let (times, over) = if is_split && link.kind == LinkKind::Pci { (6.0, 5.0) } else { (1.0, 1.0) };
            charges.push(Charge { link: index, times, over });
            let back =
                |over| machine.link(link.to, at, link.kind).map(|link| Charge { link, times: 1.0, over });
            if !from_gpu && gpu_at(link.to).is_some_and(|gpu| gpu.sm < 80) {
                charges.extend(back(8.0));
            } else if link.kind == LinkKind::NvLink && machine.make_at(link.to) == Some(Make::Power) {
                charges.extend(back(1.0));
            }
            at = link.to;
        }
        let back_kind = paths.get(to, from).kind;
        Self { kind: path.kind, back_kind, gb_s: path.gb_s, hops: path.links.len(), charges }
    }

    /// Takes `gb_s` from every link, or from none if one has too little.
    pub fn reserve(&self, spare_gb_s: &mut [f32], gb_s: f32) -> bool {
        for (done, charge) in self.charges.iter().enumerate() {
            if spare_gb_s[charge.link] < gb_s * charge.times / charge.over {
                self.charges[..done].iter().for_each(|charge| charge.apply(spare_gb_s, -gb_s));
                return false;
            }
            charge.apply(spare_gb_s, gb_s);
        }
        true
    }

    pub fn release(&self, spare_gb_s: &mut [f32], gb_s: f32) {
        self.charges.iter().for_each(|charge| charge.apply(spare_gb_s, -gb_s));
    }
}

impl Charge {
    /// Rounding keeps errors from building up over many reservations. A cast does it faster than `round`.
    #[inline]
    fn apply(&self, spare_gb_s: &mut [f32], gb_s: f32) {
        let spare = &mut spare_gb_s[self.link];
        *spare = ((*spare - gb_s * self.times / self.over) * 1000.0 + 0.5) as i64 as f32 / 1000.0;
    }
}
