//! Which of a group's quiet connections keep their subflows on backup and metered links.
//!
//! Each subflow needs its own keepalives, because a NAT maps each by itself: 0.3 MB a day. So only
//! two connections, the *keepers*, hold theirs. The others *rest*: they close them, and join again
//! when they get busy or a free link fails. A server cannot ask for that, so the keepers probe the
//! free links on behalf of all.

use mpstack_sched::Instant;

use super::Situation;
use crate::ConnectionId;
use crate::subflow::Subflow;

/// One would leave the free links unwatched whenever it closes.
const KEEPERS: usize = 2;
/// A connection is quiet if it carries less in half a keepalive interval: heartbeats, or a handshake of TLS.
const BUSY_BYTES: u64 = 16 << 10;

/// The endpoint's part. Claims lapse, so a connection that ends has nothing to give back.
#[derive(Debug, Default)]
pub(crate) struct Keepers {
    claims: [Option<(ConnectionId, Instant)>; KEEPERS],
    others_rest_until: Instant,
    /// The first connection has begun to rest, and the keepers have yet to hear of it.
    has_news: bool,
}

impl Keepers {
    fn claim(&mut self, now: Instant, id: ConnectionId, until: Instant) -> bool {
        let position = |wanted: &dyn Fn(ConnectionId, Instant) -> bool| {
            (self.claims.iter()).position(|claim| claim.is_some_and(|(id, at)| wanted(id, at)))
        };
        let place = position(&|holder, _| holder == id)
            .or_else(|| position(&|_, until| until <= now))
            .or_else(|| self.claims.iter().position(Option::is_none));
        place
            .inspect(|&at| self.claims[at] = Some((id, until)))
            .is_some()
    }

    /// Whether every connection should review its paths.
    pub fn take_alarm(&mut self, now: Instant, a_link_fell_silent: bool) -> bool {
        std::mem::take(&mut self.has_news) || (a_link_fell_silent && now < self.others_rest_until)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Duty {
    #[default]
    None,
    Keeper {
        others_rest: bool,
    },
    Resting,
}

/// One connection's part.
#[derive(Debug, Default)]
pub(crate) struct Standby {
    duty: Duty,
    /// When the present period ends, and what the connection had carried at its start.
    period: Option<(Instant, u64)>,
}

impl Standby {
    /// Whether it does without backup and metered links.
    pub fn rests(&self) -> bool {
        self.duty == Duty::Resting
    }

    /// Whether it probes the free links as if it carried data.
    pub fn watches(&self) -> bool {
        self.duty == Duty::Keeper { others_rest: true }
    }

    fn is_busy(&self, carried: u64) -> bool {
        (self.period).is_some_and(|(_, before)| carried >= before + BUSY_BYTES)
    }

    /// Whether it needs a review now. `carried` counts the bytes of both streams.
    pub fn is_roused(&self, carried: u64) -> bool {
        self.rests() && self.is_busy(carried)
    }

    /// Returns when to review again.
    pub fn review(
        &mut self,
        now: Instant,
        situation: &Situation<'_>,
        keepers: &mut Keepers,
        (id, carried): (ConnectionId, u64),
    ) -> Option<Instant> {
        let (config, addresses) = (situation.config, situation.addresses);
        let mut locals = addresses.usable(config);
        if config.group.is_none() || !locals.any(|ip| addresses.is_costly(ip)) {
            *self = Self::default();
            return None;
        }
        let is_free = |subflow: &Subflow| {
            let ip = subflow.path().local;
            !subflow.is_backup() && !addresses.is_costly(ip) && !addresses.is_silent(ip)
        };
        let may_rest = situation.subflows.working().any(is_free) && !self.is_busy(carried);
        let has_ended = self.period.is_some_and(|(end, _)| end <= now);
        let lapses_at = now + config.keepalive;
        if has_ended && keepers.claim(now, id, lapses_at) {
            self.duty = Duty::Keeper { others_rest: false };
        } else if has_ended && may_rest {
            self.duty = Duty::Resting;
            keepers.has_news |= keepers.others_rest_until <= now;
            keepers.others_rest_until = keepers.others_rest_until.max(lapses_at);
        } else if has_ended || (self.rests() && !may_rest) {
            (self.duty, self.period) = (Duty::None, None);
        }
        if let Duty::Keeper { others_rest } = &mut self.duty {
            *others_rest = now < keepers.others_rest_until;
        }
        self.period.take_if(|_| has_ended);
        let next = (now + config.keepalive / 2, carried);
        Some(self.period.get_or_insert(next).0)
    }
}
