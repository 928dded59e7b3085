//! The MPTCP control block, beside each subflow's TCB: what the MP_CAPABLE handshake agreed, and the
//! options that are made from it or checked against it.

use std::time::Duration;

use mpstack_sched::Instant;

use crate::congestion::backed_off;
use crate::keys::{Key, address_hmac, is_same, join_hmac};
use crate::subflow::Subflow;
use crate::tcp::{Mapping, State, SubflowSeq};
use crate::wire::mptcp::{AddAddress, Capable, DataSeq, Dss, DssMapping, Join, MptcpOption};
use crate::wire::{Segment, dss_checksum};

/// A DSS with a long DATA_ACK and a long mapping. MP_CAPABLE with data is smaller.
const DATA_OPTION_LEN: u32 = 26;
/// The application's first data usually brings the server's DSS, so the client waits this long before it asks.
const FIRST_ASK_DELAY: Duration = Duration::from_millis(1);
/// How often a server that has the keys is asked for a DSS.
const MAX_ASKS: u32 = 8;

/// How much the peer has shown since the handshake. It only ever grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// A client does not know yet whether the server has both keys (RFC 8684 3.1).
    Unconfirmed,
    Confirmed,
    /// A DSS has come, so the peer has not fallen back, and a client may join.
    SawDss,
    /// A server has taken a join from a client that has sent no DSS yet.
    JoinedBeforeDss,
    /// A join and a DSS have both come. Until then data leaves in order, so that fallback stays possible.
    Joined,
}

#[derive(Clone, Copy)]
pub(super) struct Mpcb {
    pub local: Key,
    pub remote: Key,
    pub checksum: bool,
    progress: Progress,
    /// A server with nothing to say sends no DSS by itself, so a client asks for one.
    pub ask_at: Option<Instant>,
    asked: u32,
    /// Segments without any MPTCP option while it is unconfirmed.
    pub bare_answers: u8,
}

impl Mpcb {
    /// A server has both keys from the client's own packet, so it needs no confirmation.
    pub fn accepted(local: Key, remote: Key, checksum: bool) -> Self {
        Self {
            local,
            remote,
            checksum,
            progress: Progress::Confirmed,
            ask_at: None,
            asked: 0,
            bare_answers: 0,
        }
    }

    pub fn connected(now: Instant, local: Key, remote: Key, checksum: bool) -> Self {
        Self {
            progress: Progress::Unconfirmed,
            ask_at: Some(now + FIRST_ASK_DELAY),
            ..Self::accepted(local, remote, checksum)
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.progress != Progress::Unconfirmed
    }

    pub fn saw_dss(&self) -> bool {
        matches!(self.progress, Progress::SawDss | Progress::Joined)
    }

    pub fn has_joined(&self) -> bool {
        matches!(self.progress, Progress::JoinedBeforeDss | Progress::Joined)
    }

    fn advance(&mut self, progress: Progress) {
        if self.progress != progress {
            tracing::trace!(token = self.local.token, from = ?self.progress, to = ?progress, "mpcb");
            self.progress = progress;
        }
    }

    /// The peer has used both keys.
    pub fn confirm(&mut self) {
        if !self.is_confirmed() {
            self.advance(Progress::Confirmed);
        }
    }

    pub fn on_dss(&mut self) {
        self.ask_at = None;
        self.advance(match self.has_joined() {
            true => Progress::Joined,
            false => Progress::SawDss,
        });
    }

    pub fn on_join(&mut self) {
        debug_assert!(self.is_confirmed(), "a join needs both keys at both ends");
        self.advance(match self.saw_dss() {
            true => Progress::Joined,
            false => Progress::JoinedBeforeDss,
        });
    }

    /// Repeats the third packet, with a probe that the server must answer. Data would do the same.
    pub fn ask_for_dss(&mut self, now: Instant, first: &mut Subflow) {
        let is_hopeless = self.is_confirmed() && self.asked >= MAX_ASKS;
        if first.scoreboard().next() == SubflowSeq::FIRST_DATA && !is_hopeless {
            if self.asked > 0 {
                first.tcb.receiver.ack_now();
            }
            first.tcb.probe();
            self.asked += 1;
            self.ask_at = Some(now + backed_off(first.rto(), self.asked));
        }
    }

    /// The room that every data segment leaves for its option.
    pub fn data_option_len(&self) -> u32 {
        DATA_OPTION_LEN + 2 * u32::from(self.checksum)
    }

    /// MP_CAPABLE for the third packet, and for the first data in case that is lost.
    pub fn capable(&self) -> Capable {
        Capable {
            wants_checksum: self.checksum,
            sender_key: Some(self.local.value),
            receiver_key: Some(self.remote.value),
            ..Capable::default()
        }
    }

    /// RFC 8684 3.3.2: data that came with a 64-bit number must get a 64-bit DATA_ACK. Any other may.
    fn dss(&self, ack_offset: u64, mapping: Option<DssMapping>) -> MptcpOption {
        let data_ack = Some(DataSeq::Long(self.remote.data_seq(ack_offset)));
        MptcpOption::Dss(Dss { data_ack, mapping })
    }

    pub fn data_ack(&self, ack_offset: u64) -> MptcpOption {
        self.dss(ack_offset, None)
    }

    pub fn data_option(&self, ack_offset: u64, mapping: Mapping) -> MptcpOption {
        if !self.is_confirmed() && mapping.seq == SubflowSeq::FIRST_DATA {
            return MptcpOption::Capable(Capable {
                data_length: Some(mapping.length),
                checksum: mapping.checksum,
                ..self.capable()
            });
        }
        let mapping = DssMapping {
            data_seq: DataSeq::Long(self.local.data_seq(mapping.offset)),
            subflow_seq: mapping.seq.relative(),
            length: mapping.length,
            checksum: mapping.checksum,
            data_fin: false,
        };
        self.dss(ack_offset, Some(mapping))
    }

    /// For a stream that ends at the offset `end`.
    pub fn data_fin(&self, ack_offset: u64, end: u64) -> MptcpOption {
        let data_seq = self.local.data_seq(end);
        let mapping = DssMapping {
            data_seq: DataSeq::Long(data_seq),
            subflow_seq: 0,
            length: 1,
            checksum: self.checksum.then(|| dss_checksum(data_seq, 0, 1, [])),
            data_fin: true,
        };
        self.dss(ack_offset, Some(mapping))
    }

    /// RFC 8684 3.7: from `seq` on, the subflow and the stream are in step.
    pub fn infinite_mapping(&self, seq: SubflowSeq, offset: u64) -> MptcpOption {
        MptcpOption::Dss(Dss {
            data_ack: None,
            mapping: Some(DssMapping {
                data_seq: DataSeq::Long(self.local.data_seq(offset)),
                subflow_seq: seq.relative(),
                length: 0,
                checksum: self.checksum.then_some(0),
                data_fin: false,
            }),
        })
    }

    /// MP_FAIL for the peer's data at `offset`.
    pub fn fail(&self, offset: u64) -> MptcpOption {
        let data_seq = self.remote.data_seq(offset);
        MptcpOption::Fail { data_seq }
    }

    /// The segment's mapping. RFC 8684 3.1: the first data has an implied one.
    pub fn mapping_of(&self, segment: &Segment<'_>) -> Option<DssMapping> {
        if let Some(dss) = segment.options.dss() {
            return dss.mapping;
        }
        let capable = segment.options.capable()?;
        Some(DssMapping {
            data_seq: DataSeq::Long(self.remote.data_seq(0)),
            subflow_seq: 1,
            length: capable.data_length?,
            checksum: capable.checksum,
            data_fin: false,
        })
    }

    /// RFC 8684 3.3: a mapping has a checksum exactly if the handshake asked for them.
    pub fn has_checksum_as_agreed(&self, segment: &Segment<'_>) -> bool {
        self.mapping_of(segment).is_none_or(|mapping| {
            mapping.length == 0 || mapping.checksum.is_some() == self.checksum
        })
    }

    pub fn is_fast_close(&self, option: &MptcpOption) -> bool {
        matches!(option, MptcpOption::FastClose { receiver_key } if *receiver_key == self.local.value)
    }

    /// MP_JOIN for a SYN or SYN-ACK.
    pub fn join_for_syn(&self, subflow: &Subflow, nonce: u32, remote_nonce: u32) -> Join {
        let (backup, address_id) = (subflow.local_backup, subflow.local_id);
        if subflow.tcb.state() == State::SynSent {
            return Join::Syn {
                backup,
                address_id,
                token: self.remote.token,
                nonce,
            };
        }
        Join::SynAck {
            backup,
            address_id,
            hmac: self.join_hmac(nonce, remote_nonce),
            nonce,
        }
    }

    pub fn join_hmac<const N: usize>(&self, nonce: u32, remote_nonce: u32) -> [u8; N] {
        join_hmac((&self.local, nonce), (&self.remote, remote_nonce))
    }

    pub fn is_peers_join<const N: usize>(
        &self,
        hmac: &[u8; N],
        nonce: u32,
        remote_nonce: u32,
    ) -> bool {
        let expected = join_hmac::<N>((&self.remote, remote_nonce), (&self.local, nonce));
        is_same(hmac, &expected)
    }

    pub fn announcement(&self, address: AddAddress) -> MptcpOption {
        let hmac = Some(address_hmac(&self.local, &self.remote, &address));
        MptcpOption::AddAddress(AddAddress { hmac, ..address })
    }

    pub fn is_peers_announcement(&self, address: &AddAddress) -> bool {
        let expected = address_hmac(&self.remote, &self.local, address);
        address.hmac.is_some_and(|hmac| is_same(&hmac, &expected))
    }
}
