//! Small text files, as editors on any system save them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_SIZE: u64 = 1 << 20;

/// Reads a file of at most 1 MiB, so that a wrong name such as `/dev/zero` fails promptly.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_from(&File::open(path)?)
}

pub fn read_from(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            "it is larger than 1 MiB",
        ));
    }
    Ok(bytes)
}

/// Decodes UTF-8, or what a byte-order mark names, and makes every line end in `\n`. Bytes that are
/// not valid become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n")
}
