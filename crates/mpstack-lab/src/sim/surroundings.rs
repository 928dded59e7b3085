//! What goes on around a workload: the scenario's events and rivals, and a log of the links.

use std::{cell::RefCell, fmt::Write, rc::Rc, time::Duration};

use anyhow::Result;
use mpstack_core::{CongestionControl, ConnectionConfig};
use mpstack_sim::{LinkStats, Network, Side, Socket};

use super::{Setup, setup::ENDLESS};
use crate::{
    scenario::{Action, Rival},
    stats::millis,
    table::printable,
};

/// Linux's default limits for `tcp_wmem` and `tcp_rmem`.
const RIVAL_SEND_BUFFER: usize = 4 << 20;
const RIVAL_RECEIVE_BUFFER: usize = 6 << 20;
const LOG_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Surroundings {
    /// The end of each rival that reads.
    rivals: Vec<Socket>,
    log: Rc<RefCell<String>>,
}

impl Surroundings {
    /// Schedules the scenario's events and rivals, whose times count from now.
    pub fn start(setup: &Setup, net: &mut Network) -> Result<Self> {
        let scenario = &setup.scenario;
        for event in &scenario.events {
            let (path, action) = (event.path, event.action);
            net.after(event.at, move |net| match action {
                Action::Cut => net.cut(path),
                Action::Mend => net.mend(path),
                _ => Side::BOTH.into_iter().for_each(|side| {
                    let upload = side == Side::Server;
                    net.change_link_to(path, side, |link| action.change(upload, link));
                }),
            });
        }
        let hosts = scenario.clients.len() as u8 + 1..;
        let rivals = (hosts.zip(&scenario.rivals)).map(|(host, rival)| compete(net, host, rival));
        let rivals = rivals.collect::<Result<_>>()?;
        let log = Rc::<RefCell<String>>::default();
        if setup.link_log {
            let names = scenario.paths.iter().map(|path| printable(&path.name));
            LinkLog::start(net, names, log.clone());
        }
        Ok(Self { rivals, log })
    }

    /// What each rival has delivered so far.
    pub fn rival_bytes(&self, net: &Network) -> Vec<u64> {
        let readers = self.rivals.iter();
        readers.map(|&reader| net.status(reader).received).collect()
    }

    /// The log so far, which is empty unless the setup asked for it.
    pub fn link_log(&self) -> String {
        self.log.take()
    }
}

/// Schedules the transfer of one rival, and returns the end that reads.
fn compete(net: &mut Network, host: u8, rival: &Rival) -> Result<Socket> {
    let config = ConnectionConfig::default()
        .multipath(false)
        .congestion_control(CongestionControl::Cubic)
        .pacing(false)
        .send_buffer(RIVAL_SEND_BUFFER)
        .receive_buffer(RIVAL_RECEIVE_BUFFER);
    let remote = net.open_port(config.clone())?;
    let config = config.local_ip(net.ip_of(host, rival.path));
    let (client, server) = net.connect_from(host, remote, config)?;
    let sender = if rival.upload { client } else { server };
    net.after(rival.start, move |net| net.send(sender, ENDLESS));
    Ok(sender.peer())
}

/// A line every 100 ms with each link's rate, queue and refused frames.
struct LinkLog {
    origin: Duration,
    before: Vec<LinkStats>,
    text: Rc<RefCell<String>>,
}

impl LinkLog {
    fn start(net: &mut Network, names: impl Iterator<Item = String>, text: Rc<RefCell<String>>) {
        let (mut titles, mut units) = (format!("{:7}", ""), format!("{:>7}", "s"));
        for name in names {
            for way in ["down", "up"] {
                _ = write!(titles, " | {:>22}", format!("{name} {way}"));
                units += " | Mbit/s queue ms  drops";
            }
        }
        *text.borrow_mut() = format!("{titles}\n{units}\n");
        let stats = |(path, side)| net.traffic(path, side).link;
        let log = Self {
            origin: net.now(),
            before: links(net).map(stats).collect(),
            text,
        };
        net.after(LOG_INTERVAL, |net| log.sample(net));
    }

    fn sample(mut self, net: &mut Network) {
        let mut line = format!("{:7.1}", (net.now() - self.origin).as_secs_f64());
        for ((path, side), before) in links(net).zip(&mut self.before) {
            let queue_ms = millis(net.queue_delay(path, side));
            let stats = net.traffic(path, side).link;
            let bytes = stats.transmitted_bytes - before.transmitted_bytes;
            let mbit = bytes as f64 * 8e-6 / LOG_INTERVAL.as_secs_f64();
            let drops = stats.refused() - before.refused();
            _ = write!(line, " | {mbit:6.2} {queue_ms:8.1} {drops:6}");
            *before = stats;
        }
        _ = writeln!(self.text.borrow_mut(), "{line}");
        net.after(LOG_INTERVAL, |net| self.sample(net));
    }
}

fn links(net: &Network) -> impl Iterator<Item = (usize, Side)> + use<> {
    (0..net.path_count()).flat_map(|path| Side::BOTH.map(|side| (path, side)))
}
