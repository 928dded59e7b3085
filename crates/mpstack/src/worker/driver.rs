//! The task that moves packets between an endpoint and its wire.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use mpstack_core::Checksum;
use mpstack_tun::udp::{Foreign, Report};

use super::clock::Alarm;
use super::datagrams::Datagrams;
use super::state::{Phase, State};
use super::{Worker, Workers};
use crate::batch_limit::BatchLimit;
use crate::wire::Packet;

pub(super) struct Driver {
    worker: Arc<Worker>,
    all: Workers,
    alarm: Alarm,
    /// Packets that this worker's endpoint does not know and another's may.
    strays: Vec<(Vec<u8>, Checksum)>,
}

enum Next {
    /// There may be more to do once other tasks have had their turn.
    Again,
    Stop,
}

impl Driver {
    pub(super) fn new(worker: Arc<Worker>, all: Workers) -> io::Result<Self> {
        Ok(Self {
            alarm: Alarm::new(worker.clock)?,
            worker,
            all,
            strays: Vec::new(),
        })
    }

    pub(super) async fn run(mut self) {
        loop {
            match poll_fn(|cx| self.turn(cx)).await {
                Ok(Next::Again) => {
                    self.place_strays();
                    self.hand_over_parcels();
                    // Unlike waking ourselves, this also lets the runtime look for new I/O.
                    tokio::task::yield_now().await;
                }
                Ok(Next::Stop) => return,
                Err(error) => return self.all.fail(&error),
            }
        }
    }

    /// Sends what tasks have written, then takes in one batch of packets and answers it.
    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Next>> {
        let worker = &*self.worker;
        let mut guard = worker.lock();
        let state = &mut *guard;
        if state.phase >= Phase::Stopped {
            return Poll::Ready(Ok(Next::Stop));
        }
        if state.driver.is_none() {
            state.driver = Some(cx.waker().clone());
        }
        let shared = self.all.len() > 1;
        let shares_paths = shared || !state.endpoint.sessions().is_empty();
        if shares_paths {
            state.endpoint.set_waker(None);
        }
        state.wire.flush();
        let mut unfinished = transmit(worker, state);

        let strays = shared.then_some(&mut self.strays);
        let (received, more) = receive(cx, worker, state, strays)?;
        unfinished |= more;
        let now = worker.now();
        let due = state
            .endpoint
            .poll_timeout()
            .is_some_and(|deadline| deadline <= now);
        if due {
            state.endpoint.handle_timeout(now);
        }
        (state.datagrams).transmit(worker.clock, state.endpoint.sessions_mut(), &mut state.wire);

        // Tasks that were woken go first. Their answer, or the room that their reading makes,
        // then leaves in the same packet as our acknowledgement.
        if state.dispatch(now) || unfinished || !self.strays.is_empty() {
            return Poll::Ready(Ok(Next::Again));
        }
        if (received || due) && (transmit(worker, state) | state.dispatch(now)) {
            return Poll::Ready(Ok(Next::Again));
        }
        if shares_paths {
            // A shared path passes between workers, and between connections and sessions.
            state.endpoint.set_waker(Some(cx.waker()));
        }
        let Some(deadline) = state.endpoint.poll_timeout() else {
            return Poll::Pending;
        };
        drop(guard);
        match worker.now() {
            now if deadline <= now => Poll::Ready(Ok(Next::Again)),
            now => self.alarm.poll(cx, now, deadline).map_ok(|()| Next::Again),
        }
    }

    fn hand_over_parcels(&self) {
        let parcels = std::mem::take(&mut self.worker.lock().detour.waiting);
        for parcel in parcels {
            parcel.send(&mut self.all[0].lock().datagrams.sockets);
        }
    }

    /// The kernel picks a queue by the subflow's addresses, so a join arrives at any worker. It
    /// learns the right queue from our answer, and later packets need no such search.
    fn place_strays(&mut self) {
        for (packet, checksum) in self.strays.drain(..) {
            let owner = self
                .all
                .iter()
                .find(|worker| worker.lock().endpoint.claims(&packet));
            let owner = owner.unwrap_or(&self.worker);
            owner.update(|state, now| state.endpoint.handle_packet(now, &packet, checksum));
        }
    }
}

/// Takes in a batch from the wire and one from the sessions' sockets. Returns whether there was a
/// segment, and whether more may wait. `strays` gets what another worker's endpoint may know.
fn receive(
    cx: &mut Context<'_>,
    worker: &Worker,
    state: &mut State,
    mut strays: Option<&mut Vec<(Vec<u8>, Checksum)>>,
) -> io::Result<(bool, bool)> {
    let State {
        endpoint,
        wire,
        datagrams,
        sorter,
        ..
    } = state;
    let mut received = false;
    // One socket brings both segments and datagrams.
    let endpoint = RefCell::new(endpoint);
    let mut deliver = |packet: Packet<'_>, checksum| {
        received = true;
        let (bytes, now, endpoint) = (packet.bytes(), worker.now(), &mut **endpoint.borrow_mut());
        if (sorter.as_mut()).is_some_and(|it| it.take(bytes, checksum, endpoint)) {
            return;
        }
        match (packet, &mut strays) {
            (_, Some(strays)) if !endpoint.claims(bytes) => strays.push((bytes.to_vec(), checksum)),
            (Packet::Borrowed(bytes), _) => endpoint.handle_packet(now, bytes, checksum),
            (Packet::Shared(bytes), _) => endpoint.handle_shared_packet(now, bytes, checksum),
        }
    };
    let foreign = |datagrams: &Datagrams, packet: Foreign<'_>| {
        datagrams.deliver(worker.now(), packet, endpoint.borrow_mut().sessions_mut())
    };
    let mut more = wire.receive(cx, &mut deliver, |packet| foreign(datagrams, packet))?;

    let mut sockets = std::mem::take(&mut datagrams.sockets);
    let mut carried = |packet: &[u8]| deliver(Packet::Borrowed(packet), Checksum::Trusted);
    more |= sockets.receive(
        cx,
        |packet, _| carried(packet),
        |packet| foreign(datagrams, packet),
    );
    // A closed UDP port ends only the subflow, since the peer may well be there by TCP.
    more |= sockets.receive_errors(cx, |(Report::TooBig(it) | Report::PeerGone(it))| {
        carried(it)
    });
    datagrams.sockets = sockets;

    let endpoint = endpoint.into_inner();
    more |= wire.receive_errors(cx, |report| {
        received = true;
        let now = worker.now();
        match report {
            Report::TooBig(error) => endpoint.handle_packet(now, error, Checksum::Trusted),
            Report::PeerGone(reset) => endpoint.handle_peer_gone(now, reset),
        }
    });
    Ok((received, more))
}

/// Returns whether it stopped with more to send.
fn transmit(worker: &Worker, state: &mut State) -> bool {
    let mut limit = BatchLimit::for_sending();
    while limit.remains() {
        let now = worker.now();
        state.local_queues.feed(now, &mut state.endpoint);
        let Some(sent) = state.transmit(now) else {
            return !state.detour.waiting.is_empty();
        };
        limit.spend(sent);
    }
    true
}

impl Drop for Driver {
    /// However the task ends, nobody may be left waiting for it.
    fn drop(&mut self) {
        let panicked = std::thread::panicking() || self.worker.state.is_poisoned();
        self.worker.update(|state, now| {
            if panicked {
                state.phase = Phase::Broken;
            }
            state.stop(now);
        });
        if panicked {
            self.all.fail(&io::Error::other("the stack has panicked"));
        }
    }
}
