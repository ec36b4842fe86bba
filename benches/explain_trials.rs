//! How often `explain` names a planted fault first, and how often it accuses a healthy run.
//!
//! `cargo bench --bench explain_trials -- --seeds 4200..4400`. It exits with 1 if under 95% of the faults come
//! first, or if over 1% of the healthy runs have a suspect.

#[path = "../tests/explain/trial.rs"]
mod trial;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use trial::{Program, Trial};

#[derive(Parser)]
struct Flags {
    /// The detector's limits were chosen with seeds under 4000 on the CPU, and from 6000 to 6999 on a GPU
    #[arg(long, value_name = "FIRST..END", default_value = "4200..4400", value_parser = seeds)]
    seeds: Range<u64>,
    /// cpu or cuda
    #[arg(long, default_value = "cpu")]
    backend: String,
    /// The collbench to try
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_collbench"))]
    program: PathBuf,
    /// Keep each run in a folder under this one. A run that is already there is judged again
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn seeds(text: &str) -> Result<Range<u64>, String> {
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or_else(|| "expected a range such as 2000..2200".into())
}

fn main() -> ExitCode {
    let Flags { seeds, backend, program, keep, .. } = Flags::parse();
    let program = Program { path: program, backend };
    // Whether each trial was judged rightly, by kind and algorithm.
    let mut verdicts = BTreeMap::<_, Vec<bool>>::new();
    for seed in seeds {
        let (trial, scratch) = (Trial::draw(seed, &program), tempfile::tempdir().unwrap());
        let folder = keep.as_deref().unwrap_or(scratch.path()).join(seed.to_string());
        if !folder.exists() {
            trial.sweep(&program, &folder);
        }
        let suspects = program.suspects(&folder);
        let is_right = suspects.first().copied() == trial.cause;
        eprintln!("{seed} {} {trial:?}: {suspects:?}", if is_right { "right" } else { "WRONG" });
        verdicts.entry((trial.kind, trial.algorithm)).or_default().push(is_right);
    }

    let count = |verdicts: &[bool]| (verdicts.iter().filter(|&&is_right| is_right).count(), verdicts.len());
    let (mut healthy, mut planted) = (Vec::new(), Vec::new());
    for ((kind, algorithm), verdicts) in verdicts {
        let (right, all) = count(&verdicts);
        println!("{kind:<20} {algorithm}  {right:>3} of {all:>3} right");
        if kind == "healthy" { &mut healthy } else { &mut planted }.extend(verdicts);
    }
    let ((found, planted), (quiet, healthy)) = (count(&planted), count(&healthy));
    println!("The planted cause came first in {found} of {planted} runs.");
    println!("{} of {healthy} healthy runs had a suspect.", healthy - quiet);
    ExitCode::from(u8::from(100 * found < 95 * planted || 100 * quiet < 99 * healthy))
}
