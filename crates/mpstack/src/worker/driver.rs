//! The task that moves packets between an endpoint and its wire.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use mpstack_core::Checksum;
use mpstack_tun::udp::Report;

use super::clock::Alarm;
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
        let shares_paths = shared || !state.datagrams.is_empty();
        if shares_paths {
            state.endpoint.set_waker(None);
        }
        state.wire.flush();
        let mut unfinished = transmit(worker, state);

        let mut received = false;
        let State {
            endpoint,
            wire,
            datagrams,
            sorter,
            ..
        } = state;
        let mut deliver = |packet: Packet<'_>, checksum| {
            received = true;
            let (bytes, now) = (packet.bytes(), worker.now());
            if (sorter.as_mut()).is_some_and(|it| it.take(bytes, checksum, endpoint)) {
                return;
            }
            match packet {
                _ if shared && !endpoint.claims(bytes) => {
                    self.strays.push((bytes.to_vec(), checksum))
                }
                Packet::Borrowed(bytes) => endpoint.handle_packet(now, bytes, checksum),
                Packet::Shared(bytes) => endpoint.handle_shared_packet(now, bytes, checksum),
            }
        };
        unfinished |= wire.receive(cx, &mut deliver, |packet| {
            datagrams.deliver(worker.now(), packet)
        })?;
        unfinished |= datagrams.turn(cx, worker.clock, wire, |packet| {
            deliver(Packet::Borrowed(packet), Checksum::Trusted)
        });
        unfinished |= wire.receive_errors(cx, |report| {
            received = true;
            let now = worker.now();
            match report {
                Report::TooBig(error) => endpoint.handle_packet(now, error, Checksum::Trusted),
                Report::PeerGone(reset) => endpoint.handle_peer_gone(now, reset),
            }
        });
        let now = worker.now();
        let due = state
            .endpoint
            .poll_timeout()
            .is_some_and(|deadline| deadline <= now);
        if due {
            state.endpoint.handle_timeout(now);
        }

        // Tasks that were woken go first. Their answer, or the room that their reading makes,
        // then leaves in the same packet as our acknowledgement.
        if state.dispatch(now) || unfinished || !self.strays.is_empty() {
            return Poll::Ready(Ok(Next::Again));
        }
        if (received || due) && (transmit(worker, state) | state.dispatch(now)) {
            return Poll::Ready(Ok(Next::Again));
        }
        if shares_paths {
            // Another worker, or a session, may hand a shared path over to one of our connections.
            state.endpoint.set_waker(Some(cx.waker()));
        }
        let deadlines = [state.endpoint.poll_timeout(), state.datagrams.deadline()];
        let Some(deadline) = deadlines.into_iter().flatten().min() else {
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
