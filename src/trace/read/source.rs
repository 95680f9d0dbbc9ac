//! From a path to UTF-8 text: folders, compression and character encodings.

use std::io::{self, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::error::ReadError;

const TRACE_EXTENSIONS: [&str; 5] = [".json", ".jsonl", ".ndjson", ".csv", ".tsv"];
const MAX_FOLDER_DEPTH: usize = 8;
const BUFFER_BYTES: usize = 1 << 16;

/// The path itself or, if it is a folder, the traces in and below it in order of name.
pub(super) fn trace_files(path: &Path, notes: &mut Vec<String>) -> Result<Vec<PathBuf>, ReadError> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let walk = walkdir::WalkDir::new(path)
        .max_depth(MAX_FOLDER_DEPTH)
        .follow_links(true)
        .sort_by_file_name();
    let mut traces = Vec::new();
    let mut others = Vec::new();
    for entry in walk.into_iter().filter_entry(visible) {
        let entry = entry.map_err(|error| ReadError::new(path.display(), error))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_file() && is_trace_name(&name) {
            traces.push(entry.into_path());
        } else if entry.file_type().is_file() || entry.depth() == MAX_FOLDER_DEPTH {
            others.push(name);
        }
    }
    if traces.is_empty() {
        return Err(ReadError::new(
            path.display(),
            format!("the folder has no file ending in {}", TRACE_EXTENSIONS.join(", ")),
        ));
    }
    if let Some(first) = others.first() {
        notes.push(format!(
            "skipped {} of the folder's files, such as {first}: not named as traces",
            others.len()
        ));
    }
    Ok(traces)
}

fn is_trace_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let name = [".gz", ".zst", ".zstd"]
        .iter()
        .find_map(|extension| name.strip_suffix(extension))
        .unwrap_or(&name);
    TRACE_EXTENSIONS.iter().any(|extension| name.ends_with(extension))
}

/// Up to `length` first bytes, and a reader that still starts with them.
fn peek<R: Read>(mut reader: R, length: usize) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut start = Vec::new();
    reader.by_ref().take(length as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(reader)))
}

/// A decompressor, whose own errors don't mention compression.
struct Unpacking<R>(R);

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("the compressed data is cut short or damaged: {error}"),
            )
        })
    }
}

/// Undoes compression, and the encoding that a byte-order mark names.
/// The result's first `fill_buf` gives a full buffer, so that the format can be told from it.
pub(crate) fn decode<'a>(bytes: impl Read + 'a) -> io::Result<BufReader<impl Read + 'a>> {
    let (magic, bytes) = peek(bytes, 6)?;
    let unpacked: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(Unpacking(flate2::read::MultiGzDecoder::new(bytes))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Unpacking(zstd::Decoder::new(bytes)?))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0]
        | [b'B', b'Z', b'h', ..]
        | [b'P', b'K', 3, 4, ..]
        | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            return Err(io::Error::other(
                "xz, bzip2, zip and Excel files are not read: unpack it, or save it as CSV",
            ));
        }
        [b'P', b'A', b'R', b'1', ..] => {
            return Err(io::Error::other("Parquet files are not read: save it as JSON Lines"));
        }
        _ => Box::new(bytes),
    };
    let (start, unpacked) = peek(unpacked, 262)?;
    if start.ends_with(b"ustar") {
        return Err(io::Error::other("this is a tar archive: unpack it and give the folder"));
    }
    if start.starts_with(b"version https://git-lfs") {
        return Err(io::Error::other(
            "this is a Git LFS pointer, not the trace: run `git lfs pull`",
        ));
    }
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(unpacked);
    Ok(BufReader::with_capacity(BUFFER_BYTES, peek(text, BUFFER_BYTES)?.1))
}
