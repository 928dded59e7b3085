//! A video from the server, timed by its whole frames.

use std::net::UdpSocket;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Measurement, Session};
use crate::calls::{datagram, number_of};
use crate::stats::millis;

/// 6 Mbit/s in 30 frames a second.
const INTERVAL: Duration = Duration::from_micros(33_333);
const DATAGRAMS_PER_FRAME: usize = 21;
const SIZE: usize = 1200;
/// A frame that is not whole by then counts as having taken this long.
const GRACE: Duration = Duration::from_secs(1);

pub fn run(session: &Session<'_>, duration: Duration) -> Result<Measurement> {
    let (client, server) = (session.datagram_socket()?, session.datagram_server()?);
    for socket in [&client, &server] {
        socket.set_read_timeout(Some(GRACE))?;
    }
    // The server can answer only once the client's flow has reached it.
    let greet = |_| {
        client.send_to(b"play", server.local_addr().ok()?).ok()?;
        Some(server.recv_from(&mut [0; 4]).ok()?.1)
    };
    let viewer = (0..10)
        .find_map(greet)
        .context("no datagram reaches the server")?;
    let count = duration.div_duration_f64(INTERVAL) as usize;
    session.play(|| {
        thread::scope(|scope| {
            let arrivals = scope.spawn(|| receive(&client, count));
            let (began, mut sent_at) = (Instant::now(), Vec::new());
            for frame in 0..count {
                sleep((INTERVAL * frame as u32).saturating_sub(began.elapsed()));
                sent_at.push(Instant::now());
                for number in frame * DATAGRAMS_PER_FRAME..(frame + 1) * DATAGRAMS_PER_FRAME {
                    server.send_to(&datagram(number as u64, SIZE), viewer)?;
                }
            }
            let arrivals = arrivals.join().ok().context("the receiver panicked")?;
            let took = |(sent_at, whole_at): (Instant, Option<Instant>)| {
                millis(whole_at.map_or(GRACE, |at| GRACE.min(at - sent_at)))
            };
            Ok(Measurement::of_times(
                sent_at.into_iter().zip(arrivals).map(took).collect(),
            ))
        })
    })
}

/// When each frame became whole. It ends once nothing has come for [`GRACE`].
fn receive(socket: &UdpSocket, count: usize) -> Vec<Option<Instant>> {
    let (mut parts, mut whole_at) = (vec![0; count], vec![None; count]);
    let mut buffer = [0; 2 * SIZE];
    while let Ok(length) = socket.recv(&mut buffer) {
        let frame = number_of(&buffer[..length], SIZE).map(|n| n as usize / DATAGRAMS_PER_FRAME);
        if let Some(frame) = frame.filter(|&frame| frame < count) {
            parts[frame] += 1;
            whole_at[frame] = (parts[frame] == DATAGRAMS_PER_FRAME).then(Instant::now);
        }
    }
    whole_at
}
