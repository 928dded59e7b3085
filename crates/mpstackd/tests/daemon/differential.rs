//! Random applications get through each way in what the kernel's own TCP gives them.
//!
//! `MPSTACK_SEEDS=100..300` runs other seeds.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use mpstack_lab::live::{
    http::{check_pattern, pattern},
    testbed::{Link, live_test},
};
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use crate::{
    rig::{Rig, in_parallel, reset_when_acknowledged, seeds, wait_until_acknowledged},
    ways::{WAYS, Way, Ways},
};

#[derive(Clone, Copy, Debug)]
enum Step {
    Bytes(u64),
    Pause(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    /// Reads to the end after it.
    HalfClose,
    /// Reads to the end first.
    CloseLast,
    Close,
    Reset,
    HalfCloseAndReset,
}

#[derive(Debug)]
struct Application {
    writes: Vec<Step>,
    /// After these it reads without a pause.
    reads: Vec<Step>,
    ending: Ending,
}

/// What an application that read to the end has seen.
#[derive(Debug, PartialEq)]
struct Seen {
    bytes: u64,
    /// `None` where plain TCP leaves it to a race.
    failed: Option<bool>,
}

impl Ending {
    fn stays(self) -> bool {
        matches!(self, Self::HalfClose | Self::CloseLast)
    }
}

/// One application stays to the end, since nothing is promised to one that leaves.
fn applications(seed: u64) -> [Application; 2] {
    use Ending::*;
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let first = [HalfClose, Close, Reset, HalfCloseAndReset].choose(&mut random);
    let second = [HalfClose, CloseLast].choose(&mut random);
    let mut steps = || {
        let count = random.random_range(0..5);
        Vec::from_iter((0..count).map(|_| match random.random_range(0..8) {
            0 => Step::Pause(Duration::from_millis(1300)),
            1 | 2 => Step::Pause(Duration::from_millis(random.random_range(1..200))),
            3 | 4 => Step::Bytes(random.random_range(1..2000)),
            _ => Step::Bytes(random.random_range(1..200_000)),
        }))
    };
    let mut both = [first, second].map(|ending| Application {
        writes: steps(),
        reads: steps(),
        ending: *ending.unwrap(),
    });
    both.rotate_left(seed as usize % 2);
    both
}

impl Application {
    fn run(&self, stream: TcpStream, peer: &Self) -> Result<Option<Seen>> {
        let leaving = AtomicBool::new(false);
        let (wrote, read) = thread::scope(|scope| {
            let reader = scope.spawn(|| self.read(&stream, &leaving));
            let wrote = self.write(&stream);
            if matches!(self.ending, Ending::HalfClose | Ending::HalfCloseAndReset) {
                stream.shutdown(Shutdown::Write).ok();
            }
            // TCP loses what is unacknowledged when a reset follows, or a close with bytes unread.
            if !self.ending.stays() {
                if self.ending != Ending::Close || peer.writes_any() {
                    wait_until_acknowledged(&stream).unwrap();
                }
                leaving.store(true, Relaxed);
            }
            (wrote, reader.join().unwrap())
        });
        let (bytes, ended_cleanly) = read?;
        if matches!(self.ending, Ending::Reset | Ending::HalfCloseAndReset) {
            reset_when_acknowledged(stream)?;
        }
        let failed = match peer.ending {
            Ending::Close if self.writes_any() => None,
            // Whichever call comes first takes the error.
            Ending::Reset => Some(!ended_cleanly || !wrote),
            _ => Some(!ended_cleanly),
        };
        Ok(self.ending.stays().then_some(Seen { bytes, failed }))
    }

    fn writes_any(&self) -> bool {
        (self.writes.iter()).any(|step| matches!(step, Step::Bytes(_)))
    }

    fn write(&self, mut stream: &TcpStream) -> bool {
        let mut sent = 0;
        for step in &self.writes {
            match *step {
                Step::Pause(pause) => thread::sleep(pause),
                Step::Bytes(len) if stream.write_all(pattern(sent, len)).is_ok() => sent += len,
                Step::Bytes(_) => return false,
            }
        }
        true
    }

    /// How much it read, and whether a clean end followed.
    fn read(&self, mut stream: &TcpStream, leaving: &AtomicBool) -> Result<(u64, bool)> {
        if !self.ending.stays() {
            stream.set_read_timeout(Some(Duration::from_millis(20)))?;
        }
        let (mut received, mut buffer) = (0, [0; 16_384]);
        for step in self.reads.iter().chain([&Step::Bytes(u64::MAX / 2)]) {
            let until = match *step {
                Step::Bytes(len) => received + len,
                Step::Pause(pause) => {
                    thread::sleep(pause);
                    continue;
                }
            };
            while received < until && !leaving.load(Relaxed) {
                match stream.read(&mut buffer) {
                    Ok(0) => return Ok((received, true)),
                    Ok(len) => {
                        check_pattern(received, &buffer[..len])?;
                        received += len as u64;
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                        ensure!(!self.ending.stays(), "it hangs after {received} bytes");
                    }
                    Err(_) => return Ok((received, false)),
                }
            }
        }
        Ok((received, false))
    }
}

fn play(ways: &Ways, way: Way, [client, origin]: &[Application; 2]) -> Result<[Option<Seen>; 2]> {
    let [near, far] = ways.pair(way)?;
    thread::scope(|scope| {
        let at_origin = scope.spawn(|| origin.run(far, client));
        Ok([client.run(near, origin)?, at_origin.join().unwrap()?])
    })
}

#[test]
fn every_way_in_delivers_what_plain_tcp_does() {
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(30.0, 4), Link::emulated(15.0, 12)])?;
        let ways = Ways::start(&rig, "")?;
        Vec::from_iter(seeds(24)?).chunks(12).try_for_each(|seeds| {
            in_parallel(seeds, |&&seed| {
                let applications = applications(seed);
                let expected = play(&ways, Way::NoProxy, &applications)?;
                in_parallel(WAYS, |&way| {
                    let seen = play(&ways, way, &applications)?;
                    ensure!(
                        seen == expected,
                        "{seen:?}, not {expected:?}: {applications:#?}"
                    );
                    Ok(())
                })
            })
        })
    });
}
