//! Tests of the topology code: on small machines written here, and against upstream's results in the corpus.

mod corpus;
mod domain;
mod rules;
mod timings;
mod wired;

use collbench_core::Result;
use collbench_core::settings::Settings;

use super::*;

const SAMPLE: &str = include_str!("../../../../configs/topology-8gpu-4nic.xml");

/// A machine and the warnings about it, one a line.
fn parse(text: &str) -> Result<(Machine, String)> {
    let mut warnings = Warnings::default();
    let machine = load(&Document::parse("host.xml", text)?, &mut warnings)?;
    Ok((machine, warnings.lines().join("\n")))
}

fn cluster(machine: &Machine, gpus_per_host: &[usize], settings: &[(&str, &str)]) -> Cluster {
    let settings = &Settings::of(settings);
    let job = ClusterSpec {
        machine,
        gpus_per_host: gpus_per_host.into(),
        settings,
        graph_file: None,
        multiplier: None,
    };
    Cluster::new(job, &mut Warnings::default()).unwrap()
}
