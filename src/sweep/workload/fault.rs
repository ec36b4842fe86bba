//! Faults that the last rank commits on request, to show that the sweep catches them.

use collbench_comm::device::{Buffer, Stream};
use collbench_core::{Error, Result, named_enum};

use super::CallBuffers;

named_enum! {
    pub enum Fault as "fault" {
        /// One byte of the output is flipped.
        FlippedByte = "flipped-byte",
        /// The rank contributes zeros.
        DroppedContribution = "dropped-contribution",
        /// One byte past the end of the output is written.
        Overrun = "overrun",
        /// Like `flipped-byte`, but only in timed operations.
        LateFlippedByte = "late-flipped-byte",
        /// The rank never launches.
        Stall = "stall",
        /// The rank's process dies.
        Crash = "crash",
    }
}

impl Fault {
    pub fn before_launch(self, buffers: &CallBuffers, stream: &mut Stream) -> Result<()> {
        if self == Self::Crash {
            signal_hook::low_level::raise(libc::SIGKILL).map_err(|cause| Error::failed("crashing", cause))?;
        }
        let dropped = buffers.input.as_ref().filter(|_| self == Self::DroppedContribution);
        dropped.map_or(Ok(()), |input| stream.write(input, &vec![0; input.bytes() as usize]))
    }

    pub fn after_launch(self, buffers: &CallBuffers, timed: bool, stream: &mut Stream) -> Result<()> {
        let target = match self {
            Self::FlippedByte => buffers.output.as_ref(),
            Self::LateFlippedByte => buffers.output.as_ref().filter(|_| timed),
            Self::Overrun => buffers.guards.last(),
            Self::DroppedContribution | Self::Stall | Self::Crash => None,
        };
        target.filter(|buffer| buffer.bytes() > 0).map_or(Ok(()), |buffer| flip_first_byte(buffer, stream))
    }
}

fn flip_first_byte(buffer: &Buffer, stream: &mut Stream) -> Result<()> {
    let byte = stream.read(&buffer.slice(0, 1)?)?[0];
    stream.write(buffer, &[!byte])
}
