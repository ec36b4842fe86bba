//! Writes a built-in algorithm as an MSCCL file, and proves the file before handing it out.

use std::path::Path;

use collbench_core::collective::{Algorithm, Collective, Placement, Protocol};
use collbench_core::{Error, Result};
use collbench_topology::Channels;

use super::blocks;
use super::document::{COLLECTIVES, Document, Header, spelling};
use super::report::CheckReport;
use super::source::SourceFile;
use super::write::Xml;
use crate::Shape;
use crate::verify;

/// The algorithms are asked for a call with chunks of this size, and with FIFOs so large that one unsliced
/// pass covers it. The steps of that pass are the file's.
const CHUNK_BYTES: u64 = 256 << 10;
const SLOT_BYTES: u64 = 1 << 40;
/// The most of ranks × ranks × channels, to which the size of a file is proportional.
const MAX_PAIRS: u64 = 1 << 20;
/// The file's `maxBytes`. MSCCL allocates scratch for that size, so a file with scratch claims less.
const MAX_BYTES: u64 = 1 << 40;
const MAX_BYTES_WITH_SCRATCH: u64 = 1 << 30;

/// Whose spelling to use where the runtimes have none in common, which is for reduce-scatter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    Rccl,
    Msccl,
}

/// What to export, as the flags of `msccl export` say it.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Export {
    /// allreduce, allgather, reducescatter, broadcast, reduce, alltoall, gather or scatter
    #[arg(long)]
    pub collective: Collective,
    /// ring, tree, pat or direct
    #[arg(long)]
    pub algorithm: Algorithm,
    /// The number of ranks
    #[arg(long)]
    pub ranks: u32,
    /// The nodes that the ranks are spread over, which shapes the trees
    #[arg(long, default_value_t = 1)]
    pub nodes: u32,
    /// The number of channels, each with its own share of the chunks
    #[arg(long, default_value_t = 1)]
    pub channels: u32,
    /// ll, ll128 or simple
    #[arg(long, default_value_t = Protocol::Simple)]
    pub protocol: Protocol,
    /// The root of a broadcast, reduce, gather or scatter
    #[arg(long, default_value_t = 0)]
    pub root: u32,
    /// Serve only calls that are `in` place, or only those that are `out` of place [default: both]
    #[arg(long)]
    pub placement: Option<Placement>,
    /// Whose spelling of reduce-scatter to use
    #[arg(long, value_enum, ignore_case = true, default_value_t = Dialect::Rccl)]
    pub dialect: Dialect,
}

impl Export {
    /// The XML, and the verdict on it with what the runtimes would object to.
    pub fn write(&self) -> Result<(String, CheckReport)> {
        self.check_request()?;
        let document = self.document()?;
        let name = format!("{}-{}-{}n", self.collective, self.algorithm, self.ranks);
        let xml = Xml(&document, &name).to_string();
        drop(document);
        let report = CheckReport::of(SourceFile::new(Path::new(&name), xml.clone()));
        match report.faults.first() {
            Some(fault) => Err(self.cannot_hold(&fault.message)),
            None => Ok((xml, report)),
        }
    }

    fn cannot_hold(&self, cause: &str) -> Error {
        Error::Unsupported(format!(
            "an MSCCL file cannot hold {} {}: {cause}",
            self.algorithm, self.collective
        ))
    }

    fn check_request(&self) -> Result<()> {
        let Self { ranks, nodes, channels, root, .. } = *self;
        if self.algorithm.uses_switch() {
            return Err(self.cannot_hold("it sums in a switch, and the format has only GPUs"));
        }
        if let Some(reason) = self.algorithm.refusal(self.collective, None, nodes) {
            return Err(Error::Unsupported(reason));
        }
        match self.collective {
            Collective::AllToAllV => {
                Err(self.cannot_hold("its blocks differ in size, and all chunks are equal"))
            }
            Collective::SendRecv => Err(self.cannot_hold("no value of `coll` states its result")),
            _ if ranks == 0 => Err(Error::invalid("--ranks", "must be at least 1")),
            _ if channels == 0 => Err(Error::invalid("--channels", "must be at least 1")),
            _ if !(1..=ranks).contains(&nodes) => {
                Err(Error::invalid("--nodes", format_args!("must be in 1..{ranks}")))
            }
            _ if root >= ranks => Err(Error::invalid("--root", format_args!("must be in 0..{}", ranks - 1))),
            _ if u64::from(ranks).pow(2).saturating_mul(channels.into()) > MAX_PAIRS => Err(Error::invalid(
                "--ranks",
                format_args!("ranks × ranks × channels must be at most {MAX_PAIRS}"),
            )),
            _ => Ok(()),
        }
    }

    fn document(&self) -> Result<Document> {
        let Self { collective, ranks, channels, .. } = *self;
        let chunks = if collective == Collective::AllReduce { ranks } else { 1 };
        let shape = Shape {
            collective,
            rank: 0,
            ranks,
            root: self.root,
            block_bytes: CHUNK_BYTES * u64::from(chunks * channels),
            element_bytes: 1,
            placement: Placement::Out,
            protocol: Protocol::Ll,
            channels,
            slot_bytes: SLOT_BYTES,
        };
        let schedules = verify::built_in(self.algorithm, &shape, &Channels::even(ranks, self.nodes), false)?;
        let program = verify::prove_schedules(&schedules, &shape, false).map_err(|faults| {
            Error::failed(
                format_args!("the built-in {} is faulty", self.algorithm),
                &faults.kept()[0].message,
            )
        })?;

        let serves = |placement| self.placement.is_none_or(|only| only == placement);
        let aliasing =
            program.memory.placed(if serves(Placement::In) { Placement::In } else { Placement::Out });
        let gpus = (0..ranks).map(|rank| {
            let first = |rank| program.lanes.partition_point(|lane| lane.rank < rank);
            let lanes = &program.lanes[first(rank)..first(rank + 1)];
            blocks::gpu(&program, lanes, &aliasing, rank, serves(Placement::Out))
                .map_err(|cause| self.cannot_hold(&cause))
        });
        let gpus: Vec<_> = gpus.collect::<Result<_>>()?;
        let has_scratch = gpus.iter().any(|gpu| gpu.scratch_used() > 0);
        let header = Header {
            line: 0,
            has_name: true,
            protocol: self.protocol,
            ranks,
            channels,
            chunks: program.memory.block_cells * collective.most_blocks(ranks) as u32,
            collective,
            collective_name: match (collective, self.dialect) {
                (Collective::ReduceScatter, Dialect::Msccl) => "reduce_scatter",
                _ => spelling(&COLLECTIVES, collective),
            },
            in_place: serves(Placement::In),
            out_of_place: Some(serves(Placement::Out)),
            min_bytes: Some(0),
            max_bytes: Some(if has_scratch { MAX_BYTES_WITH_SCRATCH } else { MAX_BYTES }),
            threads: None,
            quirks: Default::default(),
        };
        Ok(Document { header, gpus })
    }
}
