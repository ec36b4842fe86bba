//! MSCCL XML files, in the dialects of MSCCL and RCCL: reading, proving and running them.

mod bounds;
mod check;
mod document;
mod file;
mod layout;
mod parse;
mod structure;
#[cfg(test)]
mod tests;
mod translate;
mod xml;

pub use file::MscclFile;
