//! Watching the network: counters, callbacks, a capture file and a log.

use std::{
    fmt::{Display, Write as _},
    io::Write,
    time::Duration,
};

use pcap_file::{
    DataLink,
    pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter},
};

use super::{Network, Side, SimError, Socket, Traffic};
use crate::packet::{Packet, Shown};

/// How many connections an error describes.
const DESCRIBED_CONNECTIONS: usize = 3;

/// A packet that has reached a host.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Delivery<'a> {
    /// The path that it took.
    pub path: usize,
    /// The host that it reached.
    pub to: Side,
    /// The socket that sent it, if any did.
    pub sender: Option<Socket>,
    /// When it was sent.
    pub sent_at: Duration,
    /// When it arrived.
    pub arrived_at: Duration,
    /// Where its payload lies in the stream.
    pub data_offset: Option<u64>,
    /// The length of its TCP payload.
    pub payload_len: usize,
    /// Whether that payload had been sent before, on any path.
    pub is_repeat: bool,
    /// The whole IP packet.
    pub packet: &'a [u8],
}

type Callback = Box<dyn FnMut(&Delivery<'_>)>;

pub(super) struct Observers {
    logging: bool,
    callbacks: Vec<Callback>,
    capture: Option<PcapWriter<Box<dyn Write>>>,
}

impl Observers {
    pub fn from_environment() -> Self {
        Self {
            logging: std::env::var_os("MPSTACK_SIM_LOG").is_some_and(|value| value != "0"),
            callbacks: Vec::new(),
            capture: None,
        }
    }

    pub fn log(&self, now: Duration, message: impl Display) {
        if self.logging {
            eprintln!("{:11.3} ms {message}", now.as_secs_f64() * 1e3);
        }
    }

    pub fn sent(&mut self, now: Duration, from: Side, packet: &Packet) -> Result<(), SimError> {
        self.log(now, format_args!("{from:?} sends {}", Shown(&packet.bytes)));
        self.capture(now, from, packet)
    }

    pub fn delivered(&mut self, now: Duration, to: Side, packet: &Packet) -> Result<(), SimError> {
        self.log(now, format_args!("{to:?} gets  {}", Shown(&packet.bytes)));
        for callback in &mut self.callbacks {
            callback(&Delivery {
                path: packet.label.path,
                to,
                sender: packet.label.sender,
                sent_at: packet.label.sent_at,
                arrived_at: now,
                data_offset: packet.label.data_offset,
                payload_len: packet.label.payload_len,
                is_repeat: packet.label.is_repeat,
                packet: &packet.bytes,
            });
        }
        self.capture(now, to, packet)
    }

    fn capture(&mut self, now: Duration, at: Side, packet: &Packet) -> Result<(), SimError> {
        if let Some(capture) = self.capture.as_mut().filter(|_| at == Side::Client) {
            let record = PcapPacket::new(now, packet.bytes.len() as u32, &packet.bytes[..]);
            capture
                .write_packet(&record.map_err(capture_error)?)
                .map_err(capture_error)?;
        }
        Ok(())
    }
}

fn capture_error(error: impl std::error::Error) -> SimError {
    SimError::Capture(
        error
            .source()
            .map_or_else(|| error.to_string(), ToString::to_string),
    )
}

impl Network {
    /// What a path has carried towards one side so far, for the first client.
    pub fn traffic(&self, path: usize, towards: Side) -> Traffic {
        self.traffic_of(0, path, towards)
    }

    /// The same for any client: the first, 0, or a neighbour.
    pub fn traffic_of(&self, client: u8, path: usize, towards: Side) -> Traffic {
        let route = &self.routes[path];
        Traffic {
            link: route.links[towards as usize].stats(),
            ..route.traffic[usize::from(client)][towards as usize]
        }
    }

    /// How many packets are in the queue of a path's link towards one side.
    pub fn queue_len(&mut self, path: usize, towards: Side) -> usize {
        self.routes[path].links[towards as usize].queue_len(self.now)
    }

    /// How long a packet would wait in that queue.
    pub fn queue_delay(&mut self, path: usize, towards: Side) -> Duration {
        self.routes[path].links[towards as usize].queue_delay(self.now)
    }

    /// Calls `callback` for every packet that reaches a host from now on.
    pub fn on_delivery(&mut self, callback: impl FnMut(&Delivery<'_>) + 'static) {
        self.observers.callbacks.push(Box::new(callback));
    }

    /// Writes every packet that the client sends or receives from now on to `out`, as pcap.
    pub fn start_capture(&mut self, out: impl Write + 'static) -> Result<(), SimError> {
        let header = PcapHeader {
            datalink: DataLink::RAW,
            ts_resolution: PcapTsResolution::NanoSecond,
            ..PcapHeader::default()
        };
        let writer = PcapWriter::with_header(Box::new(out) as Box<dyn Write>, header);
        self.observers.capture = Some(writer.map_err(capture_error)?);
        Ok(())
    }

    /// Ends the capture and flushes it.
    pub fn finish_capture(&mut self) -> Result<(), SimError> {
        let capture = self.observers.capture.take();
        let flushed = capture.map_or(Ok(()), |capture| capture.into_inner().flush());
        flushed.map_err(capture_error)
    }

    /// The state of the first few connections, for a person to read.
    pub fn describe(&mut self) -> String {
        let mut text = format!("at {:?} with seed {}", self.now, self.settings.seed);
        let connections = self.connections.values().take(DESCRIBED_CONNECTIONS);
        for client in connections.map(|ends| ends[0].socket).collect::<Vec<_>>() {
            for socket in [client, client.peer()] {
                _ = write!(text, "\n{socket}: {:?}", self.status(socket));
                let Some(mut stats) = self.stats(socket) else {
                    continue;
                };
                let subflows = std::mem::take(&mut stats.subflows);
                _ = write!(text, "\n  {stats:?}");
                for subflow in subflows {
                    _ = write!(text, "\n  {subflow:?}");
                }
            }
        }
        text
    }
}
