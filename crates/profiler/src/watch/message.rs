//! What the plugin tells the watcher: a line for each message, with tabs between its fields. Both ends are of one
//! build, so the format is no promise.

use std::fmt::{self, Display, Formatter};
use std::str::Split;

#[derive(Clone, Debug, PartialEq)]
pub enum Message<'a> {
    Process(Process),
    Joined(Member),
    /// A call is told again each time that it has come further.
    Call(Call<'a>),
    Steps(Steps),
    /// With the member's number.
    Left(usize),
    Heartbeat(Heartbeat),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Process {
    pub pid: u32,
    /// Its rank and the job's size, as its launcher's variables give them.
    pub place: Option<[u32; 2]>,
}

/// One rank's place in a communicator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    /// Within its process.
    pub number: usize,
    pub hash: u64,
    pub position: u32,
    pub ranks: u32,
    pub nodes: u32,
    pub device: Option<u32>,
    pub name: String,
}

/// A collective, or the sends and receives of one launch. Names are NCCL's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call<'a> {
    /// A process numbers its calls from 1.
    pub number: usize,
    pub member: usize,
    /// From 1 in each communicator, and alike on all members. Sends and receives are counted apart.
    pub sequence: u64,
    pub progress: Progress,
    /// The calls of one launch have the same.
    pub issued_ns: u64,
    pub shares_launch: bool,
    pub duration_ns: Option<u64>,
    pub algorithm: &'a str,
    pub protocol: &'a str,
    pub channels: u8,
    pub parts: Vec<Part<'a>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Part<'a> {
    pub function: &'a str,
    pub dtype: &'a str,
    /// That of all-to-all is of the larger buffer.
    pub count: u64,
    pub peer: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    /// It is issued, and NCCL may never say more: some kernels report nothing.
    #[default]
    Unreported,
    Issued,
    Running,
    Ended,
}

/// The sampled proxy steps since the last message.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Steps {
    pub member: usize,
    pub is_send: bool,
    pub count: u64,
    pub bytes: u64,
    pub phase_ns: [u64; 3],
}

/// It ends each round of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Heartbeat {
    pub now_ns: u64,
    /// The calls up to this number have been told, or were lost.
    pub told: usize,
    /// Nothing more will be told of the calls before this number.
    pub oldest: usize,
}

/// A value as fields of a line.
trait Fields<'a>: Sized {
    fn write(&self, out: &mut Formatter) -> fmt::Result;
    fn read(fields: &mut Split<'a, char>) -> Option<Self>;
}

macro_rules! single_fields {
    ($($type:ty),+) => {$(
        impl Fields<'_> for $type {
            fn write(&self, out: &mut Formatter) -> fmt::Result {
                write!(out, "\t{self}")
            }

            fn read(fields: &mut Split<char>) -> Option<Self> {
                fields.next()?.parse().ok()
            }
        }
    )+};
}
single_fields!(bool, u8, u32, u64, usize, String);

macro_rules! struct_fields {
    ($($type:ty { $($field:ident),+ })+) => {$(
        impl<'a> Fields<'a> for $type {
            fn write(&self, out: &mut Formatter) -> fmt::Result {
                $(self.$field.write(out)?;)+
                Ok(())
            }

            fn read(fields: &mut Split<'a, char>) -> Option<Self> {
                Some(Self { $($field: Fields::read(fields)?),+ })
            }
        }
    )+};
}
struct_fields! {
    Process { pid, place }
    Member { number, hash, position, ranks, nodes, device, name }
    Call<'a> { number, member, sequence, progress, issued_ns, shares_launch, duration_ns, algorithm, protocol, channels, parts }
    Part<'a> { function, dtype, count, peer }
    Steps { member, is_send, count, bytes, phase_ns }
    Heartbeat { now_ns, told, oldest }
}

impl<'a> Fields<'a> for &'a str {
    fn write(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "\t{self}")
    }

    fn read(fields: &mut Split<'a, char>) -> Option<Self> {
        fields.next()
    }
}

impl Fields<'_> for Progress {
    fn write(&self, out: &mut Formatter) -> fmt::Result {
        (*self as u8).write(out)
    }

    fn read(fields: &mut Split<char>) -> Option<Self> {
        [Self::Unreported, Self::Issued, Self::Running, Self::Ended].get(usize::read(fields)?).copied()
    }
}

impl<'a, T: Fields<'a>, const N: usize> Fields<'a> for [T; N] {
    fn write(&self, out: &mut Formatter) -> fmt::Result {
        self.iter().try_for_each(|each| each.write(out))
    }

    fn read(fields: &mut Split<'a, char>) -> Option<Self> {
        (0..N).map(|_| T::read(fields)).collect::<Option<Vec<T>>>()?.try_into().ok()
    }
}

impl<'a, T: Fields<'a>> Fields<'a> for Option<T> {
    fn write(&self, out: &mut Formatter) -> fmt::Result {
        self.is_some().write(out)?;
        self.iter().try_for_each(|value| value.write(out))
    }

    fn read(fields: &mut Split<'a, char>) -> Option<Self> {
        if bool::read(fields)? { T::read(fields).map(Some) } else { Some(None) }
    }
}

impl<'a, T: Fields<'a>> Fields<'a> for Vec<T> {
    fn write(&self, out: &mut Formatter) -> fmt::Result {
        self.len().write(out)?;
        self.iter().try_for_each(|value| value.write(out))
    }

    fn read(fields: &mut Split<'a, char>) -> Option<Self> {
        (0..usize::read(fields)?).map(|_| T::read(fields)).collect()
    }
}

impl<'a> Message<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let fields = &mut line.split('\t');
        match fields.next()? {
            "process" => Fields::read(fields).map(Self::Process),
            "joined" => Fields::read(fields).map(Self::Joined),
            "call" => Fields::read(fields).map(Self::Call),
            "steps" => Fields::read(fields).map(Self::Steps),
            "left" => Fields::read(fields).map(Self::Left),
            "heartbeat" => Fields::read(fields).map(Self::Heartbeat),
            _ => None,
        }
    }
}

impl Display for Message<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::Process(process) => out.write_str("process").and(process.write(out)),
            Self::Joined(member) => out.write_str("joined").and(member.write(out)),
            Self::Call(call) => out.write_str("call").and(call.write(out)),
            Self::Steps(steps) => out.write_str("steps").and(steps.write(out)),
            Self::Left(member) => out.write_str("left").and(member.write(out)),
            Self::Heartbeat(heartbeat) => out.write_str("heartbeat").and(heartbeat.write(out)),
        }
    }
}
