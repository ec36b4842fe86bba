//! MSCCL XML files, in the dialects of MSCCL and RCCL: reading, proving and running them.

mod blocks;
mod bounds;
mod check;
mod direct;
mod document;
mod draw;
mod export;
mod file;
mod layout;
mod parse;
mod report;
mod runtime;
mod source;
mod structure;
#[cfg(test)]
mod tests;
mod timeline;
mod translate;
mod upstream;
mod write;

pub use draw::draw;
pub use export::{Dialect, Export};
pub use file::MscclFile;
pub use report::CheckReport;
pub use runtime::Served;

/// Each holds paths, separated by colons, of the files that a job chooses from.
pub const MSCCL_VARIABLES: [&str; 2] = ["MSCCL_CONFIG", "MSCCL_XML_FILES"];
