//! `collbench topo`: NCCL's view of a machine, detected or worked out from its topology file.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Verdict, print, tell};
use crate::collective::names::counted;
use crate::collective::{Collective, size};
use crate::error::{Error, Result};
use crate::settings::{self, Settings};
use crate::topology::{
    self, Cluster, Detector, Document, Graph, GraphFile, Host, Job, Machine, Model, Network, View, Warnings,
};

/// A ring in a table is shortened to this many ranks.
const LISTED_RANKS: usize = 24;

pub const EXAMPLES: &str = "Examples:
  collbench topo show    # this machine
  collbench topo show --topology configs/topology-8gpu-4nic.xml --svg machine.svg
  collbench topo graph --topology configs/topology-8gpu-4nic.xml --nodes 2 --dump-graph graph.xml
  collbench topo channels --topology configs/topology-8gpu-4nic.xml --ranks-per-node 8,8,4
  collbench topo predict --topology configs/topology-8gpu-4nic.xml --nodes 16 --sizes 1M..1G";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the tree of devices, and the path between each GPU and each GPU or NIC
    #[command(after_help = EXAMPLES)]
    Show {
        #[command(flatten)]
        host: HostArgs,
        /// Also draw the machine, to this file or else to standard output in place of the text
        #[arg(long, value_name = "FILE")]
        svg: Option<Option<PathBuf>>,
    },
    /// Search a node's rings and trees as NCCL does
    #[command(after_help = EXAMPLES)]
    Graph(JobArgs),
    /// Show the final channels over all nodes, and why there are so many
    #[command(after_help = EXAMPLES)]
    Channels {
        #[command(flatten)]
        job: JobArgs,
        /// The rank whose neighbours the table gives
        #[arg(long, default_value_t = 0)]
        rank: u32,
    },
    /// Give the choice and the time that NCCL's cost model expects for each size
    #[command(after_help = EXAMPLES)]
    Predict {
        #[command(flatten)]
        job: JobArgs,
        /// allreduce, allgather, reducescatter, broadcast or reduce
        #[arg(long, default_value_t = Collective::AllReduce)]
        collective: Collective,
        /// Sizes of the larger buffer, such as 4096, 64K or 1K..64M:x4
        #[arg(long, value_delimiter = ',', default_value = "1K..4G:x4")]
        sizes: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct HostArgs {
    /// One host's topology XML, as NCCL_TOPO_DUMP_FILE writes it, or a vendor's partial file to complete
    /// [default: NCCL_TOPO_FILE, else this machine]
    #[arg(long, value_name = "FILE")]
    topology: Option<String>,
    /// Write the topology, in a layout that NCCL reads [default: NCCL_TOPO_DUMP_FILE]
    #[arg(long, value_name = "FILE")]
    dump_topology: Option<String>,
}

#[derive(clap::Args)]
pub struct JobArgs {
    #[command(flatten)]
    host: HostArgs,
    /// How many such hosts the job has [default: 1, or the length of --ranks-per-node]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    nodes: Option<u32>,
    /// The GPUs in use: one count for all hosts, or one for each, such as 8,8,4 [default: all]
    #[arg(long, value_delimiter = ',', value_name = "COUNTS")]
    ranks_per_node: Vec<usize>,
    /// Graph XML that replaces the search [default: NCCL_GRAPH_FILE]
    #[arg(long, value_name = "FILE")]
    graph: Option<String>,
    /// Write the graphs as XML [default: NCCL_GRAPH_DUMP_FILE]
    #[arg(long, value_name = "FILE")]
    dump_graph: Option<String>,
    /// RCCL's multiplier of the searched channels [default: 2]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=32))]
    nc: Option<u8>,
}

/// What every command works with.
struct Context {
    settings: Settings,
    warnings: Warnings,
    json: bool,
}

pub(super) fn run(command: Command, json: bool) -> Result<Verdict> {
    let (settings, lost_lines) = Settings::load()?;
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
            Some(Some(path)) => self.write(&path, &topology::draw(&view))?,
            Some(None) if self.json => return self.document(&json!({ "svg": topology::draw(&view) })),
            Some(None) => return Ok(topology::draw(&view)),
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
            let place = |channel, rank| {
                let place = channels.tree(channel, rank);
                TreePlace { up: place.up.map_or(-1, i64::from), down: place.down }
            };
            let wired = |channel| WiredChannel {
                ring: channels.ring(channel),
                tree: (0..cluster.ranks).map(|rank| place(channel, rank)).collect(),
            };
            return self.document(&Wired {
                channels: (0..channels.count()).map(wired).collect(),
                why: &cluster.count.why,
                tree_depth: channels.tree_depth(),
                collnet: &collnet,
            });
        }
        let mut lines = vec![
            format!("{}. {}", shape(&cluster), count_line(&cluster)),
            format!(
                "\nNeighbours are those of rank {rank}. Trees are about {} hops deep.",
                channels.tree_depth()
            ),
            format!(
                "{:>7} {:>8} {:>6} {:>6}  {:6} {:>6}  {:14} ring",
                "channel", "searched", "prev", "next", "tree", "up", "down"
            ),
        ];
        for (channel, source) in cluster.count.sources.iter().enumerate() {
            let ([previous, next], place) =
                (channels.ring_neighbours(channel, rank), channels.tree(channel, rank));
            lines.push(format!(
                "{channel:>7} {:>8} {previous:>6} {next:>6}  {:6} {:>6}  {:14} {}",
                source.searched,
                if source.second_tree { "second" } else { "first" },
                list(place.up.as_slice()),
                list(&place.down),
                list(&channels.ring(channel))
            ));
        }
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
        let (source, ceiling) = ("NCCL 2.26's cost model, not a measurement", cluster.ring_ceiling_gb_s());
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
        let (machine, document) = match topology::topology_file(Path::new("/"), &self.settings)? {
            // A file with ranks describes a whole host, and one without can be completed only where there are GPUs.
            Some(file) if file.has_ranks() || Host::this().gpus.is_empty() => {
                (topology::load(&file, &mut self.warnings)?, file)
            }
            file => self.detect(file)?,
        };
        if let Some(path) = self.path(settings::TOPO_DUMP_FILE, "--dump-topology", &args.dump_topology) {
            self.write(&path, &document.root.to_xml())?;
        }
        Ok(machine)
    }

    fn detect(&mut self, file: Option<Document>) -> Result<(Machine, Document)> {
        let (host, warnings) = (Host::this(), &mut self.warnings);
        if host.gpus.is_empty() {
            warnings.add("neither CUDA nor NVML finds a GPU on this machine");
        }
        let detector = Detector::new(host, file.as_ref(), Network::Fastest, &self.settings, warnings)?;
        let sighting = detector.whole_host(warnings);
        Ok((sighting.machine(warnings)?, sighting.document))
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
        let job = Job {
            machine: &machine,
            gpus_per_host: args.gpus_per_host(machine.gpus.len())?,
            settings: &self.settings,
            graph_file: graph_file.as_ref(),
            multiplier: args.nc.map(usize::from),
        };
        let cluster = Cluster::new(job, &mut self.warnings)?;
        if let Some(path) = self.path(settings::GRAPH_DUMP_FILE, "--dump-graph", &args.dump_graph) {
            self.write(&path, &cluster.first().graphs_xml(graph_file.as_ref()))?;
        }
        Ok(cluster)
    }

    fn write(&mut self, path: &Path, text: &str) -> Result<()> {
        if topology::dump::write(path, text, &self.settings, &mut self.warnings)? {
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

impl JobArgs {
    fn gpus_per_host(&self, gpus: usize) -> Result<Vec<usize>> {
        let bad = |cause: String| Err(Error::invalid("--ranks-per-node", cause));
        if let Some(count) = self.ranks_per_node.iter().find(|count| !(1..=gpus).contains(count)) {
            return bad(format!("{count} is not from 1 to the topology's {gpus} GPUs"));
        }
        match (&self.ranks_per_node[..], self.nodes.map(|nodes| nodes as usize)) {
            (counts @ ([] | [_]), nodes) => {
                Ok(vec![counts.first().copied().unwrap_or(gpus); nodes.unwrap_or(1)])
            }
            (counts, Some(nodes)) if nodes != counts.len() => {
                bad(format!("it has {} counts for {nodes} nodes", counts.len()))
            }
            (counts, _) => Ok(counts.into()),
        }
    }
}

/// The result of `topo channels`, which is too large to build as a `Value`.
#[derive(Serialize)]
struct Wired<'a, C> {
    channels: Vec<WiredChannel>,
    why: &'a str,
    tree_depth: u32,
    collnet: C,
}

#[derive(Serialize)]
struct WiredChannel {
    ring: Vec<u32>,
    tree: Vec<TreePlace>,
}

#[derive(Serialize)]
struct TreePlace {
    up: i64,
    down: Vec<u32>,
}

/// Goes through text, so that an `f32` of 1.2 does not become 1.2000000476837158.
fn plain(value: &impl Serialize) -> Value {
    serde_json::to_string(value)
        .and_then(|text| serde_json::from_str(&text))
        .expect("numbers and names are JSON")
}

fn graph_json(graph: &Graph) -> Value {
    let orders = graph.channels.iter().map(|channel| json!({ "gpus": channel.gpus, "nets": channel.nets }));
    json!({
        "channels": graph.channels.len(), "pattern": graph.pattern.number(),
        "bw_intra": plain(&graph.intra_gb_s), "bw_inter": plain(&graph.inter_gb_s),
        "type_intra": graph.intra_type, "type_inter": graph.inter_type,
        "same_channels": graph.same_channels, "cross_nic": graph.cross_nic, "orders": Vec::from_iter(orders),
    })
}

fn graph_lines(graph: &Graph) -> Vec<String> {
    let Graph { pattern, intra_gb_s, intra_type, inter_gb_s, inter_type, channels, .. } = graph;
    let mut title = format!(
        "\n{pattern}: {}, each {intra_gb_s} GB/s over {intra_type}",
        counted(channels.len(), "channel")
    );
    if channels.iter().any(|channel| channel.nets.is_some()) {
        title += &format!(" inside the node and {inter_gb_s} GB/s over {inter_type} to the network");
    }
    let lines = channels.iter().enumerate().map(|(number, channel)| {
        let gpus = Vec::from_iter(channel.gpus.iter().map(u32::to_string)).join(" ");
        match channel.nets {
            Some([entry, exit]) => format!("{number:>4}  NET {entry} > GPU {gpus} > NET {exit}"),
            None => format!("{number:>4}  GPU {gpus}"),
        }
    });
    std::iter::once(title).chain(lines).collect()
}

fn shape(cluster: &Cluster) -> String {
    format!("{} on {}", counted(cluster.ranks as usize, "rank"), counted(cluster.nodes as usize, "node"))
}

fn count_line(cluster: &Cluster) -> String {
    format!("{}: {}", counted(cluster.count.sources.len(), "channel"), cluster.count.why)
}

fn list(ranks: &[u32]) -> String {
    let listed = Vec::from_iter(ranks.iter().take(LISTED_RANKS).map(u32::to_string)).join(" ");
    match ranks.len() {
        0 => "-".into(),
        1..=LISTED_RANKS => listed,
        _ => format!("{listed} … {}", ranks[ranks.len() - 1]),
    }
}
