//! HTTP/1.1 traffic in which every byte can be checked.

mod client;
mod distant;
mod pattern;
mod progress;
mod responder;
mod server;
mod transfer;

pub use client::HttpClient;
pub use distant::DistantSite;
pub use pattern::{check_pattern, pattern};
pub use responder::Responder;
pub use server::HttpServer;
pub use transfer::Transfer;

use std::io::{self, BufRead, ErrorKind::Interrupted};

const MAX_HEAD: u64 = 16 * 1024;
const READ_BUFFER: usize = 256 * 1024;

/// Reads up to the blank line that ends a head. Empty if the stream ended cleanly before it began.
fn read_head(stream: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut limited = io::Read::take(stream, MAX_HEAD);
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        match limited.read_until(b'\n', &mut head)? {
            0 if head.is_empty() => break,
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            _ => {}
        }
    }
    Ok(head)
}

fn content_length(headers: &[httparse::Header<'_>]) -> Option<u64> {
    let header = (headers.iter()).find(|h| h.name.eq_ignore_ascii_case("content-length"))?;
    str::from_utf8(header.value).ok()?.parse().ok()
}

/// Writes a head and `size` bytes of the pattern, the first of them in the same call as the head.
fn write_message(mut stream: impl io::Write, head: &str, size: u64) -> io::Result<()> {
    let (mut head, mut offset) = (head.as_bytes(), 0);
    while !head.is_empty() || offset < size {
        let body = pattern(offset, size - offset);
        let written = match stream.write_vectored(&[head, body].map(io::IoSlice::new)) {
            Err(error) if error.kind() == Interrupted => continue,
            written => written?,
        };
        let of_head = written.min(head.len());
        head = &head[of_head..];
        offset += (written - of_head) as u64;
    }
    Ok(())
}

/// Reads and checks `size` bytes of the pattern. `go_on` hears the count after each read.
fn read_body(
    stream: &mut impl BufRead,
    size: u64,
    mut go_on: impl FnMut(u64) -> bool,
) -> io::Result<()> {
    let mut offset = 0;
    while offset < size {
        let arrived = match stream.fill_buf() {
            Err(error) if error.kind() == Interrupted => continue,
            arrived => arrived?,
        };
        if arrived.is_empty() {
            let message = format!("the stream ended after {offset} of {size} bytes");
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        let length = (arrived.len() as u64).min(size - offset) as usize;
        check_pattern(offset, &arrived[..length])?;
        stream.consume(length);
        offset += length as u64;
        if !go_on(offset) {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails every other call, as a socket with a timeout does when a signal arrives.
    struct Signalled<T>(T, bool);

    impl<T> Signalled<T> {
        fn next(&mut self) -> io::Result<&mut T> {
            self.1 = !self.1;
            (!self.1).then_some(&mut self.0).ok_or(Interrupted.into())
        }
    }

    impl io::Read for Signalled<&[u8]> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.next()?.read(buffer)
        }
    }

    impl io::Write for Signalled<&mut Vec<u8>> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.next()?.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_message_outlasts_signals() -> io::Result<()> {
        let mut wire = Vec::new();
        write_message(Signalled(&mut wire, false), "head\r\n\r\n", 50_000)?;
        let mut reader = io::BufReader::new(Signalled(&wire[..], false));
        assert_eq!(read_head(&mut reader)?, b"head\r\n\r\n");
        read_body(&mut reader, 50_000, |_| true)
    }
}
