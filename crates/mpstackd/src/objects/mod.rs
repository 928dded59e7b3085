//! Finds where objects end in a relayed stream, so that the scheduler can plan for each as a whole.
//!
//! The detector only watches: it holds no byte back and changes none. Once a stream stops making
//! sense it reports nothing more, and each burst counts as an object of its own.

mod frames;
mod http1;
#[cfg(test)]
mod tests;

use frames::{Format, FrameScanner};
use http1::{Exchange, NextProtocol};

/// The end of an object, known as soon as its header has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Boundary {
    /// One past the object's last byte, counted from the first outbound byte.
    pub end: u64,
    /// Whether a message or a TLS record ends here, rather than one chunk or frame of several.
    pub ends_message: bool,
}

/// Watches both directions of one connection and reports the boundaries of the outbound one.
///
/// The inbound direction matters because a request decides how its response is framed.
#[derive(Default)]
pub struct Detector {
    /// Outbound bytes seen so far.
    offset: u64,
    /// The last boundary reported.
    reported: u64,
    protocol: Protocol,
}

#[derive(Default)]
enum Protocol {
    #[default]
    Undecided,
    Http1(Box<Exchange>),
    Framed(FrameScanner),
    Unknown,
}

impl Detector {
    /// Takes the next outbound bytes and reports, in order, each boundary that they reveal.
    pub fn outbound(&mut self, mut data: &[u8], found: &mut impl FnMut(Boundary)) {
        let end = self.offset + data.len() as u64;
        // The peer may switch protocols before a body that we have already reported is over.
        let mut reported = self.reported;
        let found = &mut |boundary: Boundary| {
            if boundary.end >= reported {
                reported = boundary.end;
                found(boundary);
            }
        };
        while let Some(&first) = data.first() {
            let offset = end - data.len() as u64;
            match &mut self.protocol {
                Protocol::Undecided => self.decide(first, true),
                Protocol::Http1(exchange) => {
                    let Some((switch, used)) = exchange.outbound(data, offset, found) else {
                        break;
                    };
                    data = &data[used..];
                    self.switch(switch);
                }
                Protocol::Framed(frames) => {
                    if frames.feed(data, offset, found).is_none() {
                        self.protocol = Protocol::Unknown;
                    }
                    break;
                }
                Protocol::Unknown => break,
            }
        }
        (self.offset, self.reported) = (end, reported);
    }

    /// Whether the stream is TLS, whose records hide the messages inside them.
    pub fn is_tls(&self) -> bool {
        matches!(&self.protocol, Protocol::Framed(frames) if frames.is_tls())
    }

    /// Takes the next inbound bytes.
    pub fn inbound(&mut self, mut data: &[u8]) {
        while let Some(&first) = data.first() {
            match &mut self.protocol {
                Protocol::Undecided => self.decide(first, false),
                Protocol::Http1(exchange) => {
                    let Some((switch, used)) = exchange.inbound(data) else {
                        break;
                    };
                    data = &data[used..];
                    self.switch(switch);
                }
                Protocol::Framed(_) | Protocol::Unknown => break,
            }
        }
    }

    /// Guesses from the first byte of the connection. Each parser gives up by itself on a bad guess.
    fn decide(&mut self, first: u8, outbound: bool) {
        self.protocol = match first {
            frames::TLS_HANDSHAKE => Protocol::Framed(FrameScanner::new(Format::Tls, 0)),
            // An HTTP/2 server may send its SETTINGS frame before the client's preface arrives.
            0 => {
                let skip = if outbound {
                    0
                } else {
                    frames::HTTP2_PREFACE.len()
                };
                Protocol::Framed(FrameScanner::new(Format::Http2, skip))
            }
            _ => Protocol::Http1(Box::new(Exchange::new(outbound))),
        };
    }

    fn switch(&mut self, switch: NextProtocol) {
        self.protocol = match switch {
            NextProtocol::Http2 { skip } => {
                Protocol::Framed(FrameScanner::new(Format::Http2, skip))
            }
            NextProtocol::Tunnel => Protocol::Undecided,
            NextProtocol::Unknown => Protocol::Unknown,
        };
    }
}
