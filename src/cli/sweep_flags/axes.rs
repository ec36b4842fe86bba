//! The flags that list what to sweep. Most are made from the table of axes.

use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use collbench_core::collective::limits::check_threads;
use collbench_core::collective::names::fold;
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_run::{Axis, Engine, Grid};
use collbench_schedule::msccl::MscclFile;

use crate::cli::values::listed_paths;
use crate::engine::nccl::Library;
use crate::sweep::{AlgorithmSet, SweptVariable, SweptVariables};

/// A flag for each axis that has one.
pub struct GridFlags {
    grid: Grid,
    algorithm_set: Option<AlgorithmSet>,
    has_auto_engine: bool,
}

impl Args for GridFlags {
    fn augment_args(command: Command) -> Command {
        command.args(Axis::with_flags().map(|(axis, flag)| {
            let named = Arg::new(axis.name()).long(flag.name).value_name("LIST").help(flag.help);
            named.action(ArgAction::Append).value_parser(move |list: &str| Grid::of_flag(axis, list))
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for GridFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut grid = Grid::default();
        let parts = Axis::with_flags().filter_map(|(axis, _)| matches.get_many::<Grid>(axis.name()));
        parts.flatten().for_each(|part| grid.merge(part.clone()));
        // These words say more than the values that they stand for.
        let lists = |axis: Axis, word: &str| {
            let mut lists = matches.get_raw(axis.name()).into_iter().flatten();
            lists.any(|list| list.to_string_lossy().split(',').any(|item| fold(item) == word))
        };
        let sets = [("all", AlgorithmSet::All), ("none", AlgorithmSet::None)];
        let algorithm_set =
            sets.into_iter().find_map(|(word, set)| lists(Axis::Algorithm, word).then_some(set));
        Ok(Self { grid, algorithm_set, has_auto_engine: lists(Axis::Engine, "auto") })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl GridFlags {
    pub fn read(mut self, settings: &Settings) -> Result<(Grid, Option<AlgorithmSet>)> {
        if self.has_auto_engine && !self.grid.engine.is_empty() {
            return Err(Error::invalid("--engine", "auto cannot be listed with an engine"));
        }
        if self.grid.threads.is_empty() {
            self.grid.threads.push(settings.number(settings::THREADS, check_threads)?);
        }
        Ok((self.grid, self.algorithm_set))
    }
}

/// The files and variables that add values to an axis.
#[derive(Args)]
pub struct AxisSourceFlags {
    /// MSCCL files, folders of them, or msccl_algos files. Each file is one more algorithm
    #[arg(long, value_name = "PATHS", num_args = 1..)]
    msccl: Vec<PathBuf>,
    /// The libnccl files or their folders. Several are compared [default: the one installed]
    #[arg(long, value_name = "PATHS")]
    nccl_lib: Vec<PathBuf>,
    /// An environment variable's values, for NCCL; default leaves it as it is. Repeat it for more. `\,` is a comma in a value
    #[arg(long, value_name = "NAME=A,B")]
    env: Vec<SweptVariable>,
}

impl AxisSourceFlags {
    pub fn msccl_files(&self) -> Result<Vec<MscclFile>> {
        Ok(open_each(&self.msccl, MscclFile::load_all)?.concat())
    }

    pub fn variables(&self) -> Result<SweptVariables> {
        SweptVariables::new(self.env.clone())
    }

    pub fn nccl_libraries(&self, engines: &[Engine], dry_run: bool) -> Result<Vec<Library>> {
        let refuse = |cause: String| Err(Error::invalid("--nccl-lib", cause));
        let given = open_each(&self.nccl_lib, Library::at)?;
        let is_repeat = |&at: &usize| given[..at].iter().any(|other| other.version == given[at].version);
        if let Some(at) = (0..given.len()).find(is_repeat) {
            return refuse(format!(
                "two are NCCL {}, so their rows could not be told apart",
                given[at].version
            ));
        }
        match (engines.contains(&Engine::Nccl), given.is_empty()) {
            (true, true) if dry_run => Ok(vec![Library::find().unwrap_or_else(|_| Library::assumed())]),
            (true, true) => Ok(vec![Library::find()?]),
            (false, false) if !engines.is_empty() => refuse("it needs --engine nccl".into()),
            _ => Ok(given),
        }
    }
}

fn open_each<T>(lists: &[PathBuf], open: impl Fn(&Path) -> Result<T>) -> Result<Vec<T>> {
    lists.iter().flat_map(|list| listed_paths(Path::new(""), list)).map(|path| open(&path)).collect()
}
