//! Undoes gzip and zstd, which are known by their first bytes and not by a file's name.

use std::io::{self, BufRead, BufReader, Cursor, Read};

const BUFFER_BYTES: usize = 64 << 10;

pub(crate) type ByteStream = Box<dyn BufRead + Send>;

enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    fn of(magic: &[u8]) -> Option<Self> {
        match magic {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // A zstd frame, or the skippable frame with which parallel compressors begin.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Some(Self::Zstd),
            _ => None,
        }
    }
}

fn read_magic(bytes: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut magic = Vec::new();
    bytes.take(4).read_to_end(&mut magic)?;
    Ok(magic)
}

/// The stream with gzip or zstd undone, or as it is if it starts like neither.
pub(crate) fn decompress(mut bytes: impl Read + Send + 'static) -> io::Result<ByteStream> {
    // A pipe cannot seek, so the magic number is read and then put back in front.
    let magic = read_magic(&mut bytes)?;
    let compression = Compression::of(&magic);
    let stream = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(magic).chain(bytes));

    match compression {
        Some(Compression::Gzip) => {
            let decoder = flate2::bufread::MultiGzDecoder::new(stream);
            Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, decoder)))
        }
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::with_buffer(stream)?;
            // Large corpora are often compressed with `--long=31`.
            decoder.window_log_max(31)?;
            Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, decoder)))
        }
        None => Ok(Box::new(stream)),
    }
}

/// Opens a file for a format that must seek. A compressed file or a pipe is first copied, without
/// its compression, to a temporary file.
#[cfg(any(feature = "arrow", feature = "parquet"))]
pub(crate) fn open_seekable(path: &std::path::Path) -> io::Result<std::fs::File> {
    use std::io::Seek;

    let mut file = std::fs::File::open(path)?;
    if file.metadata()?.is_file() {
        let is_compressed = Compression::of(&read_magic(&mut file)?).is_some();
        file.rewind()?;
        if !is_compressed {
            return Ok(file);
        }
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut decompress(file)?, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}
