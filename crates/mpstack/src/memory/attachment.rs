//! A stack's end of its in-memory links.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use mpstack_core::{Checksum, Transmit};
use tokio::time::{Instant, Sleep};

use super::Link;
use crate::lock;
use crate::wire::Budget;

pub(crate) struct Attachment {
    links: Vec<Link>,
    inbox: Arc<Inbox>,
    next_arrival: Pin<Box<Sleep>>,
}

/// Packets on their way to one host.
#[derive(Debug, Default)]
pub(super) struct Inbox(Mutex<Arrivals>);

#[derive(Debug, Default)]
struct Arrivals {
    /// By time of arrival, then by order of sending.
    packets: BTreeMap<(Instant, u64), Vec<u8>>,
    count: u64,
    driver: Option<Waker>,
}

impl Inbox {
    pub(super) fn put(&self, arrival: Instant, packet: Vec<u8>) {
        let mut arrivals = lock(&self.0);
        arrivals.count += 1;
        let key = (arrival, arrivals.count);
        arrivals.packets.insert(key, packet);
        arrivals.driver.take().into_iter().for_each(Waker::wake);
    }
}

impl Attachment {
    pub(crate) fn new(links: &[Link]) -> io::Result<Self> {
        let inbox = Arc::new(Inbox::default());
        for link in links {
            link.change(|conditions| {
                if conditions.host.strong_count() > 0 {
                    let message = format!("a stack already has the address {}", link.address);
                    return Err(io::Error::new(io::ErrorKind::AddrInUse, message));
                }
                conditions.host = Arc::downgrade(&inbox);
                Ok(())
            })?;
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
    ) -> bool {
        let mut arrivals = lock(&self.inbox.0);
        arrivals.driver = Some(cx.waker().clone());
        let (now, mut budget) = (Instant::now(), Budget::default());
        while budget.remains() {
            let Some(first) = arrivals.packets.first_entry() else {
                return false;
            };
            let (arrival, _) = *first.key();
            if arrival > now {
                self.next_arrival.as_mut().reset(arrival);
                return self.next_arrival.as_mut().poll(cx).is_ready();
            }
            let packet = first.remove();
            budget.spend(packet.len());
            deliver(&packet, Checksum::Trusted);
        }
        true
    }

    pub(crate) fn send(&self, burst: &Transmit<'_>) {
        let (from, to) = (burst.source().ip(), burst.destination().ip());
        let Some(link) = self.links.iter().find(|link| link.address == from) else {
            return;
        };
        for index in 0..burst.segment_count() {
            let mut packet = Vec::new();
            burst.write_segment(index, &mut packet);
            link.network.carry(from, to, packet);
        }
    }
}
