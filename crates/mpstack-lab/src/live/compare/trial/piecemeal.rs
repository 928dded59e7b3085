//! Timed objects that reach the server piece by piece.

use std::sync::{Arc, mpsc};
use std::thread::{self, sleep};
use std::time::Instant;

use anyhow::Result;

use super::{Measurement, Session};
use crate::live::http::DistantSite;
use crate::live::testbed::Direction;
use crate::scenario::{Objects, Origin};
use crate::stats::millis;

pub fn run(session: &Session<'_>, objects: &Objects, origin: Origin) -> Result<Measurement> {
    let site = Arc::new(DistantSite::new(origin, objects.size)?);
    let (server, (responding, responses)) = (site.clone(), mpsc::channel());
    let accepted = session.web.hand_over_next();
    // The result is not needed: a failure closes the connection, which the client sees. The thread
    // ends when the client closes.
    thread::spawn(move || server.serve(accepted.recv()?, || _ = responding.send(Instant::now())));

    let mut fetch = session.connect_with(|stream| {
        let mut fetch = site.client(stream)?;
        fetch()?;
        responses.recv()?;
        Ok(fetch)
    })?;
    let mut time = |_| {
        sleep(objects.gap);
        let asked = Instant::now();
        fetch()?;
        let responded = responses.recv()?;
        Ok(millis(
            if objects.request { asked } else { responded }.elapsed(),
        ))
    };
    session.play(|| {
        (0..objects.warm)
            .map(&mut time)
            .collect::<Result<Vec<_>>>()?;
        let before = session.traffic(Direction::Down)?;
        let times = (0..objects.count).map(time).collect::<Result<_>>()?;
        let traffic = session.traffic_since(Direction::Down, &before)?;
        Ok(Measurement::of_times(times).with_traffic(&traffic))
    })
}
