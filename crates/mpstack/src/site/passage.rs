//! How each lane finds its way through: as TCP, inside UDP, or from a fresh UDP port.

use std::time::{Duration, Instant};

use mpstack_core::Health;

/// How long a lane may go unanswered before UDP is tried beside it.
const SILENCE_BEFORE_TRIAL: Duration = Duration::from_secs(2);
/// How long UDP must work where TCP does not, before TCP is given up. After an outage both return.
const TRIAL: Duration = Duration::from_secs(5);
/// How often TCP gets another chance.
const RETRIAL_INTERVAL: Duration = Duration::from_secs(600);
/// How long a UDP port goes unanswered before it is replaced. That doubles, since the link may be dead.
const DEAF_AFTER: Duration = Duration::from_secs(3);
const MAX_DEAF_AFTER: Duration = Duration::from_secs(60);

/// Which carrier a lane of the TUN carrier gives the connections that may fall back on UDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Choice {
    #[default]
    Tcp,
    Both,
    Udp,
}

#[derive(Debug, Default)]
pub(super) struct Fallback {
    pub choice: Choice,
    /// Since when the evidence has called for another choice.
    doubted_since: Option<Instant>,
}

impl Fallback {
    /// Takes the health of the lane itself and whether its twin is answered. Returns whether the choice
    /// has changed.
    pub fn review(&mut self, now: Instant, tcp: Health, udp_works: bool) -> bool {
        let tcp_fails = !matches!(tcp, Health::Up | Health::OverLimit | Health::WrongFamily);
        let wanted = match self.choice {
            Choice::Tcp => match tcp {
                Health::StripsMptcp | Health::Refused => Some((Choice::Both, Duration::ZERO)),
                _ => tcp_fails.then_some((Choice::Both, SILENCE_BEFORE_TRIAL)),
            },
            Choice::Both if !tcp_fails => Some((Choice::Tcp, Duration::ZERO)),
            Choice::Both => udp_works.then_some((Choice::Udp, TRIAL)),
            Choice::Udp if udp_works => Some((Choice::Both, RETRIAL_INTERVAL)),
            Choice::Udp => Some((Choice::Both, Duration::ZERO)),
        };
        let since = *self.doubted_since.get_or_insert(now);
        match wanted {
            Some((_, patience)) if now - since < patience => false,
            _ => {
                self.doubted_since = None;
                wanted
                    .inspect(|&(choice, _)| self.choice = choice)
                    .is_some()
            }
        }
    }
}

/// A provider's NAT may stop passing one port's answers for good, while a new port works at once.
#[derive(Debug, Default)]
pub(super) struct Deafness {
    since: Option<Instant>,
    /// Ports that were replaced since the last answer.
    replaced: u32,
}

impl Deafness {
    /// `Some` if the port is due to be replaced, with whether it has ever been answered.
    pub fn review(&mut self, now: Instant, is_unanswered: bool) -> Option<bool> {
        if !is_unanswered {
            *self = Self::default();
            return None;
        }
        let patience = (DEAF_AFTER * (1 << self.replaced.min(8))).min(MAX_DEAF_AFTER);
        if now - *self.since.get_or_insert(now) < patience {
            return None;
        }
        (self.since, self.replaced) = (Some(now), self.replaced + 1);
        Some(self.replaced == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice after each spell of so many seconds.
    fn choices(spells: &[(u64, Health, bool)]) -> Vec<Choice> {
        let (mut fallback, mut now) = (Fallback::default(), Instant::now());
        let spell = |&(seconds, tcp, udp_works): &(u64, Health, bool)| {
            for _ in 0..seconds {
                now += Duration::from_secs(1);
                fallback.review(now, tcp, udp_works);
            }
            fallback.choice
        };
        spells.iter().map(spell).collect()
    }

    #[test]
    fn an_outage_leaves_a_link_on_tcp_even_if_udp_returns_first() {
        let spells = [
            (1, Health::Silent, false),
            (60, Health::Silent, false),
            (3, Health::Silent, true),
            (1, Health::Up, true),
        ];
        assert_eq!(
            choices(&spells),
            [Choice::Tcp, Choice::Both, Choice::Both, Choice::Tcp]
        );
    }

    #[test]
    fn a_link_that_strips_moves_to_udp_and_is_tried_again_later() {
        let spells = [
            (1, Health::StripsMptcp, false),
            (590, Health::StripsMptcp, true),
            (19, Health::StripsMptcp, true),
            (1, Health::Up, true),
        ];
        assert_eq!(
            choices(&spells),
            [Choice::Both, Choice::Udp, Choice::Both, Choice::Tcp]
        );
    }

    #[test]
    fn a_dead_link_gets_fresh_ports_ever_more_seldom() {
        let (mut deafness, start) = (Deafness::default(), Instant::now());
        let mut review = |second| {
            Some((
                second,
                deafness.review(start + Duration::from_secs(second), true)?,
            ))
        };
        let replaced = Vec::from_iter((0..50).filter_map(&mut review));
        assert_eq!(replaced, [(3, true), (9, false), (21, false), (45, false)]);
    }
}
