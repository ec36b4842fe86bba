//! `collbench topo`: NCCL's view of a machine, detected or worked out from its topology file.

mod flags;
mod results;

use std::path::{Path, PathBuf};

use collbench_comm::this_host;
use collbench_core::collective::{Collective, size};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_files::load_settings;
use collbench_topology::{
    Cluster, ClusterSpec, Detector, Document, GraphFile, Machine, Model, NetworkKind, View, Warnings,
};
pub use flags::{Command, EXAMPLES};
use serde::Serialize;
use serde_json::json;

use super::{Verdict, print, tell};
use flags::{HostArgs, JobArgs};
use results::{count_line, graph_json, graph_lines, list, plain, shape};

/// What every command works with.
struct Context {
    settings: Settings,
    warnings: Warnings,
    json: bool,
}

pub(super) fn run(command: Command, json: bool) -> Result<Verdict> {
    let (settings, lost_lines) = load_settings()?;
    let mut context = Context { settings, warnings: Warnings::default(), json };
    lost_lines.into_iter().for_each(|warning| context.warnings.add(warning));
    let result = match command {
        Command::Show { host, svg } => context.show(&host, svg),
        Command::Graph(job) => context.graph(&job),
        Command::Channels { job, rank } => context.channels(&job, rank),
        Command::Predict { job, collective, sizes } => context.predict(&job, collective, &sizes),
    };
    // Warnings may explain an error, so they are given either way.
    context.warnings.lines().iter().for_each(|line| tell(format_args!("warning: {line}")));
    print(result?.trim_end())?;
    Ok(Verdict::Sound)
}

impl Context {
    fn show(&mut self, args: &HostArgs, svg: Option<Option<PathBuf>>) -> Result<String> {
        let view = View::new(&self.machine(args)?, &self.settings)?;
        match svg {
            Some(Some(path)) => self.write(&path, &collbench_topology::draw(&view))?,
            Some(None) if self.json => {
                return self.document(&json!({ "svg": collbench_topology::draw(&view) }));
            }
            Some(None) => return Ok(collbench_topology::draw(&view)),
            None => {}
        }
        if self.json { self.document(&view) } else { Ok(self.page(vec![view.to_string().trim_end().into()])) }
    }

    fn graph(&mut self, args: &JobArgs) -> Result<String> {
        let cluster = self.cluster(args)?;
        let node = cluster.first();
        if self.json {
            let (ring, tree) = (graph_json(&node.ring), graph_json(&node.tree));
            let channels = cluster.count.sources.len();
            return self.document(
                &json!({ "ring": ring, "tree": tree, "channels": channels, "why": cluster.count.why }),
            );
        }
        let mut lines = vec![format!("{}. The graphs of the first, by device index:", shape(&cluster))];
        lines.extend([&node.ring, &node.tree].into_iter().flat_map(graph_lines));
        lines.push(format!("\n{}", count_line(&cluster)));
        Ok(self.page(lines))
    }

    fn channels(&mut self, args: &JobArgs, rank: u32) -> Result<String> {
        let cluster = self.cluster(args)?;
        if rank >= cluster.ranks {
            return Err(Error::invalid("--rank", format!("{rank} is not in 0..{}", cluster.ranks - 1)));
        }
        let channels = cluster.wire()?;
        let collnet = cluster.collnet(&channels)?;
        if self.json {
            return self.document(&results::wired(&cluster, &channels, &collnet));
        }
        let mut lines = results::channel_lines(&cluster, &channels, rank);
        lines.extend(collnet.get(rank as usize).map(|place| {
            let role = place.head.map_or("no head".into(), |head| format!("head {head}"));
            format!(
                "\nCollNet direct: heads a node: {}; rank {rank} is {role}; up {}; down {}",
                place.heads,
                list(&place.up),
                list(&place.down)
            )
        }));
        Ok(self.page(lines))
    }

    fn predict(&mut self, args: &JobArgs, collective: Collective, sizes: &[String]) -> Result<String> {
        let ranges = sizes
            .iter()
            .map(|text| size::parse_range(text).map_err(|cause| Error::invalid("--sizes", cause)));
        let sizes = ranges.collect::<Result<Vec<_>>>()?.concat();
        let cluster = self.cluster(args)?;
        let model = Model::new(&cluster, collective, &self.settings, &mut self.warnings)?;
        let predictions: Vec<_> = sizes.iter().map(|&bytes| model.predict(bytes)).collect();
        let source = match model.is_corrected() {
            true => "NCCL's choices, with times fitted to published runs; not a measurement",
            false => "NCCL 2.26's cost model, not a measurement",
        };
        let ceiling = cluster.ring_ceiling_gb_s();
        if self.json {
            return self.document(&json!({
                "model": source, "collective": collective, "ranks": cluster.ranks, "nodes": cluster.nodes,
                "channels": cluster.count.sources.len(), "ring_ceiling_gb_s": plain(&ceiling),
                "costs": plain(&model.costs), "sizes": plain(&predictions),
            }));
        }
        let mut lines = vec![
            format!("MODEL: {source}."),
            format!("{collective}, {}. {}", shape(&cluster), count_line(&cluster)),
            format!("Ceiling of the rings: {ceiling:.1} GB/s of bus bandwidth\n"),
            format!(
                "{:>10}  {:9}  {:8} {:>12} {:>12} {:>11} {:>11}",
                "size", "algorithm", "protocol", "max channels", "time µs", "algbw GB/s", "busbw GB/s"
            ),
        ];
        lines.extend(predictions.iter().map(|row| {
            format!(
                "{:>10}  {:9}  {:8} {:>12} {:>12.1} {:>11.2} {:>11.2}",
                size::format(row.bytes),
                row.algorithm,
                row.protocol,
                row.max_channels,
                row.time_us,
                row.algbw_gb_s,
                row.busbw_gb_s
            )
        }));
        Ok(self.page(lines))
    }

    /// The path that a flag gives, or else the setting that it stands for.
    fn path(&mut self, name: &str, flag: &str, value: &Option<String>) -> Option<PathBuf> {
        if let Some(value) = value {
            self.settings.set(name, value, flag);
        }
        self.settings.path(name)
    }

    fn machine(&mut self, args: &HostArgs) -> Result<Machine> {
        self.path(settings::TOPO_FILE, "--topology", &args.topology);
        let ignored = self.settings.beyond_topology().join(", ");
        if !ignored.is_empty() {
            self.warnings.add(format!("set, but not taken into account here: {ignored}"));
        }
        let (machine, document) = match collbench_topology::topology_file(Path::new("/"), &self.settings)? {
            // A file with ranks describes a whole host, and one without can be completed only where there are GPUs.
            Some(file) if file.has_ranks() || this_host().gpus.is_empty() => {
                (collbench_topology::load(&file, &mut self.warnings)?, file)
            }
            file => self.detect(file)?,
        };
        if let Some(path) = self.path(settings::TOPO_DUMP_FILE, "--dump-topology", &args.dump_topology) {
            self.write(&path, &document.root.to_xml())?;
        }
        Ok(machine)
    }

    fn detect(&mut self, file: Option<Document>) -> Result<(Machine, Document)> {
        let (host, warnings) = (this_host(), &mut self.warnings);
        if host.gpus.is_empty() {
            warnings.add("neither CUDA nor NVML finds a GPU on this machine");
        }
        let detector = Detector::new(host, file.as_ref(), NetworkKind::Fastest, &self.settings, warnings)?;
        let detection = detector.whole_host(warnings);
        file.iter().for_each(|file| collbench_topology::warn_of_absent(file, &detection.document, warnings));
        Ok((detection.machine(warnings)?, detection.document))
    }

    fn cluster(&mut self, args: &JobArgs) -> Result<Cluster> {
        self.path(settings::GRAPH_FILE, "--graph", &args.graph);
        let machine = self.machine(&args.host)?;
        if machine.gpus.is_empty() {
            return Err(match self.settings.path(settings::TOPO_FILE) {
                Some(path) => Error::invalid(
                    path.display(),
                    "it has no <gpu> with a rank, and this machine has no GPU to complete it with: run this on the machine that it is for",
                ),
                None => Error::Invalid(
                    "this machine has no GPU: give --topology FILE or set NCCL_TOPO_FILE".into(),
                ),
            });
        }
        let graph_file =
            self.settings.file(settings::GRAPH_FILE, |path| GraphFile::read(path, &mut self.warnings))?;
        let job = ClusterSpec {
            machine: &machine,
            gpus_per_host: args.gpus_per_host(machine.gpus.len())?,
            settings: &self.settings,
            graph_file: graph_file.as_ref(),
            multiplier: args.nc.map(usize::from),
        };
        let cluster = Cluster::new(job, &mut self.warnings)?;
        if let Some(path) = self.path(settings::GRAPH_DUMP_FILE, "--dump-graph", &args.dump_graph) {
            machine.suits_graph_files()?;
            self.write(&path, &cluster.first().graphs_xml(graph_file.as_ref()))?;
        }
        Ok(cluster)
    }

    fn write(&mut self, path: &Path, text: &str) -> Result<()> {
        super::output::spare_runs(path)?;
        if collbench_topology::dump::write(path, text, &self.settings, &mut self.warnings)? {
            tell(format_args!("wrote {}", path.display()));
        }
        Ok(())
    }

    /// A result as text, and below it the settings that shaped it.
    fn page(&self, mut lines: Vec<String>) -> String {
        lines.push("\nSettings".into());
        let settings = self.settings.of_topology().into_iter();
        lines.extend(
            settings.map(|(name, setting)| format!("  {name}={} ({})", setting.value, setting.origin)),
        );
        lines.join("\n")
    }

    /// A result as JSON, with the settings and the warnings.
    fn document(&self, result: &impl Serialize) -> Result<String> {
        #[derive(Serialize)]
        struct Whole<R, S> {
            #[serde(flatten)]
            result: R,
            settings: S,
            warnings: Vec<String>,
        }
        let whole = Whole { result, settings: self.settings.of_topology(), warnings: self.warnings.lines() };
        serde_json::to_string(&whole).map_err(|cause| Error::failed("writing JSON", cause))
    }
}
