//! Walks one direction of an HTTP/1 connection: heads, bodies, chunks and trailers.

use std::mem;

/// The longest head, chunk-size line or trailer line that we keep in order to parse it.
const MAX_HEAD: usize = 64 * 1024;
const CRLF: u64 = 2;

#[derive(Clone, Copy)]
pub(super) enum Body {
    Length(u64),
    Chunked,
}

pub(super) enum Step {
    Nothing,
    /// A message or a chunk ends this many bytes after those just consumed.
    Ends {
        after: u64,
        message: bool,
    },
    /// The framing is broken or unknowable from here on.
    Lost,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Expect {
    #[default]
    Head,
    ChunkSize,
    Trailer,
}

#[derive(Default)]
pub(super) struct Reader {
    /// Body bytes to pass over before what is expected.
    skip: u64,
    expect: Expect,
    /// The start of a head or line that a read cut short. Unallocated otherwise.
    partial: Vec<u8>,
}

impl Reader {
    /// Consumes at least one byte from the front of `data`. `frame` is given each whole head.
    pub(super) fn step(
        &mut self,
        data: &mut &[u8],
        frame: impl FnOnce(&[u8]) -> Option<Body>,
    ) -> Step {
        if self.skip > 0 {
            let skipped = self.skip.min(data.len() as u64);
            self.skip -= skipped;
            *data = &data[skipped as usize..];
            return Step::Nothing;
        }
        if self.expect == Expect::Head && self.partial.is_empty() {
            match data[0] {
                // RFC 9112 2.2: empty lines may precede a message.
                b'\r' | b'\n' => {
                    *data = &data[1..];
                    return Step::Nothing;
                }
                first if !first.is_ascii_uppercase() => return Step::Lost,
                _ => {}
            }
        }

        let room = &data[..data.len().min(MAX_HEAD - self.partial.len())];
        let Some(length) = self.find_end(room) else {
            self.partial.extend_from_slice(room);
            *data = &data[room.len()..];
            return if self.is_promising(room.len()) {
                Step::Nothing
            } else {
                Step::Lost
            };
        };
        let (mut text, rest) = data.split_at(length);
        *data = rest;
        let mut joined = mem::take(&mut self.partial);
        if !joined.is_empty() {
            joined.extend_from_slice(text);
            text = &joined;
        }
        self.parse(text, frame).unwrap_or(Step::Lost)
    }

    /// How many bytes of `data` complete the expected line, or the head with its blank line.
    fn find_end(&self, data: &[u8]) -> Option<usize> {
        let ends_here = |&at: &usize| {
            let mut before = data[..at].iter().rev().chain(self.partial.iter().rev());
            self.expect != Expect::Head
                || matches!(
                    (before.next(), before.next()),
                    (Some(b'\n'), _) | (Some(b'\r'), Some(b'\n'))
                )
        };
        (0..data.len())
            .filter(|&at| data[at] == b'\n')
            .find(ends_here)
            .map(|at| at + 1)
    }

    /// Whether the unfinished text, whose last `added` bytes are new, may yet become HTTP.
    /// Giving up early spares other protocols a buffer for as long as they stay connected.
    fn is_promising(&self, added: usize) -> bool {
        let (old, new) = self.partial.split_at(self.partial.len() - added);
        let is_text = |byte: &u8| !byte.is_ascii_control() || b"\r\n\t".contains(byte);
        let names_http = || {
            let line = self
                .partial
                .split(|&byte| byte == b'\n')
                .next()
                .unwrap_or_default();
            line.windows(5).any(|word| word == b"HTTP/")
        };
        let ends_first_line = new.contains(&b'\n') && !old.contains(&b'\n');
        self.partial.len() < MAX_HEAD
            && new.iter().all(is_text)
            && (!ends_first_line || names_http())
    }

    fn parse(&mut self, text: &[u8], frame: impl FnOnce(&[u8]) -> Option<Body>) -> Option<Step> {
        let ends = |after, message| Step::Ends { after, message };
        let (expect, step) = match self.expect {
            Expect::Head => match frame(text)? {
                Body::Length(length) => (Expect::Head, ends(length, true)),
                Body::Chunked => (Expect::ChunkSize, ends(0, false)),
            },
            Expect::ChunkSize => match httparse::parse_chunk_size(text).ok()? {
                httparse::Status::Complete((_, 0)) => (Expect::Trailer, Step::Nothing),
                httparse::Status::Complete((_, size)) => {
                    (Expect::ChunkSize, ends(size.checked_add(CRLF)?, false))
                }
                httparse::Status::Partial => return None,
            },
            Expect::Trailer if text.trim_ascii().is_empty() => (Expect::Head, ends(0, true)),
            Expect::Trailer => (Expect::Trailer, Step::Nothing),
        };
        self.expect = expect;
        if let Step::Ends { after, .. } = step {
            self.skip = after;
        }
        Some(step)
    }
}
