//! Letting time pass.

use std::time::Duration;

use super::{HostId, Network, SimError, instant};

/// How often the hosts may wake within [`LIVELOCK_SPAN`] without a packet arriving.
const LIVELOCK_WAKES: u32 = 20_000;
const LIVELOCK_SPAN: Duration = Duration::from_millis(10);

impl Network {
    /// Runs until `done` returns true, which it is asked after everything that happens. It may act
    /// on the network. Fails if that takes more than `limit` of simulated time.
    pub fn run_until(
        &mut self,
        limit: Duration,
        done: impl FnMut(&mut Self) -> bool,
    ) -> Result<(), SimError> {
        if self.run_for_or_until(limit, done)? {
            return Ok(());
        }
        Err(SimError::TimedOut {
            waited: limit,
            state: self.describe(),
        })
    }

    /// Runs for this much simulated time.
    pub fn run_for(&mut self, time: Duration) -> Result<(), SimError> {
        self.run_for_or_until(time, |_| false).map(drop)
    }

    /// Like [`run_until`](Self::run_until), but running out of time is no error: it returns false.
    pub fn run_for_or_until(
        &mut self,
        limit: Duration,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> Result<bool, SimError> {
        let deadline = self.now.saturating_add(limit);
        let (mut wakes, mut counted_since) = (0, self.now);
        loop {
            let delivered = self.step()?;
            let is_done = done(self);
            // What `done` wrote leaves at once. Merely looking must not count as work.
            self.serve_hosts()?;
            if is_done {
                return Ok(true);
            }
            let Some(next) = self.next_wake().filter(|&next| next <= deadline) else {
                self.now = deadline;
                return Ok(false);
            };
            self.now = self.now.max(next);

            wakes += 1;
            if delivered || self.now - counted_since > LIVELOCK_SPAN {
                (wakes, counted_since) = (0, self.now);
            } else if wakes > LIVELOCK_WAKES {
                let [client, server] = [0, 1].map(|host| self.hosts[host].timer);
                return Err(self.livelock(format!(
                    "a timer does not advance (the client's is {client:?}, the server's {server:?})"
                )));
            }
        }
    }

    /// Does `action` after `delay`, during whichever run is then in progress.
    pub fn after(&mut self, delay: Duration, action: impl FnOnce(&mut Self) + 'static) {
        self.actions_added += 1;
        let key = (self.now.saturating_add(delay), self.actions_added);
        self.agenda.insert(key, Box::new(action));
    }

    /// Does all that is due now. Returns whether a packet arrived.
    fn step(&mut self) -> Result<bool, SimError> {
        let now = self.now;
        while let Some(entry) = self.agenda.first_entry().filter(|e| e.key().0 <= now) {
            entry.remove()(self);
        }
        let delivered = self.deliver_due();
        for host in &mut self.hosts {
            if host.timer.is_some_and(|timer| timer <= now) {
                host.endpoint().handle_timeout(instant(now));
            }
        }
        self.serve_hosts()?;
        Ok(delivered)
    }

    fn serve_hosts(&mut self) -> Result<(), SimError> {
        for id in HostId::all(self.hosts.len()) {
            if self.hosts[id.index()].has_work {
                self.serve(id)?;
            }
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Lets a host's applications work and sends its packets, until it has nothing more to do.
    fn serve(&mut self, id: HostId) -> Result<(), SimError> {
        self.handle_events(id, None);
        for _ in 0..LIVELOCK_WAKES {
            self.transmit(id)?;
            // The session and the connections may hand a shared path to each other.
            if !(self.serve_datagrams(id) | self.handle_events(id, None)) {
                let host = &mut self.hosts[id.index()];
                let timer = host.endpoint().poll_timeout();
                host.timer = timer.map(|at| Duration::from_nanos(at.as_nanos()));
                host.has_work = false;
                return Ok(());
            }
        }
        Err(self.livelock(format!("the {:?} keeps reporting events", id.side())))
    }

    fn next_wake(&self) -> Option<Duration> {
        let paths = self.routes.iter().map(|route| &route.links);
        let links = paths.chain(&self.bottleneck).flatten();
        let timers = self.hosts.iter().filter_map(|host| host.timer);
        let action = self.agenda.first_key_value().map(|((at, _), _)| *at);
        let arrivals = links.filter_map(|link| link.next_wake());
        arrivals.chain(timers).chain(action).min()
    }

    pub(super) fn livelock(&mut self, cause: String) -> SimError {
        SimError::Livelock {
            at: self.now,
            cause,
            state: self.describe(),
        }
    }
}
