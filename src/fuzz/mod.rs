//! Fuzz targets that take an input through several crates.

mod files;
mod folder;
mod records;
