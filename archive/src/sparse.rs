//! Writing a file so that its blocks of zeros take no room.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
};

const BLOCK_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 64 * BLOCK_BYTES;
static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];

/// Fills empty files. One writer serves a whole copy, so that no small file pays for a buffer.
pub struct SparseWriter {
    buffer: Vec<u8>,
}

impl Default for SparseWriter {
    fn default() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES] }
    }
}

impl SparseWriter {
    /// Copies all of `input` into the empty `file`, and returns the length.
    pub fn fill(&mut self, file: &File, mut input: impl Read) -> io::Result<u64> {
        let mut offset = 0;
        loop {
            match input.read(&mut self.buffer) {
                Ok(0) => return file.set_len(offset).map(|()| offset),
                Ok(length) => {
                    write_data(file, &self.buffer[..length], offset)?;
                    offset += length as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// Writes each run of blocks that hold anything but zeros.
fn write_data(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut run_start = 0;
    let mut position = 0;
    while position < bytes.len() {
        let into_block = (offset + position as u64) as usize % BLOCK_BYTES;
        let end = bytes.len().min(position + BLOCK_BYTES - into_block);
        if bytes[position..end] == ZEROS[..end - position] {
            file.write_all_at(&bytes[run_start..position], offset + run_start as u64)?;
            run_start = end;
        }
        position = end;
    }
    file.write_all_at(&bytes[run_start..], offset + run_start as u64)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_content_is_kept_and_its_zeros_take_no_room_however_the_input_is_cut() {
        let mut content = vec![0; 3 << 20];
        for position in [0, BLOCK_BYTES - 1, BLOCK_BYTES, BUFFER_BYTES, 2 << 20] {
            content[position] = 1;
        }
        for cut in [0, 1, BLOCK_BYTES + 7] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let input = content[..cut].chain(&content[cut..]);
            let length = SparseWriter::default().fill(file.as_file(), input).unwrap();
            assert_eq!(length, content.len() as u64);
            assert!(std::fs::read(&file).unwrap() == content);
            assert!(file.as_file().metadata().unwrap().blocks() < 1024);
        }
    }
}
