//! A seeded trial: a real sweep with a planted fault or none, and what `explain` makes of its folder.
//! `benches/explain_trials.rs` runs them by the hundred.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use serde_json::{Value, json};

/// A rank, and the peer if it is the link to that which is slow.
pub type Cause = (u64, Option<u64>);

/// The program under trial.
pub struct Program {
    pub path: PathBuf,
    pub backend: String,
}

#[derive(Debug)]
pub struct Trial {
    pub algorithm: &'static str,
    pub ranks: u64,
    pub nodes: u64,
    /// `healthy`, `rank`, `link between nodes` or `link in a node`.
    pub kind: &'static str,
    pub cause: Option<Cause>,
}

impl Program {
    /// Its standard output.
    pub fn run(&self, arguments: &str, folder: &Path) -> String {
        let mut command = Command::new(&self.path);
        let output = command.args(arguments.split_whitespace()).arg(folder).output().unwrap();
        assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Worst first.
    pub fn suspects(&self, folder: &Path) -> Vec<Cause> {
        let explanation: Value = serde_json::from_str(&self.run("explain --json", folder)).unwrap();
        let cause = |suspect: &Value| (suspect["rank"].as_u64().unwrap(), suspect["peer"].as_u64());
        explanation["suspects"].as_array().unwrap().iter().map(cause).collect()
    }
}

impl Trial {
    /// Even seeds are healthy. The odd ones slow a rank and a link in turn.
    pub fn draw(seed: u64, program: &Program) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (algorithm, ranks) = (["ring", "tree"][rng.usize(..2)], rng.u64(4..=16));
        let kind = match seed % 4 {
            1 => "rank",
            3 => ["link between nodes", "link in a node"][rng.usize(..2)],
            _ => "healthy",
        };
        let has_nodes = rng.bool() || kind == "link between nodes";
        let nodes = if has_nodes { rng.u64(2..=4).min(ranks - 1) } else { 1 };
        let mut trial = Self { algorithm, ranks, nodes, kind, cause: None };
        trial.cause = match kind {
            "healthy" => None,
            "rank" => Some((rng.u64(..ranks), None)),
            _ => rng.choice(trial.links(program)).map(|(rank, peer)| (rank, Some(peer))),
        };
        trial
    }

    fn flags(&self) -> String {
        let Self { algorithm, ranks, nodes, .. } = self;
        format!(
            "--algorithms {algorithm} --ranks {ranks} --virtual-nodes {nodes} --channels 2 --cell-time 1ms"
        )
    }

    /// The links of this trial's kind that its algorithm uses, as a tiny sweep shows them.
    fn links(&self, program: &Program) -> Vec<(u64, u64)> {
        let folder = tempfile::tempdir().unwrap();
        program.run(
            &format!("sweep --backend cpu {} --sizes 64K --protocols simple --out", self.flags()),
            folder.path(),
        );
        let mut through_proxy = BTreeMap::new();
        for line in csv::Reader::from_path(folder.path().join("steps.csv")).unwrap().deserialize() {
            let line: BTreeMap<String, String> = line.unwrap();
            let (Ok(rank), Ok(peer)) = (line["rank"].parse(), line["peer"].parse()) else { continue };
            let sends = line["phase"].starts_with("send_");
            *through_proxy.entry(if sends { (rank, peer) } else { (peer, rank) }).or_default() |=
                line["source"] == "proxy";
        }
        through_proxy.retain(|_, is_proxied: &mut bool| *is_proxied == (self.kind == "link between nodes"));
        assert!(!through_proxy.is_empty(), "{self:?} has no such link");
        through_proxy.into_keys().collect()
    }

    /// Sweeps into `folder` with the cause twice as slow, and then removes every mention of what was planted.
    pub fn sweep(&self, program: &Program, folder: &Path) {
        let plant = match self.cause {
            Some((rank, Some(peer))) => format!("--slow-link {rank}:{peer} --slow-by 2"),
            Some((rank, None)) => format!("--slow-rank {rank} --slow-by 2"),
            None => String::new(),
        };
        let sizes = if program.backend == "cpu" { "64K,256K,1M" } else { "256K,1M,4M" };
        program.run(
            &format!(
                "sweep --engine native --backend {} {} --sizes {sizes} {plant} --out",
                program.backend,
                self.flags()
            ),
            folder,
        );
        blind(folder);
    }
}

fn blind(folder: &Path) {
    let (manifest_path, results_path) = (folder.join("run.json"), folder.join("results.csv"));
    let mut manifest: Value = serde_json::from_slice(&std::fs::read(&manifest_path).unwrap()).unwrap();
    (manifest["command"], manifest["plan"]) = (json!([]), json!({}));
    std::fs::write(manifest_path, format!("{manifest:#}\n")).unwrap();

    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_path(&results_path).unwrap();
    let mut lines: Vec<Vec<String>> = reader.deserialize().map(Result::unwrap).collect();
    let note = lines[0].iter().position(|name| name == "note").unwrap();
    lines[1..].iter_mut().for_each(|line| line[note].clear());
    let mut writer = csv::Writer::from_path(results_path).unwrap();
    lines.iter().for_each(|line| writer.write_record(line).unwrap());
    // The report repeats both files.
    let _ = std::fs::remove_file(folder.join("report.html"));
}
