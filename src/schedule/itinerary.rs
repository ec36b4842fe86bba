//! Where each message of a connection lies, from its number alone. So a proxy needs no word of launches or replays.

use serde::{Deserialize, Serialize};

/// The places of a run of messages, which then starts again. `B` names a buffer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Itinerary<B> {
    legs: Vec<Leg<B>>,
}

/// Stops that are made once in each of several passes.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Leg<B> {
    /// The messages of this leg and all before it.
    end: u64,
    passes: u64,
    stops: Vec<Stop<B>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop<B> {
    pub buffer: B,
    pub offset: u64,
    pub bytes: u64,
    /// How far it moves with each pass.
    pub pass_stride: u64,
}

impl<B> Default for Itinerary<B> {
    fn default() -> Self {
        Self { legs: Vec::new() }
    }
}

impl<B: Copy> Itinerary<B> {
    pub fn push(&mut self, stops: Vec<Stop<B>>, passes: u64) {
        self.legs.push(Leg { end: self.messages() + passes * stops.len() as u64, passes, stops });
    }

    pub fn messages(&self) -> u64 {
        self.legs.last().map_or(0, |leg| leg.end)
    }

    /// The place of message `number`, counted from 1. There is none if the itinerary is empty
    /// or, as a peer's could be, malformed.
    pub fn stop(&self, number: u64) -> Option<Stop<B>> {
        let position = number.checked_sub(1)?.checked_rem(self.messages())?;
        let leg = self.legs.get(self.legs.partition_point(|leg| leg.end <= position))?;
        let stops = leg.stops.len() as u64;
        let in_leg = position.checked_sub(leg.end.checked_sub(leg.passes.checked_mul(stops)?)?)?;
        let stop = leg.stops[in_leg.checked_rem(stops)? as usize];
        Some(Stop {
            offset: stop.offset.checked_add((in_leg / stops).checked_mul(stop.pass_stride)?)?,
            ..stop
        })
    }

    /// The same places in other buffers. `locate` is given a buffer and the end of a range that is used in it, and
    /// says in which buffer that one lies, and from which offset.
    pub fn relocated<C, E>(
        &self,
        mut locate: impl FnMut(B, u64) -> Result<(C, u64), E>,
    ) -> Result<Itinerary<C>, E> {
        let mut legs = Vec::new();
        for &Leg { end, passes, ref stops } in &self.legs {
            let relocate = |&Stop { buffer, offset, bytes, pass_stride }| {
                let (buffer, base) = locate(buffer, offset + passes.saturating_sub(1) * pass_stride + bytes)?;
                Ok(Stop { buffer, offset: base + offset, bytes, pass_stride })
            };
            legs.push(Leg { end, passes, stops: stops.iter().map(relocate).collect::<Result<_, E>>()? });
        }
        Ok(Itinerary { legs })
    }
}
