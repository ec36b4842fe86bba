//! Where each message of a connection lies, from its number alone. So a proxy need not be told of launches or replays.

use serde::{Deserialize, Serialize};

/// The places of a run of messages, which then starts again. `B` names a buffer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddressTable<B> {
    segments: Vec<Segment<B>>,
}

/// Entries that are used once in each of several passes.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Segment<B> {
    /// The messages of this segment and all before it.
    end: u64,
    passes: u64,
    entries: Vec<AddressEntry<B>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddressEntry<B> {
    pub buffer: B,
    pub offset: u64,
    pub bytes: u64,
    /// How far it moves with each pass.
    pub pass_stride: u64,
}

impl<B> Default for AddressTable<B> {
    fn default() -> Self {
        Self { segments: Vec::new() }
    }
}

impl<B: Copy> AddressTable<B> {
    pub fn push(&mut self, entries: Vec<AddressEntry<B>>, passes: u64) {
        self.segments.push(Segment { end: self.messages() + passes * entries.len() as u64, passes, entries });
    }

    pub fn messages(&self) -> u64 {
        self.segments.last().map_or(0, |segment| segment.end)
    }

    /// The place of message `number`, counted from 1. There is none if the table is empty
    /// or, as a peer's could be, malformed.
    pub fn entry(&self, number: u64) -> Option<AddressEntry<B>> {
        let position = number.checked_sub(1)?.checked_rem(self.messages())?;
        let segment = self.segments.get(self.segments.partition_point(|segment| segment.end <= position))?;
        let entries = segment.entries.len() as u64;
        let in_segment =
            position.checked_sub(segment.end.checked_sub(segment.passes.checked_mul(entries)?)?)?;
        let entry = segment.entries[in_segment.checked_rem(entries)? as usize];
        Some(AddressEntry {
            offset: entry.offset.checked_add((in_segment / entries).checked_mul(entry.pass_stride)?)?,
            ..entry
        })
    }

    /// The same places in other buffers. `locate` is given a buffer and the end of a range that is used in it, and
    /// says in which buffer that one lies, and from which offset.
    pub fn relocated<C, E>(
        &self,
        mut locate: impl FnMut(B, u64) -> Result<(C, u64), E>,
    ) -> Result<AddressTable<C>, E> {
        let mut segments = Vec::new();
        for &Segment { end, passes, ref entries } in &self.segments {
            let relocate = |&AddressEntry { buffer, offset, bytes, pass_stride }| {
                let (buffer, base) = locate(buffer, offset + passes.saturating_sub(1) * pass_stride + bytes)?;
                Ok(AddressEntry { buffer, offset: base + offset, bytes, pass_stride })
            };
            segments.push(Segment {
                end,
                passes,
                entries: entries.iter().map(relocate).collect::<Result<_, E>>()?,
            });
        }
        Ok(AddressTable { segments })
    }
}
