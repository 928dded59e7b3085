//! Two endpoints joined in memory, which exchange 1,500-byte packets on two paths.

use std::collections::VecDeque;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use mpstack_core::{
    Checksum, CongestionControl, ConnectionConfig, ConnectionId, Endpoint, EndpointConfig, Event,
    Instant, LocalAddress,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const RECEIVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 9, 0, 2)), 80);
const SENDER: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 1, 2), Ipv4Addr::new(10, 1, 2, 2)];
/// One packet at 2 Gbit/s, the rate of each path.
const PACKET_TIME: Duration = Duration::from_micros(6);
const WARM_UP: u64 = 300_000;

/// A transfer that has reached its pace.
pub struct Rig {
    sender: Endpoint,
    id: ConnectionId,
    source: Bytes,
    packet: Vec<u8>,
    now: Instant,
    far: FarEnd,
}

/// The paths and the receiver. Data arrives at once, and the ACKs are delayed by the whole round
/// trip and the wait at the bottleneck. BBR cannot tell the difference, and the benchmark
/// need not store data packets.
struct FarEnd {
    receiver: Endpoint,
    id: Option<ConnectionId>,
    rtt: Duration,
    loss: f64,
    random: ChaCha8Rng,
    busy_until: [Instant; 2],
    answers: [VecDeque<(Instant, Vec<u8>)>; 2],
    packets_per_ack: u64,
    packets: u64,
    bytes_read: u64,
}

impl Rig {
    /// The receiver answers after so many packets. A driver under load reads up to 64 first.
    pub fn new(rtt: Duration, loss: f64, packets_per_ack: u64) -> Self {
        let now = Instant::ZERO;
        // A hole holds the stream up for some round trips, which the buffers must cover.
        let buffer = 6 * 2 * 1500 * rtt.div_duration_f64(PACKET_TIME) as usize;
        // `lowq` would see from the timestamps that only the ACKs queue here, and fill the buffer.
        let config = ConnectionConfig::default()
            .congestion_control(CongestionControl::Bbr)
            .send_buffer(buffer)
            .receive_buffer(buffer);
        let mut receiver = Endpoint::new(EndpointConfig::default(), [1; 32]);
        receiver
            .listen(RECEIVER, config.clone())
            .expect("the port is free");
        let mut sender = Endpoint::new(EndpointConfig::default(), [2; 32]);
        for ip in SENDER {
            sender.add_address(now, LocalAddress::new(ip.into()));
        }
        let id = sender
            .connect(now, RECEIVER, config)
            .expect("there are paths");
        let far = FarEnd {
            receiver,
            id: None,
            rtt,
            loss: 0.0,
            random: ChaCha8Rng::seed_from_u64(1),
            busy_until: [now; 2],
            answers: Default::default(),
            packets_per_ack,
            packets: 0,
            bytes_read: 0,
        };
        let source = vec![7; 256 << 10].into();
        let mut rig = Self {
            sender,
            id,
            source,
            packet: Vec::new(),
            now,
            far,
        };
        rig.carry(WARM_UP);
        rig.far.loss = loss;
        rig.carry(WARM_UP);
        rig
    }

    /// Runs until at least this many more packets have left the sender, and returns how many did.
    pub fn carry(&mut self, packets: u64) -> u64 {
        let before = self.far.packets;
        while self.far.packets < before + packets {
            self.send();
            self.advance();
        }
        self.far.packets - before
    }

    fn send(&mut self) {
        while self.sender.poll_event().is_some() {}
        let mut stream = self.sender.stream(self.now, self.id).expect("it is held");
        assert_eq!(stream.error(), None);
        while stream
            .send_capacity()
            .is_ok_and(|room| room >= self.source.len())
        {
            stream
                .write_bytes(&mut self.source.clone())
                .expect("there is room");
        }
        while let Some(burst) = self.sender.poll_transmit(self.now) {
            for index in 0..burst.segment_count() {
                self.packet.clear();
                burst.write_segment(index, &mut self.packet);
                self.far
                    .receive(self.now, path_of(burst.source()), &self.packet);
            }
        }
        self.far.answer(self.now);
    }

    /// Moves the clock to the next answer or timer, and handles it.
    fn advance(&mut self) {
        let arrivals = self
            .far
            .answers
            .iter()
            .map(|queue| queue.front().map(|&(at, _)| at));
        let timers = [self.sender.poll_timeout(), self.far.receiver.poll_timeout()];
        let next = arrivals
            .chain(timers)
            .flatten()
            .min()
            .expect("the transfer has not stalled");
        self.now = self.now.max(next);
        for queue in &mut self.far.answers {
            while let Some((_, answer)) = queue.pop_front_if(|(at, _)| *at <= self.now) {
                self.sender
                    .handle_packet(self.now, &answer, Checksum::Verify);
            }
        }
        self.sender.handle_timeout(self.now);
        self.far.receiver.handle_timeout(self.now);
    }

    /// The bytes that the receiver has read for each packet that was sent.
    pub fn bytes_per_packet(&self) -> u64 {
        self.far.bytes_read / self.far.packets
    }

    /// On both paths together.
    pub fn segments_in_flight(&mut self) -> u64 {
        let stats = self
            .sender
            .stream(self.now, self.id)
            .expect("it is held")
            .stats();
        stats
            .subflows
            .iter()
            .map(|subflow| subflow.in_flight / subflow.mss)
            .sum()
    }
}

impl FarEnd {
    fn receive(&mut self, now: Instant, path: usize, packet: &[u8]) {
        self.busy_until[path] = self.busy_until[path].max(now) + PACKET_TIME;
        if !self.random.random_bool(self.loss) {
            self.receiver.handle_packet(now, packet, Checksum::Verify);
        }
        self.packets += 1;
        if self.packets.is_multiple_of(self.packets_per_ack) {
            self.answer(now);
        }
    }

    fn answer(&mut self, now: Instant) {
        while let Some((id, event)) = self.receiver.poll_event() {
            if matches!(event, Event::Accepted { .. }) {
                self.id = Some(id);
            }
        }
        if let Some(mut stream) = self.id.and_then(|id| self.receiver.stream(now, id)) {
            while let Ok(Some(bytes)) = stream.read_bytes(usize::MAX) {
                self.bytes_read += black_box(bytes).len() as u64;
            }
        }
        while let Some(answer) = self.receiver.poll_transmit(now) {
            let (path, mut packet) = (path_of(answer.destination()), Vec::new());
            answer.write_segment(0, &mut packet);
            self.answers[path].push_back((self.busy_until[path].max(now) + self.rtt, packet));
        }
    }
}

fn path_of(sender: SocketAddr) -> usize {
    usize::from(sender.ip() != SENDER[0])
}
