//! The tuner plugin: a compiled copy of `plugin.c`, with the rules written into its table.

use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_core::settings::tuner;
use collbench_core::{Error, Result};

const EMPTY_PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tuner.so"));
/// The table starts with this, and with its format as a `u32`.
const MARKER: &[u8; 16] = b"collbench rules\0";
const MAX_RULES: usize = 4096;
const NOTE_BYTES: usize = 232;

/// In the order of NCCL's numbers.
pub const COLLECTIVES: [Collective; 5] = [
    Collective::Broadcast,
    Collective::Reduce,
    Collective::AllGather,
    Collective::ReduceScatter,
    Collective::AllReduce,
];
const PROTOCOLS: [Protocol; 3] = [Protocol::Ll, Protocol::Ll128, Protocol::Simple];

/// The bytes of a shared library that applies `rules`, and logs `note` when NCCL loads it.
pub fn build_plugin(rules: &[tuner::Rule], note: &str) -> Result<Vec<u8>> {
    if rules.len() > MAX_RULES {
        return Err(Error::Invalid(format!(
            "the plugin holds {MAX_RULES} rules, and there are {}",
            rules.len()
        )));
    }
    let mut contents = Vec::from((rules.len() as u32).to_ne_bytes());
    let printable = note.bytes().filter(|byte| (b' '..=b'~').contains(byte)).take(NOTE_BYTES - 1);
    contents.extend(printable.chain(std::iter::repeat(0)).take(NOTE_BYTES));
    for rule in rules {
        let encoded =
            encode(rule).ok_or_else(|| Error::Failed(format!("the plugin cannot hold the rule {rule}")))?;
        contents.extend(encoded);
    }
    let mut plugin = EMPTY_PLUGIN.to_vec();
    let table = plugin.windows(MARKER.len()).position(|bytes| bytes == MARKER);
    let start = table.map(|table| table + MARKER.len() + size_of::<u32>());
    let room = start.and_then(|start| plugin.get_mut(start..start + contents.len()));
    room.ok_or_else(|| Error::Failed("this build's tuner plugin has no table".into()))?
        .copy_from_slice(&contents);
    Ok(plugin)
}

fn encode(rule: &tuner::Rule) -> Option<Vec<u8>> {
    let numbers = [
        COLLECTIVES.iter().position(|&each| each == rule.collective)?,
        Algorithm::NCCL.iter().position(|&each| each == rule.algorithm)?,
        PROTOCOLS.iter().position(|&each| each == rule.protocol)?,
        rule.channels.unwrap_or(0) as usize,
    ];
    let mut bytes = [rule.min_bytes, rule.max_bytes].map(u64::to_ne_bytes).concat();
    bytes.extend([rule.ranks?, rule.nodes?].map(u32::to_ne_bytes).concat());
    bytes.extend(numbers.map(|number| (number as u16).to_ne_bytes()).concat());
    Some(bytes)
}
