//! Workers: each has an endpoint behind a lock, and a task that drives it.
//!
//! A stream's operations take the lock and call the endpoint directly, so no byte passes through a
//! channel. They then wake the driver, which sends whatever has come of them.

mod accept;
mod clock;
mod datagrams;
mod detour;
mod driver;
mod local_queues;
mod slot;
mod sorter;
mod state;
mod waiters;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use mpstack_core::{AddressStats, ConnectionId, Endpoint, Instant, StreamError};
use tokio::sync::watch;

use crate::wire::Wire;
pub(crate) use accept::{AcceptQueue, Listening};
pub(crate) use clock::Clock;
use driver::Driver;
pub(crate) use slot::Wait;
pub(crate) use sorter::{Datagram, Sorter};
use state::State;

pub(crate) struct Worker {
    state: Mutex<State>,
    clock: Clock,
}

/// An address that the stack sends from.
pub(crate) struct Source {
    pub private: IpAddr,
    /// The host's address that `private` stands for, which the application sees.
    pub public: IpAddr,
    pub mtu: u16,
    pub backup: bool,
    pub metered: bool,
    pub reserve: mpstack_core::Reserve,
    pub carriage: Carriage,
    /// The uplink's ID, which its IPv4 and IPv6 addresses share.
    pub link: Option<u32>,
    /// Outgoing connections open subflows from it.
    pub uplink: bool,
}

/// How a source's packets leave, where the TUN carrier may fall back on UDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Carriage {
    /// By the stack's own carrier.
    #[default]
    Native,
    /// The same, but its twin has taken over the datagrams and the connections that may fall back.
    Replaced,
    /// Inside UDP, while it is not known whether that does better.
    TwinOnTrial,
    Twin,
}

impl Worker {
    pub(crate) fn now(&self) -> Instant {
        self.clock.now()
    }

    /// Unlike [`update`](Self::update), does not wake the driver, so the caller must give it no work.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }

    /// Changes the state, and has the driver act on it.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state, self.now());
        wake_driver(state);
        result
    }

    /// Tries an operation, and if it would block, leaves the task to be woken by `wait`.
    pub(crate) fn poll_stream<T>(
        &self,
        cx: &mut Context<'_>,
        id: ConnectionId,
        wait: Wait,
        attempt: impl FnOnce(&mut mpstack_core::Stream<'_>) -> Result<T, StreamError>,
    ) -> Poll<io::Result<T>> {
        let mut state = self.lock();
        let result = attempt(&mut state.stream(self.now(), id)?);
        if matches!(result, Err(StreamError::WouldBlock)) {
            state.wait(id, wait, cx.waker());
            return Poll::Pending;
        }
        wake_driver(state);
        Poll::Ready(result.map_err(Into::into))
    }

    pub(crate) fn poll_connected(
        &self,
        cx: &mut Context<'_>,
        id: ConnectionId,
    ) -> Poll<io::Result<()>> {
        let mut state = self.lock();
        // A reset that follows the handshake closely is for the first read to report.
        if state.slot(id).is_some_and(|slot| slot.connected) {
            return Poll::Ready(Ok(()));
        }
        if let Some(error) = state.error(self.now(), id) {
            return Poll::Ready(Err(error));
        }
        state.wait(id, Wait::Writable, cx.waker());
        Poll::Pending
    }

    /// The real local and remote addresses of a connection.
    pub(crate) fn addresses(&self, id: ConnectionId) -> (SocketAddr, SocketAddr) {
        let mut state = self.lock();
        let unknown = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let stream = state.stream(self.now(), id);
        let (local, peer) = stream.map_or((unknown, unknown), |s| (s.local_addr(), s.peer_addr()));
        state.real_addresses(local, peer)
    }
}

fn wake_driver(mut state: MutexGuard<'_, State>) {
    let driver = state.driver.take();
    drop(state);
    driver.into_iter().for_each(Waker::wake);
}

/// All workers of a stack.
#[derive(Clone)]
pub(crate) struct Workers {
    workers: Arc<[Arc<Worker>]>,
    failure: watch::Sender<Option<(io::ErrorKind, String)>>,
}

impl Workers {
    pub(crate) fn start(shards: Vec<(Endpoint, Wire)>, clock: Clock) -> io::Result<Self> {
        let worker = |(endpoint, wire)| {
            Arc::new_cyclic(|me| Worker {
                state: State::new(endpoint, wire, me.clone()).into(),
                clock,
            })
        };
        Self::drive(shards.into_iter().map(worker).collect())
    }

    /// One worker, whose packets `sorter` sees first.
    pub(crate) fn start_sorting(
        endpoint: Endpoint,
        wire: Wire,
        clock: Clock,
        sorter: Sorter,
    ) -> io::Result<Self> {
        let worker = Arc::new_cyclic(|me| {
            let mut state = State::new(endpoint, wire, me.clone());
            state.sorter = Some(sorter);
            let state = state.into();
            Worker { state, clock }
        });
        Self::drive([worker].into())
    }

    fn drive(workers: Arc<[Arc<Worker>]>) -> io::Result<Self> {
        let all = Self {
            workers,
            failure: watch::Sender::default(),
        };
        let drivers = all
            .iter()
            .map(|worker| Driver::new(worker.clone(), all.clone()));
        for driver in drivers.collect::<io::Result<Vec<_>>>()? {
            tokio::spawn(driver.run());
        }
        Ok(all)
    }

    pub(crate) fn add_source(&self, source: &Source) {
        self.iter()
            .for_each(|worker| worker.update(|state, now| state.add_source(now, source)));
    }

    pub(crate) fn remove_source(&self, private: IpAddr) {
        self.iter()
            .for_each(|worker| worker.update(|state, now| state.remove_source(now, private)));
    }

    /// Delivers a packet from the firewall to the worker that claims it, or else round robin by `turn`.
    #[cfg(target_os = "linux")]
    pub(crate) fn deliver(&self, packet: &[u8], turn: usize) {
        let owner = self.iter().find(|w| w.lock().endpoint.claims(packet));
        let worker = owner.unwrap_or(&self[turn % self.len()]);
        worker.update(|state, now| {
            let (endpoint, checksum) = (&mut state.endpoint, mpstack_core::Checksum::Trusted);
            if !(state.sorter.as_mut()).is_some_and(|it| it.take(packet, checksum, endpoint)) {
                endpoint.handle_packet(now, packet, checksum);
            }
        });
    }

    /// Each worker's statistics for each source, with its last reading of the local queue.
    pub(crate) fn address_stats(&self) -> Vec<(AddressStats, u32)> {
        let mut all = Vec::new();
        for worker in self.iter() {
            let state = worker.lock();
            for stats in state.endpoint.address_stats(worker.now()) {
                let packets = state.local_queues.last_reading(stats.ip);
                all.push((stats, packets));
            }
        }
        all
    }

    pub(crate) fn open_connections(&self) -> usize {
        self.iter()
            .map(|worker| worker.lock().open_connections())
            .sum()
    }

    pub(crate) fn stop_accepting(&self) {
        self.iter()
            .for_each(|worker| worker.update(|state, _| state.stop_accepting()));
    }

    /// Resets every open connection and ends the drivers.
    pub(crate) fn stop(&self) {
        self.iter().for_each(|worker| worker.update(State::stop));
    }

    pub(crate) fn fail(&self, error: &io::Error) {
        if self.failure.borrow().is_none() {
            tracing::error!("the stack has stopped: {error}");
            self.failure
                .send_replace(Some((error.kind(), error.to_string())));
        }
        self.stop();
    }

    pub(crate) async fn failure(&self) -> io::Error {
        let mut failure = self.failure.subscribe();
        let failure = failure
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|found| found.clone());
        failure.map_or_else(crate::shut_down, |(kind, message)| {
            io::Error::new(kind, message)
        })
    }
}

impl Deref for Workers {
    type Target = [Arc<Worker>];

    fn deref(&self) -> &Self::Target {
        &self.workers
    }
}
