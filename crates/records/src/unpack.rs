//! Opens a file that may be compressed. Its first bytes tell, whatever its name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(64 << 10, File::open(path)?);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(ZstdFrames(Some(zstd_frame(file)?))),
        _ => Box::new(file),
    })
}

type ZstdFrame = StreamingDecoder<BufReader<File>, FrameDecoder>;

fn zstd_frame(file: BufReader<File>) -> io::Result<ZstdFrame> {
    StreamingDecoder::new(file).map_err(io::Error::other)
}

/// All frames of a file, since the decoder stops after one.
struct ZstdFrames(Option<ZstdFrame>);

impl Read for ZstdFrames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(frame) = &mut self.0 {
            let count = frame.read(buffer)?;
            if count > 0 || buffer.is_empty() || frame.get_mut().fill_buf()?.is_empty() {
                return Ok(count);
            }
            self.0 = self.0.take().map(|frame| zstd_frame(frame.into_inner())).transpose()?;
        }
        Ok(0)
    }
}
