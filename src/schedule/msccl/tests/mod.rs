//! Tests of MSCCL files that need the crate's insides.

mod corpus;
mod schedules;

use std::path::Path;

use super::MscclFile;
use super::source::Source;

const ALL_PAIRS: &str = include_str!("../../../../configs/allreduce-allpairs-4n.xml");

fn source(text: &str) -> Source {
    Source::new(Path::new("test.xml"), text.into())
}

fn load(text: &str) -> MscclFile {
    MscclFile::from_source(source(text)).unwrap()
}
