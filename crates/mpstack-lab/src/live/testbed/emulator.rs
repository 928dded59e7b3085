//! Runs the simulator's link model between TAP devices, on the real clock.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use mpstack_sim::{Link, LinkConfig};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket};
use tun_tap::{Iface, Mode};

use super::addresses::HOST;
use super::meter::{Traffic, WireMeter};
use super::{Direction, Namespace, raise_priority};

const ETHERNET_HEADER: usize = 14;
/// Frames that are due within this time share a wake-up. None leaves early.
const TIMER_GRAIN: Duration = Duration::from_micros(40);
const LATE: Duration = Duration::from_millis(1);
const TIMER: Token = Token(usize::MAX);
const CONTROL: Token = Token(usize::MAX - 1);

/// Makes a TAP device in `host`. It exists until the result is dropped.
pub(super) fn open_tap(host: &Namespace, name: String) -> Result<Iface> {
    let tap = host.call(move || Iface::without_packet_info(&name, Mode::Tap))?;
    let tap = tap.context("cannot make a TAP device")?;
    tap.set_non_blocking()?;
    Ok(tap)
}

/// One emulated link: its devices at the clients and the router, and its two directions.
pub(super) struct Wiring {
    pub path: usize,
    pub clients: Vec<Iface>,
    pub router: Iface,
    pub up: LinkConfig,
    pub down: LinkConfig,
}

/// What one direction of a link has done with one client's frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frames {
    /// All that came to it.
    pub offered: u64,
    /// Those that its queue or policer turned away.
    pub refused: u64,
}

/// The thread that moves the frames of all of a testbed's emulated links.
pub(super) struct Emulator {
    state: Arc<Mutex<State>>,
    control: Waker,
    thread: Option<JoinHandle<io::Result<()>>>,
}

/// What the frames of all links cross, each with the index of its way.
type SharedLink = Link<(usize, Vec<u8>)>;

struct State {
    origin: Instant,
    ways: Vec<OneWayLink>,
    /// Down, then up.
    bottleneck: Option<[SharedLink; 2]>,
    meters: [WireMeter; 2],
    wakes: u64,
    late_wakes: u64,
    stopped: bool,
}

/// One direction of one link.
struct OneWayLink {
    path: usize,
    direction: Direction,
    /// One of these is the router's device, and the other has a device for each client.
    from: Arc<[Iface]>,
    to: Arc<[Iface]>,
    link: Link<Vec<u8>>,
    traffic: Traffic,
    frames: Vec<Frames>,
    corrupt_next: bool,
}

impl Emulator {
    pub fn start(
        wirings: Vec<Wiring>,
        bottleneck: Option<[LinkConfig; 2]>,
        seed: u64,
    ) -> Result<Self> {
        let poll = Poll::new()?;
        let mut ways = Vec::new();
        for wiring in wirings {
            let (clients, router): (Arc<[_]>, Arc<[_]>) =
                (wiring.clients.into(), [wiring.router].into());
            for (direction, from, to, config) in [
                (Direction::Up, &clients, &router, wiring.up),
                (Direction::Down, &router, &clients, wiring.down),
            ] {
                let token = Token(ways.len());
                for device in from.iter() {
                    let source = &mut SourceFd(&device.as_raw_fd());
                    poll.registry()
                        .register(source, token, Interest::READABLE)?;
                }
                ways.push(OneWayLink {
                    path: wiring.path,
                    direction,
                    from: Arc::clone(from),
                    to: Arc::clone(to),
                    link: Link::new(config, seed.wrapping_mul(64).wrapping_add(token.0 as u64)),
                    traffic: Traffic::default(),
                    frames: vec![Frames::default(); clients.len()],
                    corrupt_next: false,
                });
            }
        }
        let state = Arc::new(Mutex::new(State {
            origin: Instant::now(),
            ways,
            bottleneck: bottleneck.map(|links| links.map(|link| Link::new(link, seed))),
            meters: Default::default(),
            wakes: 0,
            late_wakes: 0,
            stopped: false,
        }));
        let control = Waker::new(poll.registry(), CONTROL)?;
        let shared = Arc::clone(&state);
        let thread = thread::Builder::new()
            .name("emulator".into())
            .spawn(move || run(poll, &shared))?;
        Ok(Self {
            state,
            control,
            thread: Some(thread),
        })
    }

    /// Calls `change` with each direction of `path` and the link's time. False if not emulated.
    pub fn with_links(
        &self,
        path: usize,
        mut change: impl FnMut(Direction, &mut Link<Vec<u8>>, Duration),
    ) -> bool {
        let mut state = lock(&self.state);
        let now = state.origin.elapsed();
        let mut found = false;
        for way in state.ways.iter_mut().filter(|way| way.path == path) {
            change(way.direction, &mut way.link, now);
            found = true;
        }
        let _ = self.control.wake();
        found
    }

    pub fn traffic(&self, path: usize, direction: Direction) -> Option<Traffic> {
        self.read(path, direction, |way| way.traffic)
    }

    pub fn frames(&self, client: usize, path: usize, direction: Direction) -> Option<Frames> {
        self.read(path, direction, |way| way.frames[client])
    }

    fn read<T>(
        &self,
        path: usize,
        direction: Direction,
        read: impl FnOnce(&OneWayLink) -> T,
    ) -> Option<T> {
        let state = lock(&self.state);
        let mut ways = state.ways.iter();
        ways.find(|way| (way.path, way.direction) == (path, direction))
            .map(read)
    }

    pub fn corrupt_next(&self, path: usize, direction: Direction) {
        for way in &mut lock(&self.state).ways {
            way.corrupt_next |= (way.path, way.direction) == (path, direction);
        }
    }

    pub fn late_share(&self) -> f64 {
        let state = lock(&self.state);
        state.late_wakes as f64 / state.wakes.max(1) as f64
    }

    pub fn elapsed(&self) -> Duration {
        lock(&self.state).origin.elapsed()
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        lock(&self.state).stopped = true;
        let _ = self.control.wake();
        if let Some(Ok(Err(error))) = self.thread.take().map(JoinHandle::join) {
            eprintln!("the link emulator failed: {error}");
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run(mut poll: Poll, state: &Mutex<State>) -> io::Result<()> {
    raise_priority(20);
    // epoll's own timeout counts whole milliseconds.
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK)?;
    let timer_source = &mut SourceFd(&timer.as_fd().as_raw_fd());
    poll.registry()
        .register(timer_source, TIMER, Interest::READABLE)?;
    let mut events = Events::with_capacity(32);
    let mut buffer = vec![0; 1 << 16];
    let mut armed_for: Option<Duration> = None;
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        }
        let state = &mut *lock(state);
        if state.stopped {
            return Ok(());
        }
        for event in &events {
            if let Some(way) = state.ways.get_mut(event.token().0) {
                let meter = &mut state.meters[way.direction as usize];
                way.take_frames(state.origin, meter, &mut buffer);
            } else if let Some(due) = armed_for.take_if(|_| event.token() == TIMER) {
                state.wakes += 1;
                state.late_wakes += u64::from(state.origin.elapsed() > due + LATE);
            }
        }
        let now = state.origin.elapsed();
        let due = state.deliver(now);
        if let Some(due) = due
            && armed_for.is_none_or(|armed| due < armed)
        {
            let wait = due.saturating_sub(state.origin.elapsed()).max(TIMER_GRAIN);
            timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
            armed_for = Some(due);
        }
    }
}

impl State {
    /// Moves on every frame that has reached the end of a link, and returns when the next will.
    fn deliver(&mut self, now: Duration) -> Option<Duration> {
        for (index, way) in self.ways.iter_mut().enumerate() {
            while let Some(frame) = way.link.receive(now) {
                match &mut self.bottleneck {
                    Some([down, up]) => {
                        let shared = if way.direction == Direction::Up {
                            up
                        } else {
                            down
                        };
                        let length = frame.len() - ETHERNET_HEADER;
                        shared.send(now, (index, frame), length);
                    }
                    None => way.hand_over(&frame),
                }
            }
        }
        for shared in self.bottleneck.iter_mut().flatten() {
            while let Some((index, frame)) = shared.receive(now) {
                self.ways[index].hand_over(&frame);
            }
        }
        let shared = self.bottleneck.iter().flatten().map(Link::next_wake);
        let own = self.ways.iter().map(|way| way.link.next_wake());
        own.chain(shared).flatten().min()
    }
}

impl OneWayLink {
    fn hand_over(&self, frame: &[u8]) {
        // This fails while the device is down, which loses the frame as a real link would.
        let _ = self.to[self.receiver(&frame[ETHERNET_HEADER..])].send(frame);
    }

    fn take_frames(&mut self, origin: Instant, meter: &mut WireMeter, buffer: &mut [u8]) {
        for sender in 0..self.from.len() {
            while let Ok(length) = self.from[sender].recv(buffer) {
                self.take_frame(origin.elapsed(), meter, sender, &mut buffer[..length]);
            }
        }
    }

    fn take_frame(
        &mut self,
        now: Duration,
        meter: &mut WireMeter,
        sender: usize,
        frame: &mut [u8],
    ) {
        let Some(packet) = routed_packet(frame) else {
            // The gateway is next door: it answers ARP at once, and also during a cut.
            return self.to.iter().for_each(|device| drop(device.send(frame)));
        };
        let (client, length) = (sender.max(self.receiver(packet)), packet.len());
        if client == 0 {
            meter.count(packet, &mut self.traffic);
        }
        if self.corrupt_next {
            self.corrupt_next = rewrite_payload(&mut frame[ETHERNET_HEADER..]).is_none();
        }
        let refused = self.link.stats().refused();
        self.link.send(now, frame.to_vec(), length);
        self.frames[client].offered += 1;
        self.frames[client].refused += self.link.stats().refused() - refused;
    }

    /// The device that a packet leaves by: a neighbour's if the destination's last byte is its host
    /// number, and else the first.
    fn receiver(&self, packet: &[u8]) -> usize {
        let is_ipv4 = packet.first().is_some_and(|byte| byte >> 4 == 4);
        let host = packet.get(if is_ipv4 { 19 } else { 39 });
        let client = host.map(|host| usize::from(host.wrapping_sub(HOST)));
        client.filter(|&client| client < self.to.len()).unwrap_or(0)
    }
}

/// Changes a byte of a full-sized IPv4 TCP segment and repairs the TCP checksum.
fn rewrite_payload(packet: &mut [u8]) -> Option<()> {
    let mut ip = Ipv4Packet::new_checked(packet).ok()?;
    if ip.version() != 4 || ip.next_header() != IpProtocol::Tcp {
        return None;
    }
    let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
    let mut tcp = TcpPacket::new_checked(ip.payload_mut()).ok()?;
    *tcp.payload_mut().get_mut(1000)? ^= 0x55;
    tcp.fill_checksum(&source, &destination);
    Some(())
}

/// The IP packet in a frame, unless the frame is ARP, neighbour discovery or multicast.
fn routed_packet(frame: &[u8]) -> Option<&[u8]> {
    const ICMPV6: u8 = 58;
    let (header, packet) = frame.split_at_checked(ETHERNET_HEADER)?;
    let is_multicast = header[0] & 1 == 1;
    let is_routed = match header[12..] {
        [0x08, 0x00] => true,
        [0x86, 0xdd] => !matches!(
            (packet.get(6), packet.get(40)),
            (Some(&ICMPV6), Some(133..=137))
        ),
        _ => false,
    };
    (is_routed && !is_multicast).then_some(packet)
}
