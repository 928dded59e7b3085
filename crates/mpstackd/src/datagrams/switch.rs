//! The near end: numbers the flows of all ways in, and leads their answers back.

use std::{
    collections::HashMap,
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, SetOnce, watch},
    time::timeout,
};

use super::{
    Batch, MAX_FLOWS, Meter, Screen,
    conduit::{Conduit, Opened},
    keep_sweeping, lock,
    message::{CLOSE, Kind, Message, Peer},
    meter::Counted,
    nat::Nat,
    table::Table,
    token_bucket::TokenBucket,
};
use crate::relay::Framing;

/// New flows a second from one inner host. Each is served ahead of bulk traffic, and costs the
/// server a socket.
const NEW_FLOWS: u32 = 500;
/// Inner hosts share this many budgets, so that forged addresses take no memory.
const BUDGETS: usize = 16;

/// How long a way in waits for the tunnel at its start.
const FIRST_ROUTE: Duration = Duration::from_secs(3);

/// A way in.
pub trait Way: Send + Sync {
    /// Passes on what `from` has sent to the flow of `inner`, at once or with the `batch`.
    fn answer(&self, inner: SocketAddr, from: SocketAddr, message: &Message<'_>, batch: &mut Batch);

    /// Whether it can pass on a message that is an ICMP error.
    fn takes_errors(&self) -> bool {
        false
    }
}

pub struct Switch {
    flows: Mutex<Flows>,
    exits: watch::Sender<Exits>,
    /// Set once any way in needs the tunnel to carry datagrams.
    wanted: SetOnce<()>,
    meter: Arc<Meter>,
}

#[derive(Clone, Default)]
struct Exits {
    tunnel: Option<Arc<Conduit>>,
    /// Present while no server answers, if `--when-down` says so.
    direct: Option<Arc<Nat>>,
    /// The server in use takes no datagrams.
    is_declined: bool,
}

struct Flows {
    /// By the way's address, the kind and the inner end.
    table: Table<(usize, Kind, SocketAddr), Arc<DatagramFlow>>,
    by_number: HashMap<u32, Weak<DatagramFlow>>,
    last_number: u32,
    budgets: Vec<TokenBucket>,
    hasher: RandomState,
}

struct DatagramFlow {
    number: u32,
    way: Weak<dyn Way>,
    kind: Kind,
    inner: SocketAddr,
    _counted: Counted,
}

impl Switch {
    pub fn new(meter: Arc<Meter>) -> Arc<Self> {
        let flows = Flows {
            table: Table::new(MAX_FLOWS),
            by_number: HashMap::new(),
            last_number: 0,
            budgets: vec![TokenBucket::new(NEW_FLOWS); BUDGETS],
            hasher: RandomState::new(),
        };
        Arc::new(Self {
            flows: flows.into(),
            exits: watch::Sender::default(),
            wanted: SetOnce::new(),
            meter,
        })
    }

    /// Has the tunnel carry datagrams from here on.
    pub fn demand(&self) {
        self.wanted.set(()).ok();
    }

    /// Waits until that is known, or should have been.
    pub async fn has_route(&self) -> bool {
        let is_open = |exits: &Exits| exits.tunnel.is_some() || exits.direct.is_some();
        let mut exits = self.exits.subscribe();
        let settled = exits.wait_for(|exits| is_open(exits) || exits.is_declined);
        matches!(timeout(FIRST_ROUTE, settled).await, Ok(Ok(exits)) if is_open(&exits))
    }

    pub async fn wanted(&self) {
        self.wanted.wait().await;
    }

    /// How datagrams travel, in a word, once any are wanted.
    pub fn state(&self) -> Option<&'static str> {
        self.wanted.get()?;
        let exits = self.exits.borrow();
        Some(match &exits.tunnel {
            _ if exits.direct.is_some() => "direct",
            Some(conduit) if conduit.is_on_udp() => "udp",
            Some(_) => "tcp",
            None if exits.is_declined => "declined",
            None => "down",
        })
    }

    pub fn is_on_udp(&self) -> bool {
        self.exits
            .borrow()
            .tunnel
            .as_ref()
            .is_some_and(|conduit| conduit.is_on_udp())
    }

    pub fn is_direct(&self) -> bool {
        self.exits.borrow().direct.is_some()
    }

    /// Sends what `inner` gave to `way`. Never waits.
    pub fn send(&self, way: &Arc<impl Way + 'static>, inner: SocketAddr, message: &Message<'_>) {
        let Some(number) = lock(&self.flows).number(way, inner, message, &self.meter) else {
            return self.meter.over_limit.add(1);
        };
        match &*self.exits.borrow() {
            Exits {
                direct: Some(nat), ..
            } => nat.send(number, message, &mut Batch::default()),
            Exits {
                tunnel: Some(conduit),
                ..
            } => conduit.send(number, message.encode()),
            Exits { .. } => self.meter.no_route.add(1),
        }
    }

    /// Returns whether anybody still has the flow.
    fn answer(&self, number: u32, message: &Message<'_>, batch: &mut Batch) -> bool {
        let flow = lock(&self.flows)
            .by_number
            .get(&number)
            .and_then(Weak::upgrade);
        let Some((way, flow)) = flow.and_then(|flow| Some((flow.way.upgrade()?, flow))) else {
            return false;
        };
        if let Peer::Address(from) = message.peer
            && message.kind == flow.kind
            && (message.note.is_none() || way.takes_errors())
        {
            way.answer(flow.inner, from, message, batch);
        }
        true
    }

    /// Carries datagrams for as long as the channel lasts.
    pub async fn carry(&self, opened: Opened<impl Framing>) -> io::Error {
        struct Disconnect<'a>(&'a watch::Sender<Exits>);
        impl Drop for Disconnect<'_> {
            fn drop(&mut self) {
                self.0.send_modify(|exits| exits.tunnel = None);
            }
        }

        let (conduit, _disconnect) = (&opened.conduit, Disconnect(&self.exits));
        self.exits
            .send_modify(|exits| exits.tunnel = Some(conduit.clone()));
        let deliver = |number, bytes: &[u8], batch: &mut Batch| {
            if Message::decode(bytes).is_some_and(|message| !self.answer(number, &message, batch)) {
                conduit.send(number, CLOSE.into());
            }
        };
        opened.run(deliver).await
    }

    /// For when the server may have restarted.
    pub fn probe(&self) {
        self.exits
            .borrow()
            .tunnel
            .iter()
            .for_each(|conduit| conduit.probe());
    }

    pub fn set_declined(&self, is_declined: bool) {
        self.exits
            .send_modify(|exits| exits.is_declined = is_declined);
    }

    /// With a screen, datagrams leave by sockets of this host instead of the tunnel.
    pub fn set_direct(self: &Arc<Self>, screen: Option<Screen>) {
        if screen.is_some() == self.is_direct() {
            return;
        }
        let switch = Arc::downgrade(self);
        let answer = move |number, message: Message<'_>| {
            switch
                .upgrade()
                .map(|switch| switch.answer(number, &message, &mut Batch::default()));
        };
        // Its flows are counted here already.
        let nat = screen.map(|screen| {
            Nat::new(
                screen,
                answer,
                Arc::new(Semaphore::new(MAX_FLOWS)),
                Arc::default(),
            )
        });
        self.exits
            .send_modify(|exits| exits.direct = nat.map(Arc::new));
    }

    /// Ends idle flows.
    pub async fn maintain(&self) -> Infallible {
        keep_sweeping(|| {
            lock(&self.flows).sweep();
            self.exits
                .borrow()
                .direct
                .iter()
                .for_each(|nat| nat.sweep());
        })
        .await
    }
}

impl Flows {
    fn number(
        &mut self,
        way: &Arc<impl Way + 'static>,
        inner: SocketAddr,
        message: &Message<'_>,
        meter: &Arc<Meter>,
    ) -> Option<u32> {
        let key = (Arc::as_ptr(way).addr(), message.kind, inner);
        if let Some(flow) = self.table.renew(&key, message.lifetime()) {
            return Some(flow.number);
        }
        let budget = self.hasher.hash_one(inner.ip()) as usize % BUDGETS;
        if !self.budgets[budget].spend(1) {
            return None;
        }
        self.last_number = self.last_number.wrapping_add(1);
        let (number, way) = (self.last_number, Arc::downgrade(way));
        let make = || {
            Some(Arc::new(DatagramFlow {
                number,
                way,
                kind: message.kind,
                inner,
                _counted: meter.count_flow(),
            }))
        };
        let flow = self.table.insert(key, message.lifetime(), make)?;
        self.by_number.insert(number, Arc::downgrade(flow));
        Some(number)
    }

    fn sweep(&mut self) {
        self.table.sweep();
        self.by_number.retain(|_, flow| flow.strong_count() > 0);
    }
}
