//! Tests of MSCCL files that need the crate's insides.

mod corpus;
mod schedules;

use std::path::Path;

use super::MscclFile;

const ALL_PAIRS: &str = include_str!("../../../../configs/allreduce-allpairs-4n.xml");

fn load(text: &str) -> MscclFile {
    MscclFile::from_text(Path::new("test.xml"), text.into(), None).unwrap()
}
