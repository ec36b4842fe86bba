//! `events.bin`: the raw steps of traced operations, in checksummed frames that are read one at a time.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use collbench_core::event::{Direction, FurtherSend, KernelStep, Message, Operands, ProxyStep, Trace};
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// The file's first bytes. The number is the version of the stored types below.
pub const HEADER: &[u8] = b"collbench events 1\n";
const ENCODING: &str = "encoding step events";
/// As nanoseconds it is 13 days, and as bytes a pebibyte.
const MAX_FIGURE: u64 = 1 << 50;

/// One traced operation, with the steps that the run kept.
#[derive(Clone, Debug, PartialEq)]
pub struct TracedOperation {
    pub cell: u32,
    /// Its position among the cell's traced operations.
    pub index: u16,
    /// The extent of all its steps, kept or not.
    pub start_ns: u64,
    pub end_ns: u64,
    /// Steps that count in the summaries, but are not in `trace`.
    pub left_out: u64,
    pub trace: Trace,
}

/// Postcard stores fields by position, so any change to these four types, or to the plain ones inside them, needs a new `HEADER`.
#[derive(Serialize, Deserialize)]
struct StoredOperation {
    cell: u32,
    index: u16,
    start_ns: u64,
    length_ns: u64,
    left_out: u64,
    dropped: u64,
    kernel: Vec<StoredKernelStep>,
    proxy: Vec<StoredProxyStep>,
}

#[derive(Serialize, Deserialize)]
struct StoredKernelStep {
    rank: u32,
    channel: u32,
    lane: u32,
    index: u32,
    received: Option<Message>,
    sent: Option<Message>,
    bytes: u64,
    /// From the operation's start, which takes a third of the bytes of a full time.
    offset_ns: u64,
    phase_ns: [u64; 4],
}

#[derive(Serialize, Deserialize)]
struct StoredProxyStep {
    rank: u32,
    channel: u32,
    sends: bool,
    message: Message,
    bytes: u64,
    offset_ns: u64,
    phase_ns: [u64; 3],
}

/// May follow a `StoredOperation` in its frame.
#[derive(Serialize, Deserialize)]
struct StoredDetails {
    /// Those of each kernel step.
    operands: Vec<Operands>,
    further_sends: Vec<FurtherSend>,
}

impl StoredOperation {
    /// Whether readers can add its figures up. A checksum shows only that they are as they were written.
    fn is_plausible(&self) -> bool {
        let kernel =
            self.kernel.iter().flat_map(|step| step.phase_ns.into_iter().chain([step.offset_ns, step.bytes]));
        let proxy =
            self.proxy.iter().flat_map(|step| step.phase_ns.into_iter().chain([step.offset_ns, step.bytes]));
        let mut figures = kernel.chain(proxy).chain([self.length_ns, self.left_out, self.dropped]);
        i64::try_from(self.start_ns).is_ok() && figures.all(|figure| figure < MAX_FIGURE)
    }
}

impl From<&TracedOperation> for StoredOperation {
    fn from(operation: &TracedOperation) -> Self {
        let kernel = operation.trace.kernel.iter().map(|step| StoredKernelStep {
            rank: step.rank,
            channel: step.channel,
            lane: step.lane,
            index: step.index,
            received: step.received,
            sent: step.sent,
            bytes: step.bytes,
            offset_ns: step.start_ns - operation.start_ns,
            phase_ns: step.phase_ns,
        });
        let proxy = operation.trace.proxy.iter().map(|step| StoredProxyStep {
            rank: step.rank,
            channel: step.channel,
            sends: step.direction == Direction::Send,
            message: step.message,
            bytes: step.bytes,
            offset_ns: step.start_ns - operation.start_ns,
            phase_ns: step.phase_ns,
        });
        Self {
            cell: operation.cell,
            index: operation.index,
            start_ns: operation.start_ns,
            length_ns: operation.end_ns - operation.start_ns,
            left_out: operation.left_out,
            dropped: operation.trace.dropped,
            kernel: kernel.collect(),
            proxy: proxy.collect(),
        }
    }
}

impl From<StoredOperation> for TracedOperation {
    fn from(stored: StoredOperation) -> Self {
        let kernel = stored.kernel.iter().map(|step| KernelStep {
            rank: step.rank,
            channel: step.channel,
            lane: step.lane,
            index: step.index,
            received: step.received,
            sent: step.sent,
            bytes: step.bytes,
            start_ns: stored.start_ns + step.offset_ns,
            phase_ns: step.phase_ns,
            operands: Operands::default(),
        });
        let proxy = stored.proxy.iter().map(|step| ProxyStep {
            rank: step.rank,
            channel: step.channel,
            direction: if step.sends { Direction::Send } else { Direction::Recv },
            message: step.message,
            bytes: step.bytes,
            start_ns: stored.start_ns + step.offset_ns,
            phase_ns: step.phase_ns,
        });
        Self {
            cell: stored.cell,
            index: stored.index,
            start_ns: stored.start_ns,
            end_ns: stored.start_ns + stored.length_ns,
            left_out: stored.left_out,
            trace: Trace {
                kernel: kernel.collect(),
                proxy: proxy.collect(),
                dropped: stored.dropped,
                ..Trace::default()
            },
        }
    }
}

/// Adds one frame to `out`: the body's length and CRC-32, both little-endian, and the body.
pub fn write_frame(out: &mut Vec<u8>, body: &[u8]) -> Result<()> {
    let length = u32::try_from(body.len()).map_err(|cause| Error::failed(ENCODING, cause))?;
    out.extend_from_slice(&length.to_le_bytes());
    out.extend_from_slice(&crc32fast::hash(body).to_le_bytes());
    out.extend_from_slice(body);
    Ok(())
}

pub fn write(out: &mut Vec<u8>, operation: &TracedOperation) -> Result<()> {
    let operands = operation.trace.kernel.iter().map(|step| step.operands).collect();
    let details = StoredDetails { operands, further_sends: operation.trace.further_sends.clone() };
    let stored = (StoredOperation::from(operation), details);
    write_frame(out, &postcard::to_stdvec(&stored).map_err(|cause| Error::failed(ENCODING, cause))?)
}

/// A run's operations, which are read one at a time.
pub type Operations = Box<dyn Iterator<Item = Result<TracedOperation>> + Send>;

/// The operations in a file. It ends after the first error.
pub struct EventFile {
    path: PathBuf,
    file: Option<BufReader<File>>,
    offset: u64,
}

impl EventFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Self::with_header(path, HEADER)
    }

    pub(super) fn with_header(path: &Path, header: &[u8]) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::invalid(path.display(), cause))?;
        let mut operations = Self { path: path.to_owned(), file: Some(BufReader::new(file)), offset: 0 };
        if operations.read_up_to(header.len() as u64)? != header {
            return Err(Error::invalid(path.display(), "it is not an event file that this release can read"));
        }
        Ok(operations)
    }

    /// The length of what has been read.
    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    /// Goes to the start of a frame.
    pub(super) fn seek(&mut self, offset: u64) -> Result<()> {
        self.offset = offset;
        let moved = self.file.iter_mut().try_for_each(|file| file.seek(SeekFrom::Start(offset)).map(drop));
        moved.map_err(|cause| Error::invalid(self.path.display(), cause))
    }

    pub(super) fn place(&self) -> String {
        format!("{}, byte {}", self.path.display(), self.offset)
    }

    /// The buffer grows with what is there, so a damaged length cannot exhaust memory.
    fn read_up_to(&mut self, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(file) = &mut self.file {
            let read = file.take(length).read_to_end(&mut bytes);
            self.offset += read.map_err(|cause| Error::invalid(self.path.display(), cause))? as u64;
        }
        Ok(bytes)
    }

    /// The next frame's body.
    pub(super) fn read_frame(&mut self) -> Result<Option<Vec<u8>>> {
        let place = self.place();
        let cut_short = || Error::invalid(&place, "the file ends inside an operation");
        let (length, checksum) = match self.read_up_to(8)?.as_chunks() {
            ([], []) => return Ok(None),
            (&[length, checksum], _) => (u32::from_le_bytes(length), u32::from_le_bytes(checksum)),
            _ => return Err(cut_short()),
        };
        let body = self.read_up_to(length.into())?;
        if body.len() < length as usize {
            return Err(cut_short());
        }
        if crc32fast::hash(&body) != checksum {
            return Err(Error::invalid(&place, "an operation does not match its checksum"));
        }
        Ok(Some(body))
    }

    fn read_operation(&mut self) -> Result<Option<TracedOperation>> {
        let place = self.place();
        let Some(body) = self.read_frame()? else { return Ok(None) };
        let malformed = |cause| Error::invalid(&place, cause);
        let (stored, rest) = postcard::take_from_bytes::<StoredOperation>(&body).map_err(malformed)?;
        if !stored.is_plausible() {
            return Err(Error::invalid(&place, "an operation has an impossible time or size"));
        }
        let mut operation = TracedOperation::from(stored);
        if !rest.is_empty() {
            let StoredDetails { operands, further_sends } = postcard::from_bytes(rest).map_err(malformed)?;
            operation.trace.kernel.iter_mut().zip(operands).for_each(|(step, own)| step.operands = own);
            operation.trace.further_sends = further_sends;
        }
        Ok(Some(operation))
    }
}

impl Iterator for EventFile {
    type Item = Result<TracedOperation>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_operation().inspect_err(|_| self.file = None).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_time_is_refused_despite_its_checksum() {
        let (file, mut bytes) = (tempfile::NamedTempFile::new().unwrap(), HEADER.to_vec());
        for end_ns in [1000, u64::MAX] {
            let operation = TracedOperation {
                cell: 0,
                index: 0,
                start_ns: 0,
                end_ns,
                left_out: 0,
                trace: Trace::default(),
            };
            write(&mut bytes, &operation).unwrap();
        }
        std::fs::write(&file, bytes).unwrap();
        let read = Vec::from_iter(EventFile::open(file.path()).unwrap());
        assert!(read[0].is_ok() && read[1].as_ref().unwrap_err().to_string().contains("impossible time"));
    }

    #[test]
    fn the_shared_types_are_stored_as_in_the_first_version() {
        let message = Message { peer: 11, number: 12 };
        let details = StoredDetails {
            operands: vec![Operands { reads: [1, 2, 3], writes: [4, 5, 6] }],
            further_sends: vec![FurtherSend { rank: 7, channel: 8, lane: 9, index: 10, message }],
        };
        assert_eq!(postcard::to_stdvec(&details).unwrap(), [1, 1, 2, 3, 4, 5, 6, 1, 7, 8, 9, 10, 11, 12]);
    }
}
