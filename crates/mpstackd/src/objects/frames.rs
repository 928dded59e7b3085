//! Protocols whose every frame starts with a fixed header that holds its length.

use super::Boundary;

/// The content type of a TLS handshake record, and so the first byte of every TLS connection.
pub(super) const TLS_HANDSHAKE: u8 = 22;
/// What an HTTP/2 client sends first (RFC 9113 3.4).
pub(super) const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The longest protected record that any TLS version allows (RFC 5246 6.2.3).
const TLS_MAX_RECORD: u64 = (1 << 14) + 2048;
/// Frame types and a flag (RFC 9113 6).
const HTTP2_DATA: u8 = 0;
const HTTP2_HEADERS: u8 = 1;
const HTTP2_SETTINGS: u8 = 4;
const HTTP2_END_STREAM: u8 = 1;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Tls,
    Http2,
}

pub(super) struct FrameScanner {
    format: Format,
    header: [u8; 9],
    filled: usize,
    /// Bytes to pass over before the next header.
    skip: u64,
    first: bool,
}

impl FrameScanner {
    pub(super) fn new(format: Format, skip: usize) -> Self {
        Self {
            format,
            header: [0; 9],
            filled: 0,
            skip: skip as u64,
            first: true,
        }
    }

    pub(super) fn is_tls(&self) -> bool {
        matches!(self.format, Format::Tls)
    }

    /// Reports the frames whose headers end in `data`, which starts at `offset`. `None` means that
    /// the stream is not in this format.
    pub(super) fn feed(
        &mut self,
        mut data: &[u8],
        offset: u64,
        found: &mut impl FnMut(Boundary),
    ) -> Option<()> {
        let end = offset + data.len() as u64;
        let header_len = match self.format {
            Format::Tls => 5,
            Format::Http2 => 9,
        };
        loop {
            let skipped = self.skip.min(data.len() as u64);
            self.skip -= skipped;
            data = &data[skipped as usize..];

            let (part, rest) = data.split_at(data.len().min(header_len - self.filled));
            self.header[self.filled..][..part.len()].copy_from_slice(part);
            self.filled += part.len();
            data = rest;
            if self.filled < header_len {
                return Some(());
            }

            let (length, ends_message) = self.parse_header()?;
            (self.filled, self.skip, self.first) = (0, length, false);
            found(Boundary {
                end: end - data.len() as u64 + length,
                ends_message,
            });
        }
    }

    /// The payload's length, and whether a message ends with it.
    fn parse_header(&self) -> Option<(u64, bool)> {
        match self.format {
            // RFC 8446 5.1. No byte of a record can be decrypted before its last, so each is an
            // object (Fahmi et al., III-B3).
            Format::Tls => {
                let [kind, major, minor, high, low, ..] = self.header;
                let length = u64::from(u16::from_be_bytes([high, low]));
                let valid = (20..=24).contains(&kind) && major == 3 && minor <= 4;
                (valid && length <= TLS_MAX_RECORD).then_some((length, true))
            }
            // RFC 9113 4.1. Unknown frame types are legal, so only the first frame, which must be
            // SETTINGS on stream 0, can show that this is some other protocol.
            Format::Http2 => {
                let [high, middle, low, kind, flags, stream @ ..] = self.header;
                let length = u64::from(u32::from_be_bytes([0, high, middle, low]));
                let is_settings = kind == HTTP2_SETTINGS && stream == [0; 4] && length % 6 == 0;
                let ends_stream =
                    matches!(kind, HTTP2_DATA | HTTP2_HEADERS) && flags & HTTP2_END_STREAM != 0;
                (is_settings || !self.first).then_some((length, ends_stream))
            }
        }
    }
}
