//! Which path a client opens a connection on.
//!
//! No link is the master: SYNs race over one path after another, as in RFC 8305, and the first
//! MPTCP answer wins. Any other answer may be a middlebox's, so it counts only when no path does better.

use std::net::SocketAddr;
use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS};

use super::{Finding, PathTable};
use crate::tcp::earliest;
use crate::wire::{FourTuple, Path};
use crate::{ConnectionConfig, StreamError};

/// RFC 8305 5: the next path is tried when the last has not answered for this long.
const RACE_DELAY: Duration = Duration::from_millis(250);
const MIN_RACE_DELAY: Duration = Duration::from_millis(50);
/// RFC 8684 3.1: some firewalls drop SYNs with unknown options. After this long a plain SYN goes
/// beside the others, from a port of its own, to tell such a firewall from an outage.
const PLAIN_TRIAL_AFTER: Duration = Duration::from_secs(3);
/// How often the other paths are asked before a plain answer is taken, if there is reason to
/// expect better.
const PATIENT_ROUNDS: u32 = 6;
/// The same after a plain trial, which may merely have been lucky. Where half of all handshakes
/// fail, one such trial in 4,096 ends in a needless fallback.
const ROUNDS_AFTER_TRIAL: u32 = 12;
/// After a refusal, the other paths get the time to repeat one SYN (RFC 6298 2.1) and hear back.
const PATIENCE_AFTER_REFUSAL: Duration = Duration::from_millis(1500);
/// An ICMP error says less about the other paths, so they get the time to repeat two.
const PATIENCE_AFTER_ICMP: Duration = Duration::from_secs(4);
const MAX_ATTEMPTS: usize = 2 * MAX_PATHS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    Plain { at: Instant, rtt: Duration },
    Error(StreamError),
}

#[derive(Clone, Copy, Debug)]
struct Attempt {
    tuple: FourTuple,
    offers_mptcp: bool,
    sent_at: Instant,
    answer: Option<Answer>,
}

impl Attempt {
    fn path(&self) -> Path {
        self.tuple.path()
    }
}

/// What the connection does next.
#[derive(Debug)]
pub(crate) enum Step {
    Send {
        path: Path,
        offers_mptcp: bool,
    },
    Repeat(Vec<FourTuple>),
    /// Take the plain answer that this subflow holds.
    Settle(FourTuple),
    Fail(StreamError),
    Wait(Option<Instant>),
}

#[derive(Debug)]
pub(crate) struct Race {
    /// The address that the application asked for.
    remote: SocketAddr,
    attempts: Vec<Attempt>,
    next_at: Instant,
    /// How often the others were asked since a plain answer came.
    rounds: u32,
}

impl Race {
    pub fn new(remote: SocketAddr) -> Self {
        Self {
            remote,
            attempts: Vec::new(),
            next_at: Instant::ZERO,
            rounds: 0,
        }
    }

    pub fn offers_mptcp(&self, tuple: FourTuple) -> bool {
        let mut attempts = self.attempts.iter();
        attempts.any(|attempt| attempt.tuple == tuple && attempt.offers_mptcp)
    }

    fn pending(&self) -> impl Iterator<Item = &Attempt> {
        let attempts = self.attempts.iter();
        attempts.filter(|attempt| attempt.answer.is_none())
    }

    fn untried(&self, now: Instant, table: &PathTable, config: &ConnectionConfig) -> Vec<Path> {
        let mut paths = table.ranked(now, config, self.remote);
        paths.retain(|&path| self.attempts.iter().all(|tried| tried.path() != path));
        paths.truncate(MAX_ATTEMPTS.saturating_sub(self.attempts.len()));
        paths
    }

    pub fn on_sent(
        &mut self,
        now: Instant,
        table: &PathTable,
        config: &ConnectionConfig,
        tuple: FourTuple,
        offers_mptcp: bool,
    ) {
        self.attempts.push(Attempt {
            tuple,
            offers_mptcp,
            sent_at: now,
            answer: None,
        });
        let known_rtt = table
            .estimates
            .rtt(now, tuple.local.ip(), tuple.remote.ip());
        let expected = known_rtt.map_or(RACE_DELAY, |rtt| (rtt * 3).max(MIN_RACE_DELAY));
        // A slow answer alone is no reason to open through a backup.
        let next = self.untried(now, table, config).first().copied();
        self.next_at = match next.is_some_and(|next| table.addresses.is_backup(next.local)) {
            true => now + expected.max(2 * RACE_DELAY),
            false => now + expected.min(RACE_DELAY),
        };
    }

    fn record(&mut self, tuple: FourTuple, answer: Answer) {
        for attempt in self.attempts.iter_mut().filter(|a| a.tuple == tuple) {
            attempt.answer = Some(answer);
        }
    }

    pub fn on_plain_answer(&mut self, now: Instant, tuple: FourTuple, rtt: Duration) {
        self.record(tuple, Answer::Plain { at: now, rtt });
    }

    /// Without an error the local address is gone, and may be tried again if it returns.
    pub fn on_ended(&mut self, now: Instant, tuple: FourTuple, error: Option<StreamError>) {
        match error {
            Some(error) => self.record(tuple, Answer::Error(error)),
            None => self.attempts.retain(|attempt| attempt.tuple != tuple),
        }
        self.next_at = now;
    }

    /// Call until it says to wait.
    pub fn review(&mut self, now: Instant, table: &PathTable, config: &ConnectionConfig) -> Step {
        let untried = self.untried(now, table, config);
        let plain = self.attempts.iter().filter_map(|held| match held.answer {
            Some(Answer::Plain { at, rtt }) => Some((*held, at, rtt)),
            _ => None,
        });
        let best = plain
            .min_by_key(|(held, at, _)| (table.addresses.is_backup(held.tuple.local.ip()), *at));
        if let Some((held, at, rtt)) = best {
            let may_help =
                |path: &Path| config.multipath && table.may_do_better(now, held.path(), *path);
            if let Some(path) = untried.into_iter().find(may_help) {
                return Step::Send {
                    path,
                    offers_mptcp: true,
                };
            }
            return self.await_better(now, table, config, held, at, rtt);
        }
        match untried.first() {
            Some(_) if now < self.next_at => Step::Wait(Some(self.next_at)),
            Some(&path) => Step::Send {
                path,
                offers_mptcp: table.should_offer_mptcp(now, config, path),
            },
            None => self.await_any(now, table),
        }
    }

    /// A plain answer came `at` that time, and the paths that may pass MPTCP have been asked.
    fn await_better(
        &mut self,
        now: Instant,
        table: &PathTable,
        config: &ConnectionConfig,
        held: Attempt,
        at: Instant,
        rtt: Duration,
    ) -> Step {
        let rivals: Vec<_> = (self.pending().copied())
            .filter(|rival| {
                let is_twin = rival.path() == held.path();
                rival.offers_mptcp
                    && (is_twin || table.may_do_better(now, held.path(), rival.path()))
            })
            .collect();
        let has_spoken_mptcp =
            |rival: &Attempt| table.history.get(now, rival.path()) == Some(Finding::Multipath);
        let expects_better =
            config.peer_speaks_mptcp || !held.offers_mptcp || rivals.iter().any(has_spoken_mptcp);
        let was_trial = rivals.iter().any(|rival| rival.path() == held.path());
        let rounds = match (was_trial, expects_better) {
            (true, _) => ROUNDS_AFTER_TRIAL,
            (false, true) => PATIENT_ROUNDS,
            (false, false) => 1,
        };
        let round = RACE_DELAY.max(2 * rtt);
        let next_round_at = at + round * self.rounds;
        if rivals.is_empty() || (now >= next_round_at && self.rounds >= rounds) {
            return Step::Settle(held.tuple);
        }
        if now < next_round_at {
            return Step::Wait(Some(next_round_at));
        }
        self.rounds += 1;
        let overdue = rivals.iter().filter(|a| now.since(a.sent_at) >= round);
        Step::Repeat(overdue.map(|rival| rival.tuple).collect())
    }

    /// Every path has been tried, and none has accepted.
    fn await_any(&self, now: Instant, table: &PathTable) -> Step {
        let verdict = self.verdict(now, table);
        if let Some((_, error)) = verdict.filter(|&(at, _)| at <= now) {
            return Step::Fail(error);
        }
        let needs_trial = |attempt: &&Attempt| {
            let path = attempt.path();
            let mut on_path = self.attempts.iter().filter(|other| other.path() == path);
            // No middlebox sees the options of a packet that a carrier has wrapped.
            table.addresses.overhead(path.local) == 0
                && table.history.get(now, path) != Some(Finding::Multipath)
                && on_path.all(|other| other.offers_mptcp)
                && self.attempts.len() < MAX_ATTEMPTS
        };
        let trial = (self.pending().find(needs_trial))
            .map(|attempt| (attempt.sent_at + PLAIN_TRIAL_AFTER, attempt.path()));
        match trial {
            Some((at, path)) if at <= now => Step::Send {
                path,
                offers_mptcp: false,
            },
            _ => Step::Wait(earliest(trial.map(|(at, _)| at), verdict.map(|(at, _)| at))),
        }
    }

    /// When the errors so far end the connection, and with which. RFC 5461 4.1: soft ones count too.
    fn verdict(&self, now: Instant, table: &PathTable) -> Option<(Instant, StreamError)> {
        let last_sent_at = self.pending().map(|attempt| attempt.sent_at).max();
        let errors = self.attempts.iter().filter_map(|attempt| {
            let is_believed =
                last_sent_at.is_none() || !table.history.has_failed(now, attempt.path());
            match attempt.answer {
                Some(Answer::Error(error)) if is_believed => Some((attempt.path(), error)),
                _ => None,
            }
        });
        // A refusal from a sound path is the peer's own word.
        let (_, error) = errors.min_by_key(|&(path, error)| {
            (
                table.history.has_failed(now, path),
                error != StreamError::Refused,
            )
        })?;
        let Some(last_sent_at) = last_sent_at else {
            return Some((now, error));
        };
        let is_silent = |attempt: &Attempt| table.addresses.is_silent(attempt.tuple.local.ip());
        let patience = match error {
            StreamError::Refused if self.pending().all(is_silent) => 2 * RACE_DELAY,
            StreamError::Refused => PATIENCE_AFTER_REFUSAL,
            _ => PATIENCE_AFTER_ICMP,
        };
        Some((last_sent_at + patience, error))
    }

    /// Records what the race showed of each path. Returns those that turned the connection down.
    pub fn finish(
        self,
        now: Instant,
        table: &mut PathTable,
        config: &ConnectionConfig,
        winner: FourTuple,
        is_multipath: bool,
    ) -> Vec<Path> {
        let won = winner.path();
        let position = self.attempts.iter().position(|a| a.tuple == winner);
        let mut failed = Vec::new();
        for (index, attempt) in self.attempts.iter().enumerate() {
            let path = attempt.path();
            if attempt.answer.is_none() && Some(index) < position {
                table.addresses.note_unanswered(path.local, attempt.sent_at);
            }
            let finding = match attempt.answer {
                _ if attempt.tuple == winner && is_multipath => Finding::Multipath,
                _ if path == won && is_multipath => continue,
                Some(Answer::Error(StreamError::Refused)) => Finding::Refused,
                Some(Answer::Error(_)) => Finding::Unreachable,
                _ if !attempt.offers_mptcp => continue,
                Some(Answer::Plain { .. }) => Finding::Plain,
                None if is_multipath => continue,
                // Only the SYN without the option got through.
                None if path == won => Finding::Stripped,
                None if table.may_do_better(now, won, path) => Finding::Unanswered,
                None => continue,
            };
            table.note(now, path, finding);
            match finding {
                Finding::Plain if is_multipath || config.peer_speaks_mptcp => {
                    table.addresses.blame(now, path, crate::Health::StripsMptcp);
                }
                Finding::Refused | Finding::Unreachable => failed.push(path),
                _ => {}
            }
        }
        table.history.note_answered(now, won);
        table.addresses.note_accepted(won.local);
        failed
    }
}
