//! SYN cookies (RFC 4987 3.6): when too many handshakes are open, our sequence number holds the state.
//!
//! Its low 8 bits say what the SYN offered, and the rest authenticate them. The keys need no room,
//! because the third packet repeats both.

use mpstack_sched::Instant;

use crate::common::Common;
use crate::connection::SynRequest;
use crate::keys::Key;
use crate::tcp::PeerOffer;
use crate::wire::{FourTuple, Segment};

const MSS_CHOICES: [u16; 4] = [536, 1220, 1380, 1440];
const NO_WINDOW_SCALING: u8 = 15;
const SACK: u8 = 0x40;
const CHECKSUM: u8 = 0x80;

/// A cookie is good in its own period of about a minute and in the next.
fn period(now: Instant) -> u64 {
    now.as_nanos() >> 36
}

fn sign(common: &Common, tuple: &FourTuple, peer_isn: u32, offered: u8, period: u64) -> u32 {
    let context = u128::from(period) << 64 | u128::from(peer_isn) << 8 | u128::from(offered);
    (common.keyed_hash(tuple, &context.to_be_bytes()) as u32) << 8 | u32::from(offered)
}

pub(super) fn issue(common: &Common, now: Instant, request: &SynRequest) -> u32 {
    let offer = request.offer;
    let mss = MSS_CHOICES
        .iter()
        .rposition(|&mss| mss <= offer.mss)
        .unwrap_or(0) as u8;
    let flags = if offer.sack { SACK } else { 0 } | if request.checksum { CHECKSUM } else { 0 };
    let offered = flags | mss << 4 | offer.window_shift.unwrap_or(NO_WINDOW_SCALING);
    sign(common, &request.tuple, offer.isn, offered, period(now))
}

/// The request that this third packet answers, if it acknowledges a cookie of ours.
pub(super) fn redeem(common: &Common, now: Instant, segment: &Segment<'_>) -> Option<SynRequest> {
    let (isn, peer_isn) = (segment.ack.wrapping_sub(1), segment.seq.wrapping_sub(1));
    let offered = isn as u8;
    let periods = [period(now), period(now).wrapping_sub(1)];
    periods
        .into_iter()
        .find(|&period| sign(common, &segment.tuple, peer_isn, offered, period) == isn)?;
    let key = segment
        .options
        .capable()
        .and_then(|capable| capable.receiver_key)
        .map(Key::new);
    if key.is_some_and(|key| !common.may_use(&key)) {
        return None;
    }
    let offer = PeerOffer {
        isn: peer_isn,
        mss: MSS_CHOICES[usize::from(offered >> 4 & 3)],
        window_shift: Some(offered & 15).filter(|&shift| shift != NO_WINDOW_SCALING),
        sack: offered & SACK != 0,
        timestamp: segment.options.timestamp.map(|timestamp| timestamp.value),
    };
    Some(SynRequest {
        tuple: segment.tuple,
        offer,
        isn,
        key,
        checksum: offered & CHECKSUM != 0,
    })
}
