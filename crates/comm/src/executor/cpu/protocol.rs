//! LL and LL128 on the host. A sender stores lines in order, each flag with release, so a piece has arrived
//! once its last flag has. An LL word is 4 bytes of data and a flag; an LL128 line is 120 bytes and a flag.

use std::sync::atomic::{AtomicU64, Ordering};

use collbench_core::collective::Protocol;
use collbench_schedule::flat::{Wire, Word};

const LINE_WORDS: usize = 16;
const LINE_DATA_BYTES: usize = 120;

/// The words that hold `bytes` of a piece's payload from `offset` on, which is a whole number of frames.
///
/// # Safety
/// They must lie in a live slot.
unsafe fn words<'a>(wire: Wire, piece: &Word, offset: usize, bytes: usize) -> &'a [AtomicU64] {
    let start = piece.address() + wire.protocol.wire_bytes(offset as u64);
    // SAFETY: slots and frames are aligned, and the caller vouches for the range.
    unsafe {
        std::slice::from_raw_parts(
            start as *const AtomicU64,
            wire.protocol.wire_bytes(bytes as u64) as usize / 8,
        )
    }
}

/// # Safety
/// `piece` must have room for `bytes` in a live slot.
pub unsafe fn has_arrived(wire: Wire, piece: &Word, bytes: usize) -> bool {
    // SAFETY: the caller's promise is the same.
    unsafe { words(wire, piece, 0, bytes) }.last().is_none_or(|last| match wire.protocol {
        Protocol::Ll => (last.load(Ordering::Acquire) >> 32) as u32 == wire.ll_flag(piece.value),
        _ => last.load(Ordering::Acquire) == piece.value,
    })
}

/// Copies payload out of a piece that has arrived.
///
/// # Safety
/// `piece` must have room for `offset + payload.len()` in a live slot.
#[inline(always)]
pub unsafe fn decode(wire: Wire, piece: &Word, offset: usize, payload: &mut [u8]) {
    // SAFETY: the caller vouches for the range. Its writer is done with it, so plain reads are enough.
    let words = unsafe {
        let words = words(wire, piece, offset, payload.len());
        std::slice::from_raw_parts(words.as_ptr().cast::<u64>(), words.len())
    };
    if wire.protocol == Protocol::Ll {
        let (whole, rest) = payload.as_chunks_mut::<4>();
        whole.iter_mut().zip(words).for_each(|(data, word)| *data = (*word as u32).to_le_bytes());
        rest.iter_mut()
            .zip(words.get(whole.len()).unwrap_or(&0).to_le_bytes())
            .for_each(|(byte, found)| *byte = found);
    } else {
        let (whole, rest) = payload.as_chunks_mut::<LINE_DATA_BYTES>();
        let mut lines = words.chunks_exact(LINE_WORDS).map(bytemuck::cast_slice::<u64, u8>);
        whole
            .iter_mut()
            .zip(&mut lines)
            .for_each(|(data, line)| data.copy_from_slice(&line[..LINE_DATA_BYTES]));
        lines.take(1).for_each(|line| rest.copy_from_slice(&line[..rest.len()]));
    }
}

/// Writes payload into a piece, and flags every line up to the end of its last frame.
///
/// # Safety
/// `piece` must have room for `offset + payload.len()` in a live slot for which the sender has credit.
#[inline(always)]
pub unsafe fn encode(wire: Wire, piece: &Word, offset: usize, payload: &[u8]) {
    // SAFETY: the caller vouches for the range.
    let words = unsafe { words(wire, piece, offset, payload.len()) };
    if wire.protocol == Protocol::Ll {
        let flag = u64::from(wire.ll_flag(piece.value)) << 32;
        let store = |word: &AtomicU64, data: [u8; 4]| {
            word.store(flag | u64::from(u32::from_le_bytes(data)), Ordering::Release)
        };
        let (whole, rest) = payload.as_chunks::<4>();
        words.iter().zip(whole).for_each(|(word, data)| store(word, *data));
        let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
        words[whole.len()..].iter().for_each(|word| store(word, last));
    } else {
        let mut data = payload.chunks(LINE_DATA_BYTES);
        for line in words.chunks_exact(LINE_WORDS) {
            let (data, to) = (data.next().unwrap_or_default(), line.as_ptr() as *mut u8);
            // SAFETY: the data fits before the line's flag, and nobody reads it until that is stored.
            unsafe {
                match <&[u8; LINE_DATA_BYTES]>::try_from(data) {
                    Ok(whole) => to.cast::<[u8; LINE_DATA_BYTES]>().write(*whole),
                    Err(_) => to.copy_from_nonoverlapping(data.as_ptr(), data.len()),
                }
            }
            line[LINE_WORDS - 1].store(piece.value, Ordering::Release);
        }
    }
}
