//! Datagram flows outside the tunnel, each over a link that works.
//!
//! A flow's first datagram is repeated over one link after another, as a SYN would be. The flow then
//! keeps to the link that has brought its first answer.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use socket2::Socket;
use tokio::time::{Instant, sleep};

use super::{
    Batch, MAX_FLOWS, Nat, Subscriber, Terms,
    flows::{Flow, Race},
    message::{Message, Note, Peer},
};
use crate::{
    fair::Owner,
    lock,
    net::{Guard, HEAD_START, Route},
    shared::Shared,
};

/// Stands for a name's address while a route is chosen (RFC 5737).
const ANYWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));
/// A flow that has had an answer this lately keeps its link, whatever others have found of that.
const ALIVE_FOR: Duration = Duration::from_secs(1);

type Answer = Arc<dyn Fn(Option<&str>, u32, Message<'_>) + Send + Sync>;

/// This host's own sockets.
pub struct Direct {
    shared: Arc<Shared>,
    nat: Arc<Nat>,
    /// By the interface that their sockets are bound to.
    subscribers: Mutex<HashMap<Option<String>, Arc<Subscriber>>>,
    answer: Answer,
}

struct OverLink {
    guard: Guard,
    interface: Option<String>,
}

impl Terms for OverLink {
    fn permits(&self, ip: IpAddr) -> bool {
        self.guard.permits(ip)
    }

    fn prepare(&self, socket: &Socket) -> io::Result<()> {
        crate::os::exempt(socket, self.interface.as_deref())
    }
}

impl Direct {
    /// `answer` gets what comes back, with the interface that its socket is bound to.
    pub fn new(
        shared: Arc<Shared>,
        answer: impl Fn(Option<&str>, u32, Message<'_>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            // The switch counts the flows already.
            nat: Nat::new(2 * MAX_FLOWS, Arc::default(), shared.lookups.clone()),
            subscribers: Mutex::default(),
            answer: Arc::new(answer),
            shared,
        })
    }

    pub fn sweep(&self) {
        self.nat.sweep();
        lock(&self.subscribers).values().for_each(|it| it.sweep());
    }

    pub fn send(self: &Arc<Self>, flow: &Arc<Flow>, message: &Message<'_>) {
        let to = match message.peer {
            Peer::Address(to) => to.ip(),
            Peer::Name(_) => ANYWHERE,
        };
        let (links, mut state) = (&self.shared.links, lock(&flow.state));
        let holds = |race: &Race| {
            let is_alive = race.answered_at.is_some_and(|at| at.elapsed() < ALIVE_FOR);
            race.is_ipv4 == to.is_ipv4() && (is_alive || links.works(&race.routes[0]))
        };
        let route = match state.race.as_ref().filter(|race| holds(race)) {
            Some(race) => race.routes[0].clone(),
            None => {
                let (routes, is_ipv4) = (links.routes(to), to.is_ipv4());
                let first = routes[0].clone();
                let is_same = |old: &Race| old.routes[0].interface() == first.interface();
                // While no link is known to work, the same choice comes up again and again.
                if !(state.race.as_ref()).is_some_and(|old| old.is_ipv4 == is_ipv4 && is_same(old))
                {
                    let repeats = self.clone().repeat(Arc::downgrade(flow), message.encode());
                    (routes.len() > 1).then(|| tokio::spawn(repeats));
                    state.race = Some(Race {
                        routes,
                        is_ipv4,
                        answered_at: None,
                    });
                }
                first
            }
        };
        drop(state);
        self.send_by(&route, flow.number, message);
    }

    async fn repeat(self: Arc<Self>, flow: Weak<Flow>, first: bytes::Bytes) -> Option<()> {
        let first = Message::decode(&first)?;
        // A traceroute asks about one way.
        for place in (1..).take_while(|_| !matches!(first.note, Some(Note::HopLimit(_)))) {
            sleep(HEAD_START).await;
            let flow = flow.upgrade()?;
            let route = lock(&flow.state).race.as_ref()?.routes.get(place)?.clone();
            self.send_by(&route, flow.number, &first);
        }
        None
    }

    /// Returns whether an answer that has come by `interface` is for the flow.
    pub fn settle(&self, flow: &Flow, interface: Option<&str>, answer: &Message<'_>) -> bool {
        let mut state = lock(&flow.state);
        let Some(Race {
            routes,
            answered_at,
            ..
        }) = &mut state.race
        else {
            return false;
        };
        let Some(place) = routes.iter().position(|it| it.interface() == interface) else {
            return false;
        };
        if answer.note.is_some() {
            return place == 0;
        }
        if answered_at.replace(Instant::now()).is_none() {
            self.shared.links.note_race(routes, place);
            routes.swap(0, place);
            routes.truncate(1);
        }
        true
    }

    fn send_by(&self, route: &Route, number: u32, message: &Message<'_>) {
        let subscribe = |interface: &Option<String>| {
            let terms = OverLink {
                guard: Guard::of_own_addresses(),
                interface: interface.clone(),
            };
            let subscriber = self.nat.subscribe(Owner::default(), terms);
            let (answer, interface) = (self.answer.clone(), interface.clone());
            subscriber.answer_by(move |number, it| answer(interface.as_deref(), number, it));
            subscriber
        };
        let interface = route.interface().map(String::from);
        let subscriber = (lock(&self.subscribers).entry(interface))
            .or_insert_with_key(subscribe)
            .clone();
        subscriber.send(number, message, &mut Batch::default());
    }
}
