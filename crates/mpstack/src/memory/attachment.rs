//! A stack's end of its in-memory links.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use mpstack_core::datagram::Route;
use mpstack_core::{Checksum, Transmit};
use mpstack_tun::udp::Foreign;
use tokio::time::{Instant, Sleep};

use super::Link;
use crate::batch_limit::BatchLimit;
use crate::lock;

/// With IPv4. The link model counts them against its rate.
const UDP_AND_IP_HEADERS: usize = 28;

pub(crate) struct Attachment {
    links: Vec<Link>,
    inbox: Arc<Inbox>,
    next_arrival: Pin<Box<Sleep>>,
}

#[derive(Clone, Debug)]
pub(super) struct Packet {
    bytes: Vec<u8>,
    /// The sender's route, if the bytes are a UDP payload and no IP packet.
    route: Option<Route>,
}

impl Packet {
    pub(super) fn len(&self) -> usize {
        self.bytes.len() + self.route.map_or(0, |_| UDP_AND_IP_HEADERS)
    }
}

/// Packets that have reached one host.
#[derive(Debug, Default)]
pub(super) struct Inbox(Mutex<Arrivals>);

#[derive(Debug, Default)]
struct Arrivals {
    packets: VecDeque<Packet>,
    driver: Option<Waker>,
}

impl Inbox {
    pub(super) fn put(&self, packet: Packet) {
        lock(&self.0).packets.push_back(packet);
        self.wake();
    }

    pub(super) fn wake(&self) {
        lock(&self.0)
            .driver
            .take()
            .into_iter()
            .for_each(Waker::wake);
    }
}

impl Attachment {
    pub(crate) fn new(links: &[Link]) -> io::Result<Self> {
        let inbox = Arc::new(Inbox::default());
        for link in links {
            let mut fabric = link.network.lock();
            let (access, _) = fabric.access(link.address);
            if access.host.strong_count() > 0 {
                let message = format!("a stack already has the address {}", link.address);
                return Err(io::Error::new(io::ErrorKind::AddrInUse, message));
            }
            access.host = Arc::downgrade(&inbox);
        }
        let next_arrival = Box::pin(tokio::time::sleep_until(Instant::now()));
        Ok(Self {
            links: links.to_vec(),
            inbox,
            next_arrival,
        })
    }

    pub(crate) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(&[u8], Checksum),
        mut foreign: impl FnMut(Foreign<'_>) -> Option<bool>,
    ) -> bool {
        // Set first, so that a packet sent during this call still wakes the driver.
        lock(&self.inbox.0).driver = Some(cx.waker().clone());
        let networks = self.links.iter().map(|link| &link.network);
        let next = networks
            .filter_map(|network| network.lock().advance())
            .min();
        let mut limit = BatchLimit::for_receiving();
        while limit.remains() {
            let Some(mut packet) = lock(&self.inbox.0).packets.pop_front() else {
                return next.is_some_and(|next| {
                    self.next_arrival.as_mut().reset(next);
                    self.next_arrival.as_mut().poll(cx).is_ready()
                });
            };
            limit.spend(packet.len());
            let Some(route) = packet.route else {
                deliver(&packet.bytes, Checksum::Trusted);
                continue;
            };
            // Clients have no port here, which tells their packets from a server's.
            let (local, is_from_client) = (route.remote.ip(), route.remote.port() != 0);
            let remote = (route.local, 0).into();
            foreign(Foreign::new(
                local,
                remote,
                is_from_client,
                &mut packet.bytes,
            ));
        }
        true
    }

    pub(crate) fn send(&self, burst: &Transmit<'_>) {
        let (from, to) = (burst.source().ip(), burst.destination().ip());
        let Some(link) = self.links.iter().find(|link| link.address == from) else {
            return;
        };
        for index in 0..burst.segment_count() {
            let mut bytes = Vec::new();
            burst.write_segment(index, &mut bytes);
            link.network
                .lock()
                .send(from, to, Packet { bytes, route: None });
        }
    }

    pub(crate) fn send_foreign<'a>(&self, route: &Route, payloads: impl Iterator<Item = &'a [u8]>) {
        let Some(link) = self.links.iter().find(|link| link.address == route.local) else {
            return;
        };
        for payload in payloads {
            let packet = Packet {
                bytes: payload.to_vec(),
                route: Some(*route),
            };
            link.network
                .lock()
                .send(route.local, route.remote.ip(), packet);
        }
    }
}
