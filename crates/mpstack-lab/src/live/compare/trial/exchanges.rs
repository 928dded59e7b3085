//! Chats and fetches in the background, with their times.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::super::proxies::Entrance;
use crate::live::http::HttpClient;
use crate::scenario::Household;
use crate::stats::millis;

/// Exchanges of one kind. Dropping it starts no more of them; those under way end with their
/// connections.
#[derive(Default)]
pub struct Exchanges(Log);

#[derive(Clone, Default)]
struct Log(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// When those under way began.
    open: slab::Slab<Instant>,
    times_ms: Vec<f64>,
    failure: Option<anyhow::Error>,
    stopped: bool,
}

impl Exchanges {
    /// Keeps a chat going on this connection.
    pub fn chat(&self, mut client: HttpClient) {
        self.repeat(Household::CHAT_INTERVAL, move |log| {
            log.time(|| Ok(client.get(Household::CHAT_BYTES)?));
        });
    }

    /// Keeps the household's fetches going, each on a new connection.
    pub fn fetch(&self, entrance: &Entrance, household: &Household) {
        let (entrance, count, size) = (entrance.clone(), household.fetches, household.fetch_size);
        self.repeat(household.fetch_interval, move |log| {
            let room = Household::MAX_OPEN_FETCHES.saturating_sub(log.state().open.len());
            for _ in 0..count.min(room) {
                let (log, entrance) = (log.clone(), entrance.clone());
                thread::spawn(move || log.time(|| fetch_one(&entrance, size)));
            }
        });
    }

    /// Forgets those that have ended.
    pub fn start_timing(&self) {
        self.0.state().times_ms.clear();
    }

    /// How many have ended since then.
    pub fn ended(&self) -> usize {
        self.0.state().times_ms.len()
    }

    /// Their times, and the ages of those under way. Fails if any exchange has.
    pub fn finish(self) -> Result<Vec<f64>> {
        let mut state = self.0.state();
        if let Some(failure) = state.failure.take() {
            return Err(failure);
        }
        let ages = state.open.iter().map(|(_, began)| millis(began.elapsed()));
        Ok(state.times_ms.iter().copied().chain(ages).collect())
    }

    fn repeat(&self, interval: Duration, mut act: impl FnMut(&Log) + Send + 'static) {
        let log = self.0.clone();
        thread::spawn(move || {
            while !log.state().stopped {
                let began = Instant::now();
                act(&log);
                sleep(interval.saturating_sub(began.elapsed()));
            }
        });
    }
}

impl Drop for Exchanges {
    fn drop(&mut self) {
        self.0.state().stopped = true;
    }
}

impl Log {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn time(&self, exchange: impl FnOnce() -> Result<()>) {
        let key = self.state().open.insert(Instant::now());
        let result = exchange();
        let mut state = self.state();
        let took = state.open.remove(key).elapsed();
        match result {
            Ok(()) => state.times_ms.push(millis(took)),
            Err(error) => {
                let failure = || anyhow!("an exchange failed after {took:.1?}: {error:#}");
                state.failure.get_or_insert_with(failure);
            }
        }
    }
}

pub fn fetch_one(entrance: &Entrance, size: u64) -> Result<()> {
    Ok(HttpClient::new(entrance.connect()?).get(size)?)
}
