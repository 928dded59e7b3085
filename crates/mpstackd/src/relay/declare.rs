//! Turns the boundaries in a flow into object sizes for the scheduler.

use crate::objects::Detector;

/// Past this many messages in one read, the rest count as one object.
const MAX_PER_READ: usize = 16;

#[derive(Default)]
pub struct Declarer {
    detector: Detector,
    /// Outbound bytes of the flow so far.
    sent: u64,
    /// How far the declared objects reach past the bytes written to the stream.
    ahead: u64,
    was_tls: bool,
}

impl Declarer {
    /// Declares the objects that begin in `data`, which is about to be written. Frames and
    /// chunks that were read together count as one object, up to the end of the last or of their
    /// message: planning for each alone would hide from the scheduler how much is waiting.
    pub fn outbound(
        &mut self,
        data: &[u8],
        wire_size: fn(u64) -> u64,
        declare: &mut impl FnMut(u64) -> bool,
    ) {
        let (sent, ahead) = (self.sent, &mut self.ahead);
        // A declaration ends a partly written object, whose rest then counts with the new one.
        let mut start = 0;
        let mut declare_to = |end: u64| {
            let reach = wire_size(end - sent);
            if reach > *ahead && declare(reach - start) {
                (start, *ahead) = (reach, reach);
            }
        };
        let (mut messages, mut open_end) = (0, None);
        self.detector.outbound(data, &mut |boundary| {
            open_end = Some(boundary.end);
            if boundary.ends_message && messages < MAX_PER_READ {
                messages += 1;
                open_end = None;
                declare_to(boundary.end);
            }
        });
        if let Some(end) = open_end {
            declare_to(end);
        }
        self.sent += data.len() as u64;
        self.ahead = self.ahead.saturating_sub(wire_size(data.len() as u64));
    }

    /// Whether the flow has turned out to be TLS since the last call.
    pub fn became_tls(&mut self) -> bool {
        let is_tls = self.detector.is_tls();
        !std::mem::replace(&mut self.was_tls, is_tls) && is_tls
    }

    pub fn inbound(&mut self, data: &[u8]) {
        self.detector.inbound(data);
    }
}

#[cfg(test)]
mod tests {
    use super::Declarer;

    const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 60\r\n\r\n";

    fn sizes(request: &[u8], reads: &[&[u8]], wire_size: fn(u64) -> u64) -> Vec<u64> {
        let (mut declarer, mut sizes) = (Declarer::default(), Vec::new());
        declarer.inbound(request);
        for read in reads {
            declarer.outbound(read, wire_size, &mut |size| {
                sizes.push(size);
                true
            });
        }
        sizes
    }

    #[test]
    fn each_response_is_declared_from_where_its_size_became_known() {
        let requests = b"GET / HTTP/1.1\r\n\r\n".repeat(2);
        let tail_and_next = [&[0; 10], HEAD].concat();
        let reads = [&HEAD[..9], &HEAD[9..], &[0; 50], &tail_and_next];
        assert_eq!(
            sizes(&requests, &reads, |size| size),
            [30 + 60, 10 + 39 + 60]
        );
    }

    #[test]
    fn each_tls_record_is_an_object() {
        let read = b"\x16\x03\x03\0\x01a\x17\x03\x03\0\x01b\x17\x03\x03\x01\0c";
        assert_eq!(sizes(b"\x16", &[read], |size| size), [6, 6, 5 + 256]);
    }

    #[test]
    fn tls_is_reported_once_and_also_inside_connect() {
        let mut declarer = Declarer::default();
        declarer.inbound(b"CONNECT a:443 HTTP/1.1\r\n\r\n");
        let reads = [
            b"HTTP/1.1 200 OK\r\n\r\n".as_slice(),
            b"\x16\x03\x03\0\x02h",
            b"i",
        ];
        let reports = reads.map(|read| {
            declarer.outbound(read, |size| size, &mut |_| true);
            declarer.became_tls()
        });
        assert_eq!(reports, [false, true, false]);
    }

    #[test]
    fn sizes_are_those_on_the_wire() {
        let head = b"HTTP/1.1 200 OK\r\nContent-Length: 40000\r\n\r\n";
        assert_eq!(
            sizes(b"GET / HTTP/1.1\r\n\r\n", &[head], |size| 2 * size),
            [2 * (42 + 40_000)]
        );
    }
}
