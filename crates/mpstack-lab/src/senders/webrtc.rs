//! A two-way call over str0m's WebRTC. Its port of Chromium's bandwidth estimator sets the size of
//! each video frame, as it would an encoder's.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use str0m::{
    Candidate, Event, Input, Output, Rtc,
    bwe::{Bitrate, BweKind},
    media::{Direction, MediaKind, Mid},
    net::{Protocol, Receive},
};

use super::{ADDRESSES, Peer, Tally, plaintext};

const FRAME_INTERVAL: Duration = Duration::from_millis(40);
/// Opus at 32 kbit/s.
const AUDIO_INTERVAL: Duration = Duration::from_millis(20);
const AUDIO_BYTES: usize = 80;
/// Chromium's first estimate and its lowest rate of video, in bit/s.
const FIRST_RATE: f64 = 300e3;
const MIN_RATE: f64 = 30e3;
/// The part of the estimate that is left for video, after audio and headers.
const VIDEO_SHARE: f64 = 0.9;
/// The estimator looks for this many times the highest rate of video.
const HEADROOM: f64 = 1.5;
/// A gap between frames of 150 ms beyond the usual one is a freeze, as in WebRTC's statistics.
const FREEZE: Duration = FRAME_INTERVAL.saturating_add(Duration::from_millis(150));

struct End {
    rtc: Rtc,
    origin: Instant,
    local: SocketAddr,
    remote: SocketAddr,
    /// Audio and video, each with the time of its next frame.
    tracks: [(Mid, Duration); 2],
    is_connected: bool,
    estimate: f64,
    highest_rate: f64,
    rng: ChaCha8Rng,
    last_frame_at: Duration,
    tally: Tally,
}

pub(super) fn pair(mbit: f64, seed: u64) -> Result<[Box<dyn Peer>; 2]> {
    let origin = Instant::now();
    let rtc = |address| {
        let mut rtc = (Rtc::builder().set_crypto_provider(Arc::new(plaintext::PROVIDER)))
            .set_fingerprint_verification(false)
            .clear_codecs()
            .enable_opus(true, false)
            .enable_vp8(true)
            .enable_bwe(Some(FIRST_RATE.into()))
            .build(origin);
        rtc.add_local_candidate(Candidate::host(address, "udp")?);
        (rtc.bwe()).set_bitrate(Bitrate::ZERO, (HEADROOM * mbit * 1e6).into());
        anyhow::Ok(rtc)
    };
    let (mut caller, mut callee) = (rtc(ADDRESSES[0])?, rtc(ADDRESSES[1])?);
    let mut change = caller.sdp_api();
    let mids = [MediaKind::Audio, MediaKind::Video]
        .map(|kind| change.add_media(kind, Direction::SendRecv, None, None, None));
    let (offer, pending) = change.apply().context("the call has no offer")?;
    let answer = callee.sdp_api().accept_offer(offer)?;
    caller.sdp_api().accept_answer(pending, answer)?;

    Ok([(caller, 0), (callee, 1)].map(|(rtc, side)| {
        Box::new(End {
            rtc,
            origin,
            local: ADDRESSES[side],
            remote: ADDRESSES[1 - side],
            tracks: mids.map(|mid| (mid, Duration::ZERO)),
            is_connected: false,
            estimate: FIRST_RATE,
            highest_rate: mbit * 1e6,
            rng: ChaCha8Rng::seed_from_u64(seed ^ side as u64),
            last_frame_at: Duration::ZERO,
            tally: Tally::default(),
        }) as _
    }))
}

impl End {
    /// Writes one frame, if any is due. Returns whether it did.
    fn encode(&mut self, now: Duration) -> Result<bool> {
        let is_due = |&(_, at): &(Mid, Duration)| self.is_connected && at <= now;
        let Some(track) = self.tracks.iter().position(is_due) else {
            return Ok(false);
        };
        let rate = (VIDEO_SHARE * self.estimate).clamp(MIN_RATE, self.highest_rate);
        let frame = rate / 8.0 * FRAME_INTERVAL.as_secs_f64() * self.rng.random_range(0.8..1.2);
        let (interval, bytes) = [
            (AUDIO_INTERVAL, AUDIO_BYTES),
            (FRAME_INTERVAL, frame as usize),
        ][track];
        let (mid, next_at) = &mut self.tracks[track];
        *next_at = (*next_at + interval).max(now);
        let writer = self.rtc.writer(*mid).context("the call lost a track")?;
        let codec = writer.payload_params().next().context("no codec")?.pt();
        // The lowest bit marks a VP8 frame that is no key frame.
        writer.write(codec, self.origin + now, now.into(), vec![1; bytes])?;
        Ok(true)
    }

    fn on_event(&mut self, now: Duration, event: Event) {
        match event {
            Event::IceConnectionStateChange(state)
                if state.is_connected() && !self.is_connected =>
            {
                self.is_connected = true;
                self.tracks.iter_mut().for_each(|(_, at)| *at = now);
            }
            Event::EgressBitrateEstimate(BweKind::Twcc { estimate, .. }) => {
                self.estimate = estimate.as_f64();
            }
            Event::MediaData(frame) if frame.mid == self.tracks[1].0 => {
                self.tally = self.tally(now);
                self.tally.bytes += frame.data.len() as u64;
                self.last_frame_at = now;
            }
            _ => {}
        }
    }
}

impl Peer for End {
    fn receive(&mut self, now: Duration, datagram: &[u8]) -> Result<()> {
        let packet = Receive::new(Protocol::Udp, self.remote, self.local, datagram)?;
        Ok((self.rtc).handle_input(Input::Receive(self.origin + now, packet))?)
    }

    fn poll(&mut self, now: Duration, send: &mut dyn FnMut(&[u8])) -> Result<Option<Duration>> {
        let mut has_timed_out = false;
        loop {
            match self.rtc.poll_output()? {
                Output::Transmit(packet) => {
                    send(&packet.contents);
                    has_timed_out = false;
                }
                Output::Event(event) => self.on_event(now, event),
                Output::Timeout(at) if at <= self.origin + now && !has_timed_out => {
                    self.rtc.handle_input(Input::Timeout(self.origin + now))?;
                    has_timed_out = true;
                }
                Output::Timeout(_) if self.encode(now)? => has_timed_out = false,
                Output::Timeout(at) => {
                    let frames = self.tracks.iter().filter(|_| self.is_connected);
                    return Ok(frames.map(|&(_, at)| at).chain([at - self.origin]).min());
                }
            }
        }
    }

    fn tally(&self, now: Duration) -> Tally {
        let gap = Some(now.saturating_sub(self.last_frame_at)).filter(|&gap| gap > FREEZE);
        Tally {
            frozen: self.tally.frozen + gap.unwrap_or_default(),
            ..self.tally
        }
    }
}
