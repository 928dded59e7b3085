//! Where flows leave for the world: each by a socket of its own, whatever the destination (RFC 4787
//! REQ-1). The tables here are shared by all subscribers, each of which is one client.

mod names;
mod outside;
mod subscriber;

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU16, Ordering::Relaxed},
    },
    time::Duration,
};

use socket2::Socket;
use tokio::{
    task::AbortHandle,
    time::{Instant, sleep},
};

use super::{
    Meter, lock,
    message::{DNS_PORT, Kind, Message},
    meter::Counted,
};
use crate::{
    fair::{Gate, Owner, Table},
    net,
};
use outside::Outside;
pub use outside::can_ping;
pub use subscriber::Subscriber;

/// A raw socket reads every ICMP message of the host, so there must be few.
const MAX_PINGS: usize = 256;
/// The pairs of a flow and a peer. One BitTorrent client has thousands.
const MAX_CONTACTS: usize = 65_536;

/// What one subscriber may do.
pub trait Terms: Send + Sync {
    /// Whether the guard lets an address be sent to, and call.
    fn permits(&self, ip: IpAddr) -> bool;

    fn max_flows(&self) -> usize {
        usize::MAX
    }

    /// Whether any key may publish this port.
    fn is_reserved(&self, _port: u16) -> bool {
        false
    }

    /// Whether the subscriber's own key may.
    fn is_own(&self, _port: u16) -> bool {
        false
    }

    /// Readies each outside socket before it is bound.
    fn prepare(&self, _: &Socket) -> io::Result<()> {
        Ok(())
    }
}

pub struct Nat {
    tables: Mutex<Tables>,
    meter: Arc<Meter>,
    lookups: Gate,
}

/// A subscriber's number, and that of its flow.
type FlowKey = (u64, u32);

struct Tables {
    /// UDP, then ping.
    flows: [Table<FlowKey, Lent>; 2],
    by_port: HashMap<u16, Weak<Mapping>>,
    /// Who may answer, by the mapping's number.
    contacts: Table<(u64, SocketAddr), Contact>,
    name_server: Option<SocketAddr>,
    last_number: u64,
}

/// An outside port and whose it is.
struct Mapping {
    number: u64,
    outside: Outside,
    subscriber: Weak<Subscriber>,
    owner: Owner,
    /// `None` for a published port.
    flow: Option<u32>,
    is_open: AtomicBool,
    /// The tag of its device, for whose share the answers wait.
    device: AtomicU16,
}

/// A mapping that lasts as long as its flow.
struct Lent {
    mapping: Arc<Mapping>,
    terms: Arc<dyn Terms>,
    reader: AbortHandle,
    _counted: Counted,
}

/// What a mapping knows of one peer.
#[derive(Clone, Copy, Default)]
struct Contact {
    /// Which of this host's addresses the peer has used.
    local: Option<IpAddr>,
    /// The flow knows it as `OWN_NAME_SERVER`.
    is_name_server: bool,
    mtu: Option<(u16, Instant)>,
}

impl Nat {
    /// `capacity` counts the UDP flows.
    pub fn new(capacity: usize, meter: Arc<Meter>, lookups: Gate) -> Arc<Self> {
        let tables = Mutex::new(Tables {
            flows: [capacity, MAX_PINGS].map(Table::new),
            by_port: HashMap::new(),
            contacts: Table::new(MAX_CONTACTS),
            name_server: None,
            last_number: 0,
        });
        Arc::new(Self {
            tables,
            meter,
            lookups,
        })
    }

    pub fn subscribe(
        self: &Arc<Self>,
        owner: Owner,
        terms: impl Terms + 'static,
    ) -> Arc<Subscriber> {
        Subscriber::new(self.clone(), self.next_number(), owner, Arc::new(terms))
    }

    pub fn set_capacity(&self, capacity: usize) {
        lock(&self.tables).flows[0].set_capacity(capacity);
    }

    /// Ends the flows that are idle, those of subscribers that have gone, and those on a port that
    /// another key may now publish.
    pub fn sweep(&self) {
        let tables = &mut *lock(&self.tables);
        let is_wanted = |_: &FlowKey, Lent { mapping, terms, .. }: &Lent| {
            let is_anothers = |port| terms.is_reserved(port) && !terms.is_own(port);
            mapping.subscriber.strong_count() > 0 && !mapping.outside.port.is_some_and(is_anothers)
        };
        tables
            .flows
            .iter_mut()
            .for_each(|flows| flows.sweep(is_wanted));
        tables.contacts.sweep(|_, _| true);
        tables
            .by_port
            .retain(|_, mapping| mapping.strong_count() > 0);
        tables.name_server = None;
    }

    /// Ends the flow that has this outside port, if there is one, and waits until the port is free.
    pub async fn vacate(&self, port: u16) {
        let Some(mapping) = self.at_port(port).filter(|it| it.flow.is_some()) else {
            return;
        };
        lock(&self.tables).flows[0].sweep(|_, lent| lent.mapping.number != mapping.number);
        while Arc::strong_count(&mapping) > 1 {
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn next_number(&self) -> u64 {
        let mut tables = lock(&self.tables);
        tables.last_number += 1;
        tables.last_number
    }

    fn at_port(&self, port: u16) -> Option<Arc<Mapping>> {
        lock(&self.tables).by_port.get(&port)?.upgrade()
    }

    fn name_server(&self) -> SocketAddr {
        let read = || (net::own_name_server(), DNS_PORT).into();
        *lock(&self.tables).name_server.get_or_insert_with(read)
    }

    fn map(
        &self,
        subscriber: Weak<Subscriber>,
        owner: Owner,
        flow: Option<u32>,
        outside: Outside,
    ) -> Arc<Mapping> {
        let mapping = Arc::new(Mapping {
            number: self.next_number(),
            outside,
            subscriber,
            owner,
            flow,
            is_open: false.into(),
            device: 0.into(),
        });
        let by_port = mapping
            .outside
            .port
            .map(|port| (port, Arc::downgrade(&mapping)));
        lock(&self.tables).by_port.extend(by_port);
        mapping
    }

    /// The mapping of the message's flow, which it keeps alive.
    fn renew(&self, key: FlowKey, message: &Message<'_>) -> Option<Arc<Mapping>> {
        let flows = &mut lock(&self.tables).flows[usize::from(message.kind == Kind::Ping)];
        Some(flows.renew(&key, message.lifetime())?.mapping.clone())
    }

    fn lend(
        &self,
        key: FlowKey,
        first: &Message<'_>,
        mapping: Arc<Mapping>,
        terms: Arc<dyn Terms>,
    ) {
        let (owner, limit) = (mapping.owner, terms.max_flows());
        let lent = Lent {
            reader: tokio::spawn(mapping.clone().read()).abort_handle(),
            mapping,
            terms,
            _counted: self.meter.count_flow(),
        };
        let flows = &mut lock(&self.tables).flows[usize::from(first.kind == Kind::Ping)];
        flows.insert_within(limit, owner, key, first.lifetime(), lent);
    }

    fn close(&self, key: FlowKey) {
        let flows = &mut lock(&self.tables).flows;
        flows.iter_mut().for_each(|flows| drop(flows.remove(&key)));
    }

    /// What is known of the peer, if it may answer. That then holds for `lifetime` more.
    fn contact(&self, mapping: &Mapping, peer: SocketAddr, lifetime: Duration) -> Option<Contact> {
        let contacts = &mut lock(&self.tables).contacts;
        contacts.renew(&(mapping.number, peer), lifetime).copied()
    }

    /// Lets the peer answer for `lifetime`.
    fn meet<T>(
        &self,
        mapping: &Mapping,
        peer: SocketAddr,
        lifetime: Duration,
        learn: impl FnOnce(&mut Contact) -> T,
    ) -> T {
        let (contacts, key) = (&mut lock(&self.tables).contacts, (mapping.number, peer));
        if let Some(contact) = contacts.renew(&key, lifetime) {
            return learn(contact);
        }
        let owner = match mapping.flow {
            Some(_) => mapping.owner,
            None => mapping.owner.visitor(peer.ip()),
        };
        learn(contacts.insert(owner, key, lifetime, Contact::default()))
    }
}

impl Mapping {
    async fn read(self: Arc<Self>) -> std::convert::Infallible {
        let take = |from, payload: &[u8], error| {
            if let Some(subscriber) = self.subscriber.upgrade() {
                subscriber.take(&self, from, payload, error);
            }
        };
        self.outside.for_each(take).await
    }

    fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
