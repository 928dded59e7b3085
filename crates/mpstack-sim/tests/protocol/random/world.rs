//! Random networks, settings and applications.

use std::{ops::Range, time::Duration};

use mpstack_core::{CongestionControl, ConnectionConfig, EndpointConfig, IdleRestart};
use mpstack_sched::SchedulerKind;
use mpstack_sim::{LinkConfig, Network, Path, Side, Socket};
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

/// Any this many consecutive seeds cover each scheduler with each congestion control.
pub const COMBINATIONS: u64 = (SchedulerKind::ALL.len() * CongestionControl::ALL.len()) as u64;

pub struct World {
    pub rng: ChaCha8Rng,
    pub seed: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let rng = ChaCha8Rng::seed_from_u64(seed);
        Self { rng, seed }
    }

    /// A number whose order of magnitude is uniform.
    pub fn spread(&mut self, range: Range<u64>) -> u64 {
        let logs = (range.start as f64).ln()..(range.end as f64).ln();
        (self.rng.random_range(logs).exp() as u64).max(range.start)
    }

    pub fn time(&mut self, range: Range<Duration>) -> Duration {
        self.rng.random_range(range)
    }

    /// Zero half the time.
    fn sometimes(&mut self, most: f64) -> f64 {
        self.rng.random_range(-most..most).max(0.0)
    }

    pub fn paths(&mut self) -> Vec<Path> {
        let count = *[1, 2, 2, 2, 2, 3, 3, 4, 8].choose(&mut self.rng).unwrap();
        (0..count).map(|index| self.path(index > 0)).collect()
    }

    fn path(&mut self, may_be_backup: bool) -> Path {
        let delay = ms(self.spread(1..200));
        let path = Path::from_links(self.link(delay), self.link(delay))
            .mtu(*[1500, 1500, 1400, 1280].choose(&mut self.rng).unwrap())
            .backup(may_be_backup && self.rng.random_ratio(1, 10))
            .local_queue(self.rng.random());
        if self.rng.random() {
            path.nat(secs(60))
        } else {
            path
        }
    }

    fn link(&mut self, delay: Duration) -> LinkConfig {
        LinkConfig::new(self.spread(1..100) as f64)
            .delay(delay)
            .queue_packets(self.spread(4..500) as usize)
            .loss(self.sometimes(0.08))
            .duplicate(self.sometimes(0.05))
            .reorder(self.sometimes(0.2), ms(self.spread(1..100)))
            .jitter(delay.mul_f64(self.sometimes(0.5)))
    }

    /// The seed picks the scheduler and congestion control; the rest is random for each side.
    pub fn config(&mut self) -> ConnectionConfig {
        let (schedulers, controls) = (SchedulerKind::ALL, CongestionControl::ALL);
        let seed = self.seed as usize;
        let rules = [IdleRestart::Validate, IdleRestart::Reset, IdleRestart::Keep];
        let mut config = config()
            .scheduler(schedulers[seed % schedulers.len()])
            .congestion_control(controls[seed / schedulers.len() % controls.len()])
            .checksum(self.rng.random_ratio(1, 5))
            .pacing(self.rng.random_ratio(3, 4))
            .idle_restart(*rules.choose(&mut self.rng).unwrap());
        if self.rng.random_ratio(1, 4) {
            config = config.send_buffer(self.spread(4096..MB) as usize);
        }
        if self.rng.random_ratio(1, 4) {
            config = config.receive_buffer(self.spread(4096..MB) as usize);
        }
        config
    }

    fn endpoint(&mut self) -> EndpointConfig {
        let config = EndpointConfig::default().share_path_estimates(self.rng.random());
        match self.rng.random_ratio(1, 5) {
            true => config.max_memory(self.spread(1..500_000) as usize),
            false => config,
        }
    }

    pub fn network(
        &mut self,
        paths: Vec<Path>,
        adjust: impl Fn(ConnectionConfig) -> ConnectionConfig,
    ) -> Network {
        self.network_by_side(paths, |_, config| adjust(config))
    }

    pub fn network_by_side(
        &mut self,
        paths: Vec<Path>,
        adjust: impl Fn(Side, ConnectionConfig) -> ConnectionConfig,
    ) -> Network {
        let mut net = Network::builder()
            .seed(self.seed)
            .ipv6(self.rng.random())
            .second_server_address(self.rng.random_ratio(1, 8))
            .paths(paths)
            .endpoint(Side::Client, self.endpoint())
            .endpoint(Side::Server, self.endpoint())
            .config_at(Side::Client, adjust(Side::Client, self.config()))
            .config_at(Side::Server, adjust(Side::Server, self.config()))
            .build();
        for path in 0..net.path_count() {
            // The MSS, window scale, SACK or timestamp option.
            if let Some(&kind) = [2, 3, 4, 8].get(self.rng.random_range(0..24)) {
                net.set_middlebox(path, boxes::strip_from_syns(kind));
            }
        }
        net
    }

    /// Has the application write, stall its reading and perhaps finish, all within `span`.
    pub fn script(&mut self, net: &mut Network, socket: Socket, span: Duration) {
        let last_write = self.time(ms(1)..span);
        let largest = self.spread(2..500_000);
        for _ in 0..self.spread(1..60).min(MB / largest) - u64::from(self.rng.random_ratio(1, 4)) {
            let (bytes, declared) = (
                self.rng.random_range(1..=largest),
                self.rng.random_range(0..8),
            );
            let wrong_size = self.spread(1..1 << 40) - 1;
            net.after(self.time(ms(0)..last_write), move |net| match declared {
                0 | 1 => net.send_object(socket, bytes),
                2 => {
                    net.stream(socket)
                        .map(|mut stream| stream.declare_object(wrong_size));
                    net.send(socket, bytes);
                }
                _ => net.send(socket, bytes),
            });
        }
        if self.rng.random() {
            net.after(last_write, move |net| net.finish(socket));
        }
        if self.rng.random_ratio(1, 3) {
            let paused_at = self.time(ms(0)..span / 2);
            let resumed_at = self.time(paused_at + ms(1)..span);
            net.after(paused_at, move |net| net.pause_reading(socket, true));
            for _ in 0..20 {
                let max = self.spread(1..50_000) as usize;
                net.after(self.time(paused_at..resumed_at), move |net| {
                    net.read(socket, max)
                });
            }
            net.after(resumed_at, move |net| net.pause_reading(socket, false));
        }
    }
}
