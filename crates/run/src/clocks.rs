//! `clocks.csv`: what was added to each rank's times to put them on one clock, and how far that may be off.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use collbench_core::event::{Correction, Trace};
use collbench_core::{Result, table};
use collbench_files::read_long_table;

use super::CLOCKS_FILE;

pub const HEADER: &str = "cell,rank,clock,offset_ns,error_ns,drift_ppm,drift_error_ppm,tick_ns\n";

/// Adds a line for each rank and clock, from the traced operation in which its error was largest.
pub fn write(out: &mut Vec<u8>, cell: u32, traces: &[Trace]) -> Result<()> {
    let mut worst = BTreeMap::new();
    for correction in traces.iter().flat_map(|trace| &trace.corrections) {
        let known = worst.entry((correction.rank, correction.clock)).or_insert(correction);
        *known = std::cmp::max_by_key(*known, correction, |each| each.offset.error_ns);
    }
    worst.into_values().try_for_each(|Correction { rank, clock, offset, drift, tick_ns }| {
        let drift = drift
            .map(|drift| [drift.ppm, drift.error_ppm].map(|ppm| format!("{ppm:.3}")))
            .unwrap_or_default();
        let tick_ns = tick_ns.map(|ns| ns.to_string()).unwrap_or_default();
        let fields: [&dyn ToString; 8] =
            [&cell, rank, clock, &offset.ns, &offset.error_ns, &drift[0], &drift[1], &tick_ns];
        table::write_line(out, fields.map(ToString::to_string))
    })
}

/// By cell, the most by which two ranks' times may be off against each other. Without the file, they share a clock.
pub fn read_errors_ns(folder: &Path) -> Result<HashMap<u32, u64>> {
    let (path, mut worst_ns) = (folder.join(CLOCKS_FILE), HashMap::new());
    let mut ranks_ns = HashMap::<(u32, u32), u64>::new();
    if path.exists() {
        read_long_table(&path, "cell", |record| {
            let error_ns = ranks_ns.entry((record.required("cell")?, record.required("rank")?)).or_default();
            *error_ns += u64::from(record.required::<u64>("error_ns")?.try_into().unwrap_or(u32::MAX));
            Ok(())
        })?;
    }
    for ((cell, _), error_ns) in ranks_ns {
        let worst_ns = worst_ns.entry(cell).or_default();
        *worst_ns = u64::max(*worst_ns, 2 * error_ns);
    }
    Ok(worst_ns)
}

/// The longest step by which a GPU's clock moved, if any was recorded.
pub fn read_tick_ns(folder: &Path) -> Result<Option<u64>> {
    let (path, mut longest_ns) = (folder.join(CLOCKS_FILE), None);
    if path.exists() {
        read_long_table(&path, "cell", |record| {
            longest_ns = longest_ns.max(record.optional("tick_ns")?);
            Ok(())
        })?;
    }
    Ok(longest_ns)
}
