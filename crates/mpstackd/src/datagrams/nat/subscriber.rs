//! One client of the NAT: what it may send, and who may answer it.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{net::UdpSocket, time::Instant};

use super::{
    Mapping, Nat, Terms,
    names::Names,
    outside::{Outside, path_mtu},
};
use crate::{
    datagrams::{
        Batch, Opened, keep_sweeping,
        message::{
            CLOSE, Kind, Message, Note, OWN_NAME_SERVER, Peer, published_flow, published_port,
        },
        socket::Ends,
        token_bucket::Budgets,
    },
    fair::{Device, Owner},
    lock,
    log::warn_throttled,
    net::Destination,
    relay::Framing,
};

/// Bytes a second to one device from those that it has not sent to: enough to be called, and too
/// little to fill a link or spend a data plan quickly.
const STRANGERS_RATE: u32 = 64_000;
/// What a packet costs on the links beside its payload.
const PACKET_OVERHEAD: usize = 80;
/// Every path carries a packet of this size (RFC 791).
const MIN_MTU: usize = 576;
const MTU_KNOWN_FOR: Duration = Duration::from_secs(1);

type Answer = Arc<dyn Fn(u32, Message<'_>) + Send + Sync>;

pub struct Subscriber {
    this: Weak<Self>,
    nat: Arc<Nat>,
    number: u64,
    owner: Owner,
    terms: Arc<dyn Terms>,
    answer: Mutex<Option<Answer>>,
    /// The addresses by which the client knows this host.
    aliases: Mutex<Vec<IpAddr>>,
    published: Mutex<HashMap<u16, Weak<Mapping>>>,
    names: Names,
    strangers: Mutex<Budgets>,
}

impl Subscriber {
    pub(super) fn new(
        nat: Arc<Nat>,
        number: u64,
        owner: Owner,
        terms: Arc<dyn Terms>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            names: Names::new(nat.lookups.clone()),
            nat,
            number,
            owner,
            terms,
            answer: Mutex::default(),
            aliases: Mutex::default(),
            published: Mutex::default(),
            strangers: Budgets::new(STRANGERS_RATE).into(),
        })
    }

    /// Says where its flows' answers go from now on.
    pub fn answer_by(&self, answer: impl Fn(u32, Message<'_>) + Send + Sync + 'static) {
        *lock(&self.answer) = Some(Arc::new(answer));
    }

    /// Sends a client's datagrams into the world for as long as its channel lasts.
    pub async fn serve(&self, opened: Opened<impl Framing>, aliases: Vec<IpAddr>) -> io::Error {
        let datagram_tunnel = Arc::downgrade(&opened.datagram_tunnel);
        *lock(&self.aliases) = aliases;
        self.answer_by(move |flow, message| {
            if let Some(datagram_tunnel) = datagram_tunnel.upgrade() {
                datagram_tunnel.send(message.device, flow, message.encode());
            }
        });
        let deliver = |flow, bytes: &[u8], batch: &mut Batch| match Message::decode(bytes) {
            Some(message) => self.send(flow, &message, batch),
            None if bytes == CLOSE => self.nat.close((self.number, flow)),
            None => {}
        };
        tokio::select! {
            error = opened.run(deliver) => error,
            never = keep_sweeping(|| self.sweep()) => match never {},
        }
    }

    /// Passes on whatever arrives at the socket, and sends the port's own flows by it.
    pub async fn publish(&self, socket: UdpSocket) -> io::Error {
        let outside = match Outside::on_port(socket) {
            Ok(outside) => outside,
            Err(error) => return error,
        };
        let mapping = self.nat.map(self.this.clone(), self.owner, None, outside);
        let by_port = mapping
            .outside
            .port
            .map(|port| (port, Arc::downgrade(&mapping)));
        lock(&self.published).extend(by_port);
        match mapping.read().await {}
    }

    pub fn sweep(&self) {
        self.names.sweep();
        lock(&self.strangers).sweep();
    }

    pub fn send(&self, flow: u32, message: &Message<'_>, batch: &mut Batch) {
        let to = match &message.peer {
            Peer::Address(to) => *to,
            Peer::Name(name) => match self.names.known(name) {
                Some(Some(to)) => to,
                Some(None) => return self.nat.meter.refused.add(1),
                None => return self.send_after_lookup(flow, name, message),
            },
        };
        let is_for_this_host = lock(&self.aliases).contains(&to.ip());
        if is_for_this_host && self.hairpin(flow, to, message) {
            return;
        }
        // A standard query (RFC 1035 4.1.1), and not an update that a local sender would be trusted with.
        let is_query = matches!(message.payload, [_, _, ..8, ..]);
        if to == OWN_NAME_SERVER && is_query && message.kind != Kind::Ping {
            self.transmit(flow, self.nat.name_server(), message, batch);
        } else if self.terms.permits(to.ip()) || self.is_visitor(flow, to) {
            self.transmit(flow, to, message, batch);
        } else if is_for_this_host {
            self.nat.meter.refused.add(1);
            self.reply(flow, message.answered_by(Note::Returned));
        } else {
            warn_throttled!(
                "refused a datagram for {to}: it is private or our own, and no --allow covers it"
            );
            self.nat.meter.refused.add(1);
        }
    }

    fn send_after_lookup(&self, flow: u32, name: &Destination, message: &Message<'_>) {
        let owner = self.owner.device(message.device);
        let Some(lookup) = self.names.look_up(owner, name.clone(), self.terms.clone()) else {
            return self.nat.meter.over_limit.add(1);
        };
        let (this, bytes) = (self.this.clone(), message.encode());
        tokio::spawn(async move {
            match (lookup.await, this.upgrade(), Message::decode(&bytes)) {
                (Some(to), Some(this), Some(message)) => {
                    let peer = Peer::Address(to);
                    this.send(flow, &Message { peer, ..message }, &mut Batch::default());
                }
                (_, this, _) => this.iter().for_each(|this| this.nat.meter.refused.add(1)),
            }
        });
    }

    /// Whether `peer` has written to the flow's published port, and so may be answered wherever it is.
    fn is_visitor(&self, flow: u32, peer: SocketAddr) -> bool {
        let mapping = published_port(flow).and_then(|port| self.published(port));
        mapping.is_some_and(|mapping| self.nat.contact(&mapping, peer, Duration::ZERO).is_some())
    }

    fn published(&self, port: u16) -> Option<Arc<Mapping>> {
        lock(&self.published).get(&port)?.upgrade()
    }

    fn transmit(&self, flow: u32, peer: SocketAddr, message: &Message<'_>, batch: &mut Batch) {
        let Some(mapping) = self.mapping(flow, message, peer.ip()) else {
            return;
        };
        let size = message.payload.len() + if peer.is_ipv4() { 20 + 8 } else { 40 + 8 };
        let may_be_too_big = message.dont_fragment && size > MIN_MTU;
        let contact = self
            .nat
            .meet(&mapping, peer, message.lifetime(), |contact| {
                contact.is_name_server = message.peer == Peer::Address(OWN_NAME_SERVER);
                if may_be_too_big
                    && contact
                        .mtu
                        .is_none_or(|(_, at)| at.elapsed() > MTU_KNOWN_FOR)
                {
                    let mtu = path_mtu(peer.ip(), &*self.terms).unwrap_or(u16::MAX);
                    contact.mtu = Some((mtu, Instant::now()));
                }
                *contact
            });
        // A ping's payload begins with its sequence number, which is part of those 8 bytes.
        let size = size - if message.kind == Kind::Ping { 2 } else { 0 };
        if let Some((mtu, _)) = contact
            .mtu
            .filter(|&(mtu, _)| may_be_too_big && size > mtu.into())
        {
            return self.reply(flow, message.answered_by(Note::TooBig(mtu)));
        }
        let hop_limit = match message.note {
            Some(Note::HopLimit(hops)) => Some(hops),
            _ => None,
        };
        let ends = Ends {
            peer,
            local: contact.local,
        };
        mapping
            .outside
            .send(ends, message.payload, hop_limit, batch);
    }

    /// Passes a datagram for another outside port of this host straight to its flow, as if from the
    /// sender's outside port (RFC 4787 REQ-9). Returns whether there is such a port.
    fn hairpin(&self, flow: u32, to: SocketAddr, message: &Message<'_>) -> bool {
        let target = self
            .nat
            .at_port(to.port())
            .filter(|_| message.kind != Kind::Ping);
        let Some((other, target)) = target.and_then(|it| Some((it.subscriber.upgrade()?, it)))
        else {
            return false;
        };
        let is_own = other.number == self.number;
        // The host's firewall decides who else reaches a published port.
        if target.flow.is_none() && !is_own {
            return false;
        }
        let Some(source) = self.mapping(flow, message, to.ip()) else {
            return true;
        };
        self.nat.meet(&source, to, message.lifetime(), |_| {});
        // The sender's own word for this host's address could be any.
        let alias = lock(&other.aliases)
            .iter()
            .copied()
            .find(|ip| ip.is_ipv4() == to.is_ipv4());
        if let Some(from) = alias.zip(source.outside.port).map(SocketAddr::from) {
            if is_own {
                self.nat.meet(&target, from, message.lifetime(), |_| {});
            }
            other.take(&target, from.into(), message.payload, None);
        }
        true
    }

    fn mapping(&self, flow: u32, message: &Message<'_>, to: IpAddr) -> Option<Arc<Mapping>> {
        if let Some(port) = published_port(flow) {
            return self.published(port);
        }
        let key = (self.number, flow);
        let mapping = self.nat.renew(key, message).or_else(|| {
            let outside = match message.kind {
                Kind::Ping => Outside::for_ping(to, &*self.terms),
                _ => Outside::for_udp(&*self.terms),
            };
            let outside = outside.inspect_err(|error| {
                warn_throttled!("cannot open a socket for a datagram: {error}");
                self.nat.meter.over_limit.add(1);
            });
            let owner = self.owner.device(message.device);
            let mapping = self
                .nat
                .map(self.this.clone(), owner, Some(flow), outside.ok()?);
            self.nat
                .lend(key, message, mapping.clone(), self.terms.clone());
            Some(mapping)
        })?;
        mapping.device.store(message.device.0, Relaxed);
        mapping.is_open.store(message.kind == Kind::Open, Relaxed);
        Some(mapping)
    }

    /// Something has arrived for a mapping. As behind Linux's own NAT, only an address and port that the
    /// flow has written to may answer it, unless it is open or published.
    pub(super) fn take(&self, mapping: &Mapping, from: Ends, payload: &[u8], error: Option<Note>) {
        let kind = mapping.outside.port.map_or(Kind::Ping, |_| Kind::Udp);
        let mut message = Message {
            note: error,
            device: Device(mapping.device.load(Relaxed)),
            ..Message::new(kind, Peer::Address(from.peer), payload)
        };
        let (meter, lifetime) = (&self.nat.meter, message.lifetime());
        if mapping.flow.is_none() && error.is_none() {
            self.nat.meet(mapping, from.peer, lifetime, |contact| {
                contact.local = from.local
            });
        }
        let contact = self.nat.contact(mapping, from.peer, lifetime);
        match contact {
            Some(contact) if contact.is_name_server => {
                message.peer = Peer::Address(OWN_NAME_SERVER)
            }
            Some(_) => {}
            None if error.is_none() && mapping.is_open() && self.may_call(from.peer.ip()) => {
                message.kind = Kind::Open;
            }
            None => return meter.refused.add(1),
        }
        // Anybody can forge an error.
        let cost = payload.len() + PACKET_OVERHEAD;
        if (error.is_some() || contact.is_none())
            && !lock(&self.strangers).spend(mapping.owner, cost)
        {
            return meter.over_limit.add(1);
        }
        let of_port = || published_flow(mapping.outside.port.unwrap_or(0), from.peer);
        self.reply(mapping.flow.unwrap_or_else(of_port), message);
    }

    fn may_call(&self, ip: IpAddr) -> bool {
        self.terms.permits(ip) || lock(&self.aliases).contains(&ip)
    }

    fn reply(&self, flow: u32, message: Message<'_>) {
        let answer = lock(&self.answer).clone();
        if let Some(answer) = answer {
            answer(flow, message);
        }
    }
}

#[cfg(test)]
mod tests {
    use mpstack::IcmpError;

    use super::*;
    use crate::fair::Gate;

    /// Only the ports from 60,000 on are not reserved.
    struct OnLoopback;

    impl Terms for OnLoopback {
        fn permits(&self, ip: IpAddr) -> bool {
            ip != IpAddr::from([127, 0, 0, 9])
        }

        fn is_reserved(&self, port: u16) -> bool {
            port < 60_000
        }
    }

    /// A subscriber, and the kinds of what it has passed on.
    fn subscriber(nat: &Arc<Nat>, name: &str) -> (Arc<Subscriber>, Arc<Mutex<Vec<Kind>>>) {
        let (subscriber, passed) = (
            nat.subscribe(Owner::client(name, 0), OnLoopback),
            Arc::<Mutex<Vec<_>>>::default(),
        );
        let log = passed.clone();
        subscriber.answer_by(move |_, message| lock(&log).push(message.kind));
        (subscriber, passed)
    }

    fn write(subscriber: &Subscriber, flow: u32, kind: Kind, to: SocketAddr) -> Arc<Mapping> {
        let message = Message {
            device: Device(flow as u16),
            ..Message::new(kind, Peer::Address(to), b"")
        };
        subscriber.send(flow, &message, &mut Batch::default());
        subscriber
            .nat
            .renew((subscriber.number, flow), &message)
            .unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn strangers_reach_only_an_open_flow_and_share_its_devices_small_budget_with_errors() {
        let nat = Nat::new(10, Arc::default(), Gate::new(1));
        let (subscriber, passed) = subscriber(&nat, "north");
        let peer = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let known = peer.local_addr().unwrap();
        let [usual, open, other] = [(1, Kind::Udp), (2, Kind::Open), (3, Kind::Open)]
            .map(|(flow, kind)| write(&subscriber, flow, kind, known));
        let passes = |mapping: &Mapping, from: SocketAddr, error| {
            (0..1000).for_each(|_| subscriber.take(mapping, from.into(), &[0; 920], error));
            std::mem::take(&mut *lock(&passed)).len()
        };
        let error = IcmpError::new(known.ip(), 3, 3).map(Note::Error);
        let [stranger, forbidden] = [[127, 0, 0, 1], [127, 0, 0, 9]].map(|ip| (ip, 9).into());

        assert_eq!(passes(&usual, stranger, None), 0);
        assert_eq!(passes(&usual, known, None), 1000);
        assert_eq!(passes(&open, forbidden, None), 0);
        assert_eq!(passes(&open, stranger, error), 0);
        assert_eq!(passes(&open, stranger, None), 64);
        assert_eq!(passes(&open, known, error), 0);
        assert_eq!(passes(&other, stranger, None), 64);
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!(passes(&open, known, error), 64);
        assert!(
            [usual, open, other]
                .iter()
                .all(|it| it.outside.port >= Some(60_000))
        );
    }

    #[tokio::test]
    async fn another_household_gets_through_only_once_both_have_written() {
        let nat = Nat::new(10, Arc::default(), Gate::new(1));
        let [(north, _), (south, to_south)] = ["north", "south"].map(|name| subscriber(&nat, name));
        let (alias, peer) = (
            IpAddr::from([127, 0, 0, 9]),
            std::net::UdpSocket::bind("127.0.0.1:0").unwrap(),
        );
        let [at_north, at_south] = [&north, &south].map(|it| {
            *lock(&it.aliases) = vec![alias];
            let mapping = write(it, 1, Kind::Udp, peer.local_addr().unwrap());
            SocketAddr::new(alias, mapping.outside.port.unwrap())
        });
        write(&north, 1, Kind::Udp, at_south);
        assert_eq!(*lock(&to_south), []);
        write(&south, 1, Kind::Udp, at_north);
        write(&north, 1, Kind::Udp, at_south);
        assert_eq!(*lock(&to_south), [Kind::Udp]);
    }
}
