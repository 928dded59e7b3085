//! Which link a flow takes outside the tunnel.
//!
//! The stack knows a dead link only while a server answers over another. So each such flow also
//! races the links, and those that it outruns are passed over for a while.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    sync::Mutex,
    time::Duration,
};

use mpstack::{Stack, UplinkState, UplinkStatus};
use socket2::SockRef;
use tokio::{
    net::TcpStream,
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

use super::dial;
use crate::{
    lock,
    os::{self, UplinkRoute},
};

/// One lost packet can lose a race too, so this is short.
const PASSED_OVER_FOR: Duration = Duration::from_secs(10);

pub struct Links {
    stack: Stack,
    known: watch::Sender<Vec<Link>>,
    /// Until when each loser of a race is passed over.
    losers: Mutex<HashMap<String, Instant>>,
    has_loser: Notify,
    /// When each link last won one.
    wins: Mutex<HashMap<String, Instant>>,
}

#[derive(Clone, PartialEq)]
pub struct Link {
    pub name: String,
    pub works: bool,
    is_backup: bool,
}

/// A way out for a kernel socket.
#[derive(Clone, Default)]
pub struct Route(Option<UplinkRoute>);

impl Route {
    /// The interface to bind to. Without one the socket follows the host's routes.
    pub fn interface(&self) -> Option<&str> {
        let bound = self.0.as_ref().filter(|route| !route.is_ordinary);
        bound.map(|route| &*route.uplink)
    }

    pub fn uplink(&self) -> Option<&str> {
        self.0.as_ref().map(|route| &*route.uplink)
    }

    pub fn gateway(&self) -> Option<IpAddr> {
        self.0.as_ref()?.gateway
    }

    /// Whether the destination is in the uplink's own network, as its modem is.
    pub fn is_specific(&self) -> bool {
        self.0.as_ref().is_some_and(|route| route.is_specific)
    }
}

impl Links {
    pub fn new(stack: Stack) -> Self {
        let links = Self {
            stack,
            known: watch::Sender::default(),
            losers: Mutex::default(),
            has_loser: Notify::new(),
            wins: Mutex::default(),
        };
        links.review();
        links
    }

    pub fn watch(&self) -> watch::Receiver<Vec<Link>> {
        self.known.subscribe()
    }

    /// Keeps what is known up to date.
    pub async fn maintain(&self) -> Infallible {
        let mut uplinks = self.stack.watch_uplinks();
        loop {
            let next_pardon = lock(&self.losers).values().copied().min();
            tokio::select! {
                _ = uplinks.changed() => {}
                () = self.has_loser.notified() => {}
                () = sleep_until(next_pardon.unwrap_or_else(Instant::now)), if next_pardon.is_some() => {}
            }
            self.review();
        }
    }

    fn review(&self) {
        use UplinkState::*;
        let is_heard = |it: &UplinkStatus| {
            matches!(
                it.state,
                Up | Backup | StripsMptcp | OverLimit | WrongFamily
            )
        };
        let (uplinks, mut losers) = (self.stack.uplinks(), lock(&self.losers));
        losers.retain(|_, until| *until > Instant::now());
        // If nothing answers over any link, the server is more likely at fault.
        let blames_server = !uplinks.iter().any(is_heard);
        let link = |it: &UplinkStatus| Link {
            name: it.name.clone(),
            works: (is_heard(it) || (blames_server && it.state != Down))
                && !losers.contains_key(&it.name),
            is_backup: it.backup,
        };
        let new = Vec::from_iter(uplinks.iter().map(link));
        (self.known).send_if_modified(|old| std::mem::replace(old, new) != *old);
    }

    pub fn works(&self, route: &Route) -> bool {
        let is_broken = |link: &Link| Some(&*link.name) == route.uplink() && !link.works;
        !self.known.borrow().iter().any(is_broken)
    }

    /// The host's own route to `to`, and the other uplinks with its family, the best first. There are
    /// none of those unless the host's route leads over an uplink.
    pub fn around(&self, to: IpAddr) -> (Route, Vec<Route>) {
        let all = os::routes_to(&self.stack, to).into_iter();
        let (mut ordinary, others): (Vec<_>, Vec<_>) = all.partition(|it| it.is_ordinary);
        let Some(ordinary) = ordinary.pop() else {
            return Default::default();
        };
        let mut others = Vec::from_iter(others.into_iter().map(Some).map(Route));
        self.sort(&mut others);
        (Route(Some(ordinary)), others)
    }

    /// The routes to try for `to`, in that order. There is at least one.
    pub fn routes(&self, to: IpAddr) -> Vec<Route> {
        let (ordinary, mut routes) = self.around(to);
        if ordinary.is_specific() {
            routes.clear();
        }
        routes.insert(0, ordinary);
        self.sort(&mut routes);
        routes
    }

    fn sort(&self, routes: &mut [Route]) {
        let known = self.known.borrow();
        routes.sort_by_key(|route| {
            let link = known.iter().find(|it| Some(&*it.name) == route.uplink());
            link.map(|link| (!link.works, link.is_backup && route.interface().is_some()))
        });
    }

    /// Passes over the routes that had a head start on the `winner`, unless they have won another
    /// race meanwhile.
    pub fn note_race(&self, routes: &[Route], winner: usize) {
        let (mut wins, now) = (lock(&self.wins), Instant::now());
        wins.retain(|_, at| now < *at + dial::HEAD_START);
        let outrun = routes[..winner].iter().filter_map(Route::uplink);
        for name in outrun.filter(|&name| !wins.contains_key(name)) {
            lock(&self.losers).insert(name.into(), now + PASSED_OVER_FOR);
            self.has_loser.notify_one();
        }
        wins.extend(routes[winner].uplink().map(|name| (name.into(), now)));
    }

    /// A kernel connection that the transparent modes leave alone.
    pub async fn connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let routes = self.routes(to.ip());
        let attempt = |place: usize| {
            let interface = routes[place].interface();
            async move {
                let socket = dial::socket_for(to)?;
                os::exempt(&SockRef::from(&socket), interface)?;
                match socket.connect(to).await {
                    // A refusal is the destination's answer. Other errors may be the link's.
                    Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => Err(error),
                    answer => Ok((place, answer)),
                }
            }
        };
        let (winner, answer) = dial::staggered((0..routes.len()).map(attempt)).await?;
        self.note_race(&routes, winner);
        answer
    }
}
