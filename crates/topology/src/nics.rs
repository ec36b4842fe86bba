//! The network ports by which each GPU of a host reaches other nodes.

use collbench_core::Result;
use collbench_core::settings::Settings;
use itertools::Itertools;

use super::detect::{Detector, Host, NetworkKind, topology_file};
use super::machine::Gpu;
use super::paths::{Paths, Rules};
use super::warnings::Warnings;

/// By ordinal, the names of the ports that NCCL would give each GPU, such as `mlx5_3` or `mlx5_2+mlx5_3`.
pub fn nics_by_gpu(host: &Host, settings: &Settings) -> Result<Vec<Option<String>>> {
    // The survey of the ranks gives the same warnings.
    let (file, warnings) = (topology_file(&host.root, settings)?, &mut Warnings::default());
    let detector = Detector::new(host, file.as_ref(), NetworkKind::Fastest, settings, warnings)?;
    let machine = detector.whole_host(warnings).machine(warnings)?;
    let paths = Paths::new(&machine, Rules::new(settings)?);
    let names = |gpu: &Gpu| {
        let nets = paths.local_nets(gpu);
        (!nets.is_empty()).then(|| nets.iter().map(|&net| &machine.nets[net].name).join("+"))
    };
    let of_ordinal = |ordinal| machine.gpus.iter().find(|gpu| gpu.rank == ordinal).and_then(names);
    Ok((0..host.gpus.len() as u32).map(of_ordinal).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MadeUp;

    #[test]
    fn each_gpu_gets_the_card_on_its_switch() {
        let nics = nics_by_gpu(&MadeUp::new(9).host, &Settings::default()).unwrap();
        assert_eq!(Vec::from_iter(nics.iter().flatten()), ["mlx5_0", "mlx5_0", "mlx5_1", "mlx5_1"]);
    }
}
