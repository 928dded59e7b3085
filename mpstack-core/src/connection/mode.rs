//! Whether a connection speaks MPTCP. Each state holds the keys that exist in it.
//!
//! ```text
//! Offered ──► Multipath ◄──► Failing
//!    └────────────┴─────────────┴──────► Plain
//! ```

use mpstack_sched::Instant;

use super::mpcb::Mpcb;
use crate::keys::Key;
use crate::subflow::{Anchor, Subflow};
use crate::tcp::SubflowSeq;
use crate::wire::mptcp::MptcpOption;

#[derive(Clone, Copy)]
pub(super) enum Mode {
    /// The MP_CAPABLE handshake is under way.
    Offered {
        local: Key,
        checksum: bool,
    },
    Multipath(Mpcb),
    /// A checksum failed on the only subflow, and we are asking the peer to fall back (RFC 8684 3.7).
    Failing(Mpcb, ChecksumFailure),
    Plain {
        incoming: Anchor,
        /// `None` if it never was MPTCP.
        fallback: Option<Fallback>,
    },
}

#[derive(Clone, Copy)]
pub(super) struct ChecksumFailure {
    /// Where the bad mapping began.
    pub offset: u64,
    pub attempts: u32,
    pub retry_at: Instant,
}

/// What the peer must still learn of a fallback.
#[derive(Clone, Copy)]
pub(super) struct Fallback {
    pub mpcb: Mpcb,
    /// Segments announce the infinite mapping until this is acknowledged.
    pub first_seq: SubflowSeq,
    /// `Some` if the peer asked for the fallback with MP_FAIL, and then whether ours is due in answer.
    pub fail_answer_due: Option<bool>,
}

impl Fallback {
    pub fn infinite_mapping(&self, subflow: &Subflow) -> Option<MptcpOption> {
        let seq = self.first_seq;
        (subflow.scoreboard().unacked() <= seq)
            .then(|| (self.mpcb).infinite_mapping(seq, subflow.run.offset_of(seq)))
    }
}

impl Mode {
    pub const PLAIN_FROM_START: Self = Self::Plain {
        incoming: Anchor::START,
        fallback: None,
    };

    pub fn name(&self) -> &'static str {
        match self {
            Self::Offered { .. } => "offered",
            Self::Multipath(_) => "multipath",
            Self::Failing(..) => "failing",
            Self::Plain { .. } => "plain",
        }
    }

    pub fn may_become(&self, next: &Self) -> bool {
        matches!(
            (self, next),
            (Self::Offered { .. } | Self::Failing(..), Self::Multipath(_))
                | (Self::Multipath(_), Self::Failing(..))
        ) || (!self.is_plain() && next.is_plain())
    }

    pub fn is_plain(&self) -> bool {
        matches!(self, Self::Plain { .. })
    }

    /// Whether it is MPTCP, with no fallback under way.
    pub fn is_sound(&self) -> bool {
        matches!(self, Self::Multipath(_))
    }

    pub fn mpcb(&self) -> Option<&Mpcb> {
        match self {
            Self::Multipath(mpcb) | Self::Failing(mpcb, _) => Some(mpcb),
            _ => None,
        }
    }

    pub fn mpcb_mut(&mut self) -> Option<&mut Mpcb> {
        match self {
            Self::Multipath(mpcb) | Self::Failing(mpcb, _) => Some(mpcb),
            _ => None,
        }
    }

    pub fn fallback_mut(&mut self) -> Option<&mut Fallback> {
        match self {
            Self::Plain { fallback, .. } => fallback.as_mut(),
            _ => None,
        }
    }

    pub fn has_checksums(&self) -> bool {
        matches!(self, Self::Offered { checksum: true, .. })
            || self.mpcb().is_some_and(|mpcb| mpcb.checksum)
    }

    pub fn is_confirmed(&self) -> bool {
        self.mpcb().is_some_and(Mpcb::is_confirmed)
    }

    pub fn saw_dss(&self) -> bool {
        self.mpcb().is_some_and(Mpcb::saw_dss)
    }

    pub fn has_joined(&self) -> bool {
        self.mpcb().is_some_and(Mpcb::has_joined)
    }

    /// RFC 8684 3.1: a client may join only once a DSS has shown that the peer has not fallen back.
    pub fn may_join(&self) -> bool {
        self.is_sound() && self.saw_dss()
    }

    /// Whether the scheduler may send data out of order.
    pub fn may_reorder(&self) -> bool {
        self.may_join() && self.has_joined()
    }

    /// When to ask the peer again for a DSS or for fallback.
    pub fn deadline(&self) -> Option<Instant> {
        let ask_at = self.mpcb().and_then(|mpcb| mpcb.ask_at);
        match self {
            Self::Failing(_, failure) => crate::tcp::earliest(ask_at, Some(failure.retry_at)),
            _ => ask_at,
        }
    }
}
