//! What a sweep and `collbench export` hand to other programs, through the real binary.

mod command;
mod compose;
mod otlp;
mod peers;
mod secrets;
mod servers;
#[path = "../peers/stand_in.rs"]
mod stand_in;
mod sweep;
