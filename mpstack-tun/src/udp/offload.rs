//! What a network card's offloads do for TCP, for the carrier: cutting a burst into datagrams, and
//! joining those that arrive together. The stack then works once for a burst, not for each segment.

use smoltcp::wire::TcpPacket;

use super::frame::{self, HEADER};

/// A burst that is being cut.
pub(super) struct Cutter<'a, P> {
    tcp_header: &'a [u8],
    segment_size: usize,
    /// The payload that is not cut yet: the rest of one piece, and the pieces after it.
    piece: &'a [u8],
    pieces: P,
    payload_len: usize,
    /// The payload that is cut. `None` before the first segment, which even a bare header has.
    done: Option<usize>,
}

impl<'a, P: Iterator<Item = &'a [u8]>> Cutter<'a, P> {
    pub fn new(tcp_header: &'a [u8], segment_size: usize, payload_len: usize, pieces: P) -> Self {
        Self {
            tcp_header,
            segment_size,
            piece: &[],
            pieces,
            payload_len,
            done: None,
        }
    }

    fn next_payload_len(&self) -> usize {
        (self.payload_len - self.done.unwrap_or(0)).min(self.segment_size)
    }

    /// The length of the next datagram, if there is one.
    pub fn next_len(&self) -> Option<usize> {
        let payload = self.next_payload_len();
        (payload > 0 || self.done.is_none()).then(|| HEADER.len() + self.tcp_header.len() + payload)
    }

    pub fn append_next(&mut self, out: &mut Vec<u8>) {
        let (skipped, mut missing) = (self.done.unwrap_or(0), self.next_payload_len());
        self.done = Some(skipped + missing);
        out.extend_from_slice(&HEADER);
        let start = out.len();
        out.extend_from_slice(self.tcp_header);
        let mut tcp = TcpPacket::new_unchecked(&mut out[start..]);
        tcp.set_seq_number(tcp.seq_number() + skipped);
        tcp.set_psh(tcp.psh() && skipped + missing == self.payload_len);
        while missing > 0 {
            if self.piece.is_empty() {
                let Some(next) = self.pieces.next() else {
                    return;
                };
                self.piece = next;
            }
            let (part, rest) = self.piece.split_at(missing.min(self.piece.len()));
            out.extend_from_slice(part);
            (self.piece, missing) = (rest, missing - part.len());
        }
    }
}

/// The segment in a datagram, if it carries data and does nothing that a larger one would not.
fn data_segment(datagram: &[u8]) -> Option<TcpPacket<&[u8]>> {
    let tcp = TcpPacket::new_checked(frame::segment_of(datagram)?).ok()?;
    let is_plain = tcp.ack() && !(tcp.syn() || tcp.fin() || tcp.rst() || tcp.urg());
    (is_plain && !tcp.payload().is_empty()).then_some(tcp)
}

/// The payload of `next`, if it continues `previous` under the same header. Also says whether it is pushed.
pub(super) fn continuation<'a>(previous: &[u8], next: &'a [u8]) -> Option<(&'a [u8], bool)> {
    let (previous, next) = (data_segment(previous)?, data_segment(next)?);
    let fields = |tcp: &TcpPacket<&[u8]>| {
        let ports = (tcp.src_port(), tcp.dst_port());
        (ports, tcp.ack_number(), tcp.window_len())
    };
    let continues = !previous.psh()
        && previous.seq_number() + previous.payload().len() == next.seq_number()
        && fields(&previous) == fields(&next)
        && previous.options() == next.options();
    continues.then(|| (next.payload(), next.psh()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With an ACK, a push and four bytes of options, just before its sequence numbers wrap.
    const TCP: [u8; 24] = [
        0, 1, 0, 2, 0xff, 0xff, 0xff, 0xfe, 0, 0, 0, 9, 0x60, 0x18, 0, 5, 0, 0, 0, 0, 1, 1, 1, 1,
    ];

    fn cut(pieces: &[&[u8]]) -> Vec<Vec<u8>> {
        let length = pieces.concat().len();
        let mut cutter = Cutter::new(&TCP, 4, length, pieces.iter().copied());
        let next = || {
            let (expected, mut datagram) = (cutter.next_len()?, Vec::new());
            cutter.append_next(&mut datagram);
            assert_eq!(datagram.len(), expected);
            Some(datagram)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_burst_is_cut_across_its_pieces_and_only_its_end_is_pushed() {
        let segments: Vec<_> = (cut(&[b"abc", b"", b"defghij"]).iter())
            .map(|datagram| {
                let tcp = data_segment(datagram).unwrap();
                (tcp.seq_number().0, tcp.psh(), tcp.payload().to_vec())
            })
            .collect();
        let expected = [(-2, false, "abcd"), (2, false, "efgh"), (6, true, "ij")];
        assert_eq!(
            segments,
            expected.map(|(seq, psh, text)| (seq, psh, text.into()))
        );
        assert_eq!(cut(&[]), [[&HEADER[..], &TCP].concat()]);
    }

    #[test]
    fn only_the_next_segment_under_the_same_header_continues() {
        let datagrams = cut(&[b"abcdefghij"]);
        let [first, second, third] = &datagrams[..] else {
            panic!("{datagrams:?}");
        };
        assert_eq!(continuation(first, second), Some((&b"efgh"[..], false)));
        assert_eq!(continuation(second, third), Some((&b"ij"[..], true)));
        assert_eq!(continuation(first, third), None);
        // The magic, each port, the ACK, a FIN, the window and an option.
        for at in [0, 5, 7, 15, 17, 19, 27] {
            let mut changed = second.clone();
            changed[at] ^= 1;
            assert_eq!(continuation(first, &changed), None, "byte {at}");
        }
    }
}
