//! Small text files, as editors on any system save them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result};

const MAX_SIZE: u64 = 1 << 20;

/// Reads a file of at most 1 MiB, so that a wrong name such as `/dev/zero` fails promptly.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_SIZE + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            "it is larger than 1 MiB",
        ));
    }
    Ok(bytes)
}

/// Decodes UTF-8 or UTF-16, with or without a byte-order mark, and makes every line end in `\n`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => bytes
            .split_inclusive(|&byte| byte == b'\n')
            .enumerate()
            .map(utf8_line)
            .collect::<Result<_>>()?,
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

fn utf8_line((index, line): (usize, &[u8])) -> Result<&str> {
    // The encoding of a comment does not matter.
    let is_comment =
        line.trim_ascii_start().starts_with(b"#") && !line.trim_ascii_end().contains(&b'\r');
    let text = str::from_utf8(line).ok().or(is_comment.then_some("\n"));
    text.with_context(|| format!("line {}: not UTF-8; save the file as UTF-8", index + 1))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, odd) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
    text.ok()
        .filter(|_| odd.is_empty())
        .context("not valid text; save the file as UTF-8")
}
