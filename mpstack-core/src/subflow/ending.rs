//! Why a subflow ends, and what MP_TCPRST says of it (RFC 8684 3.6).

use crate::StreamError;
use crate::wire::Segment;
use crate::wire::mptcp::{MptcpOption, reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Both FINs are acknowledged.
    Finished,
    /// Its handshake was reset, perhaps with an MP_TCPRST reason.
    Refused {
        reason: Option<u8>,
    },
    /// Its SYN drew an ICMP error.
    Unreachable(StreamError),
    PeerReset {
        reason: Option<u8>,
    },
    /// We reset it, with this MP_TCPRST reason.
    Reset(u8),
    BadChecksum {
        offset: u64,
    },
    /// It ends without a reset: its address is gone, or nobody answers.
    Vanished,
}

impl Ending {
    pub fn blames_path(self) -> bool {
        matches!(
            self,
            Self::Reset(reason::MIDDLEBOX)
                | Self::BadChecksum { .. }
                | Self::PeerReset {
                    reason: Some(reason::MIDDLEBOX)
                }
        )
    }
}

/// RFC 8684 3.6. An MP_FAIL says the same as the reason for a middlebox.
pub(crate) fn reset_reason(segment: &Segment<'_>) -> Option<u8> {
    segment
        .options
        .mptcp
        .iter()
        .find_map(|option| match option {
            MptcpOption::Fail { .. } => Some(reason::MIDDLEBOX),
            MptcpOption::Reset { reason, .. } => Some(*reason),
            _ => None,
        })
}
