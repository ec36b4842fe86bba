//! Finds the files that a path stands for: itself, a folder's files, or those that an `msccl_algos`
//! configuration lists with their overrides.

use std::ops::Bound;
use std::path::{Path, PathBuf};

use collbench_core::collective::Protocol;
use collbench_core::settings::xml::{self, Element, excerpt};
use collbench_core::{Error, Result};
use collbench_files::read_text_up_to;

use super::bounds::Bounds;
use super::document::{Header, PROTOCOLS};

/// About seven million steps.
const MAX_FILE_BYTES: u64 = 768 << 20;
const CONFIG_ROOT: &str = "msccl_algos";
const MAX_CONFIG_FILES: usize = 1024;

/// A file that has been read and not yet parsed.
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
    pub overrides: Overrides,
}

/// What a configuration says in place of the file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overrides {
    pub protocol: Option<Protocol>,
    min_bytes: Option<u64>,
    max_bytes: Option<u64>,
}

impl SourceFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(path, read_text_up_to(path, MAX_FILE_BYTES)?))
    }

    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.into(), text, overrides: Overrides::default() }
    }

    fn is_config(&self) -> bool {
        let mut is_config = false;
        // Text that is not XML is reported when it is parsed as an algorithm.
        let _ = xml::walk(&self.text, |root| {
            is_config = root.name.eq_ignore_ascii_case(CONFIG_ROOT);
            false
        });
        is_config
    }
}

impl Overrides {
    /// Only MSCCL reads configurations, so their upper bound is exclusive.
    pub fn bounds(&self, header: &Header) -> Bounds {
        let own = Bounds::of(header);
        Bounds {
            min_bytes: self.min_bytes.unwrap_or(own.min_bytes),
            max: self.max_bytes.map_or(own.max, Bound::Excluded),
        }
    }
}

/// Applies `take` to each file, in order, holding one in memory at a time.
/// A configuration inside a folder is passed over, since its files are usually beside it.
pub fn each<T>(path: &Path, mut take: impl FnMut(SourceFile) -> T) -> Result<Vec<T>> {
    let mut taken = Vec::new();
    if path.is_dir() {
        for path in xml_files(path)? {
            taken.extend(Some(SourceFile::read(&path)?).filter(|source| !source.is_config()).map(&mut take));
        }
        if taken.is_empty() {
            return Err(Error::invalid(path.display(), "the folder has no MSCCL algorithm named *.xml"));
        }
        return Ok(taken);
    }
    let source = SourceFile::read(path)?;
    if !source.is_config() {
        return Ok(vec![take(source)]);
    }
    for (line, listed, overrides) in listed_files(&source)? {
        let place = format!("{}:{line}", path.display());
        let source = SourceFile::read(&listed).map_err(|cause| Error::invalid(place, cause))?;
        taken.push(take(SourceFile { overrides, ..source }));
    }
    Ok(taken)
}

fn xml_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths =
        std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.map_err(|cause| Error::invalid(folder.display(), cause))?;
    paths.retain(|path| {
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !hidden && !path.is_dir() && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("xml"))
    });
    paths.sort();
    Ok(paths)
}

/// The line, path and overrides of each `load`.
fn listed_files(config: &SourceFile) -> Result<Vec<(u32, PathBuf, Overrides)>> {
    let at =
        |line: u32, cause: String| Error::invalid(format_args!("{}:{line}", config.path.display()), cause);
    let mut files = Vec::new();
    xml::walk(&config.text, |element| {
        if element.depth == 1 && element.name.eq_ignore_ascii_case("load") {
            let file = listed_file(element, &config.path).map_err(|cause| at(element.line, cause));
            files.push(file.map(|(path, overrides)| (element.line, path, overrides)));
        }
        files.len() <= MAX_CONFIG_FILES
    })
    .map_err(|malformed| at(malformed.line, malformed.cause))?;
    match files.len() {
        0 => Err(at(1, format!("<{CONFIG_ROOT}> has no <load>"))),
        1..=MAX_CONFIG_FILES => files.into_iter().collect(),
        _ => Err(at(1, format!("<{CONFIG_ROOT}> has more than {MAX_CONFIG_FILES} <load>"))),
    }
}

fn listed_file(load: &Element, config: &Path) -> Result<(PathBuf, Overrides), String> {
    // Unlike a file, a configuration has no report in which to warn of this.
    for name in [load.name].into_iter().chain(load.attributes().map(|(key, _)| key)) {
        let known = ["load", "path", "minbytes", "maxbytes", "proto"]
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(name));
        if let Some(known) = known.filter(|&known| known != name) {
            return Err(format!("MSCCL ignores `{name}` in a configuration; write `{known}`"));
        }
    }
    let written = Path::new(load.get("path").ok_or("<load> lacks the attribute `path`")?);
    // MSCCL looks in the working directory, which for a job is usually where the configuration is.
    let beside = config.with_file_name("").join(written);
    let path = if beside.exists() || !written.exists() { beside } else { written.into() };
    let bytes = |name: &str| {
        let parse = |text: &str| {
            text.parse().map_err(|_| format!("{name}=\"{}\" is not a number of bytes", excerpt(text)))
        };
        load.get(name).map(parse).transpose()
    };
    let (min_bytes, max_bytes) = (bytes("minbytes")?, bytes("maxbytes")?);
    if let (Some(min), Some(max)) = (min_bytes, max_bytes)
        && min > max
    {
        return Err(format!("minbytes ({min}) is above maxbytes ({max})"));
    }
    let protocol = load.get("proto").map(|text| {
        let known = PROTOCOLS.iter().find(|(name, _)| *name == text).map(|&(_, protocol)| protocol);
        known.ok_or_else(|| format!("proto=\"{}\" is not one of Simple, LL, LL128", excerpt(text)))
    });
    Ok((path, Overrides { protocol: protocol.transpose()?, min_bytes, max_bytes }))
}
