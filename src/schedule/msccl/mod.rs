//! MSCCL XML files, in the dialects of MSCCL and RCCL: reading, proving and running them.

mod bounds;
mod check;
mod document;
mod draw;
mod file;
mod layout;
mod parse;
mod report;
mod source;
mod structure;
#[cfg(test)]
mod tests;
mod timeline;
mod translate;
mod upstream;
mod xml;

pub use draw::draw;
pub use file::MscclFile;
pub use report::Report;
