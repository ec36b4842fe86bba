//! What a sweep and `collbench export` hand to other programs, through the real binary.

mod command;
mod peers;
mod servers;
mod sweep;
