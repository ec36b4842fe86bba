//! Reads the files that `tune`'s advice depends on, and writes those that apply it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use collbench_analysis::tune::files::{self, Files};
use collbench_analysis::tune::{self, Lookup, MscclFile, Options, Recommendation, SiteFile};
use collbench_core::collective::Protocol;
use collbench_core::{Error, Result};
use collbench_files::{read_config, read_text, save, user_conf_file};
use collbench_run::{Run, RunInfo};
use collbench_schedule::msccl::Served;

/// It has the MSCCL files and folders of them, in the order in which they are searched.
struct Disk(Vec<PathBuf>);

/// The advice that some runs give, and those of them that it is from. `msccl` has files that have moved since.
pub fn recommend<'a>(
    runs: &'a [Run],
    options: &Options,
    msccl: &[PathBuf],
) -> Result<(Recommendation, Vec<&'a RunInfo>)> {
    let swept = runs.iter().flat_map(|run| &run.info.plan.msccl_paths).map(PathBuf::from);
    tune::recommend(runs, options, &Disk(msccl.iter().cloned().chain(swept).collect()))
}

/// What `sweep --tune` confirmed, or else what the runs' rows give.
pub fn for_report(runs: &[Run]) -> Result<Recommendation> {
    let stored = if let [run] = runs { confirmed(run)? } else { None };
    stored.map_or_else(|| Ok(recommend(runs, &Options::default(), &[])?.0), Ok)
}

/// What `sweep --tune` ended with, if it wrote the run or the folder that the run's file is in.
pub fn confirmed(run: &Run) -> Result<Option<Recommendation>> {
    let path = PathBuf::from(run.name());
    let folder = if Run::is_data_file(&path) { path.parent().unwrap_or(Path::new("")) } else { &path };
    let stored = folder.join(files::FOLDER).join(files::ADVICE_FILE);
    let advice = stored.exists().then(|| files::parse_advice(&stored, &read_text(&stored)?)).transpose()?;
    // The rows alone do not say what a workload weighed.
    Ok(advice.filter(|advice| advice.confirmation.is_some() || advice.basis.workload.is_some()))
}

/// The configuration file that the runs' jobs had, and that this user has.
pub fn site_file(runs: &[&RunInfo]) -> Result<SiteFile> {
    let path = user_conf_file().filter(|path| path.exists());
    let text = path.as_deref().map(read_config).transpose()?;
    SiteFile::new(runs, path.as_deref().zip(text.as_deref()))
}

/// Replaces only what `tune` wrote, and changes nothing if that would lose anything else.
pub fn write(files: &Files, dir: &Path) -> Result<()> {
    let mut old = Files::default();
    for name in files::NAMES {
        match std::fs::read(dir.join(name)) {
            Ok(contents) => _ = old.0.insert(name.into(), contents),
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(cause) => {
                let cause = format!("{cause}. Move it, or choose another --out");
                return Err(Error::invalid(dir.join(name).display(), cause));
            }
        }
    }
    let conf = dir.join(files::CONF_FILE).canonicalize().ok();
    let new = files.replacing(&old, dir, |path| conf.is_some() && path.canonicalize().ok() == conf)?;
    std::fs::create_dir_all(dir).map_err(|cause| Error::invalid(dir.display(), cause))?;
    for name in files::NAMES.into_iter().filter(|&name| new.0.get(name) != old.0.get(name)) {
        let path = dir.join(name);
        // A running job may have the old plugin mapped, so a file is never changed in place.
        let written =
            new.0.get(name).map_or_else(|| std::fs::remove_file(&path), |contents| save(&path, contents));
        written.map_err(|cause| Error::invalid(path.display(), cause))?;
    }
    Ok(())
}

impl Lookup for Disk {
    fn confirmed(&self, run: &Run) -> Result<Option<Recommendation>> {
        confirmed(run)
    }

    /// A sweep calls a file by its stem, with `#2` and so on for later files of the same stem.
    fn msccl_file(&self, name: &str, protocol: Protocol) -> Option<Result<MscclFile>> {
        let numbered =
            name.rsplit_once('#').and_then(|(stem, number)| Some((stem, number.parse::<usize>().ok()?)));
        let (stem, number) = numbered.unwrap_or((name, 1));
        let file =
            |path: &PathBuf| if path.is_dir() { path.join(format!("{stem}.xml")) } else { path.clone() };
        let is_it = |path: &PathBuf| path.file_stem() == Some(stem.as_ref()) && path.is_file();
        let path =
            std::path::absolute(self.0.iter().map(file).filter(is_it).nth(number.checked_sub(1)?)?).ok()?;
        Some(Served::of(&path, protocol).map(|Served { channels, placement, max_bytes }| MscclFile {
            path: path.display().to_string(),
            channels,
            placement,
            max_bytes,
        }))
    }
}
