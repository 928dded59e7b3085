//! Following the uplinks as they come, go and change.

use std::io;
use std::net::IpAddr;
use std::time::Instant;

use mpstack_core::{Health, Reserve};
use mpstack_tun::{Lane, PathSpec, Snapshot, Uplink, Uplinks, udp};

use super::passage::Choice;
use super::{Backend, Site, in_memory, require_interfaces, unsupported};
use crate::lock;
use crate::status::{Obstacle, SourceRecord, UplinkRecord};
use crate::worker::{Carriage, Source};

impl Site {
    pub(crate) fn set_paths(&mut self, paths: Vec<PathSpec>) -> io::Result<()> {
        if self.backend == Backend::Memory {
            return Err(in_memory("change its paths"));
        }
        if self.sockets.is_some() {
            return Err(unsupported(
                "the uplinks of this stack are its sockets; use add_socket",
            ));
        }
        if !self.allow_absent_paths {
            require_interfaces(self.platform, &paths)?;
        }
        let Some(selection) = &mut self.selection else {
            return Ok(());
        };
        let before = selection.select(paths);
        self.refresh().inspect_err(|_| {
            self.selection
                .as_mut()
                .map(|selection| selection.select(before));
            self.refresh().ok();
        })
    }

    pub(crate) fn change_sockets(
        &mut self,
        change: impl FnOnce(&mut udp::Sockets) -> io::Result<()>,
    ) -> io::Result<()> {
        let (Some(sockets), Some(selection)) = (&mut self.sockets, &mut self.selection) else {
            return Err(unsupported(
                "only a client from build_on_sockets takes sockets",
            ));
        };
        change(sockets)?;
        selection.select(sockets.specs());
        self.refresh()
    }

    /// Reads the host again, and brings routes, firewall and workers into line with it.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        let snapshot = match &self.sockets {
            Some(sockets) => sockets.snapshot(),
            None => (self.platform.read_host)()?,
        };
        if self.changes.lost_device(&snapshot) {
            self.workers
                .fail(&io::Error::other("its TUN device was deleted"));
            return self.close();
        }
        self.selection
            .iter_mut()
            .for_each(|selection| selection.update(&snapshot));
        let wanted = self
            .selection
            .as_ref()
            .map_or(&[][..], Uplinks::lanes)
            .to_vec();

        // Dead lanes go first, so that their data moves to the others without waiting for nft.
        let is_gone = |lane: &mut Lane| wanted.iter().all(|new| new.private != lane.private);
        for lane in self.lanes.extract_if(.., is_gone).collect::<Vec<_>>() {
            self.fallbacks.remove(&lane.private);
            for private in [udp::twin(lane.private), lane.private] {
                self.remove_source(private);
            }
        }
        let routed = if self.backend == Backend::Tun {
            &wanted[..]
        } else {
            &[]
        };
        let mut result = self.changes.update(&snapshot, routed);
        if result.is_ok() {
            for lane in &wanted {
                result = result.and(self.add_lane(lane));
            }
        }
        self.publish(&snapshot, result.as_ref().err());
        result
    }

    fn add_lane(&mut self, lane: &Lane) -> io::Result<()> {
        match self
            .lanes
            .iter_mut()
            .find(|old| old.private == lane.private)
        {
            Some(old) if old == lane => return Ok(()),
            Some(old) => *old = lane.clone(),
            None => {
                if self.backend == Backend::Udp {
                    self.add_port(match &self.sockets {
                        Some(sockets) => sockets.port(lane),
                        None => udp::BoundSocket::on_lane(lane),
                    })?;
                }
                self.lanes.push(lane.clone());
                self.open_datagram_sockets();
            }
        }
        self.add_sources(lane);
        let private = lane.private;
        for worker in self.workers.iter() {
            if let Some(reader) = self.platform.queue_reader(lane)? {
                worker.lock().local_queues.watch(private, reader);
            }
        }
        Ok(())
    }

    fn choice(&self, lane: &Lane) -> Choice {
        let fallback = self.fallbacks.get(&lane.private);
        fallback.map(|it| it.choice).unwrap_or_default()
    }

    /// The lane's own private address, and its twin while that is in use.
    fn sources(&self, lane: &Lane) -> Vec<(IpAddr, Carriage)> {
        let (own, twin) = (lane.private, udp::twin(lane.private));
        match self.choice(lane) {
            Choice::Tcp => vec![(own, Carriage::Native)],
            Choice::Both => vec![(own, Carriage::Native), (twin, Carriage::TwinOnTrial)],
            Choice::Udp => vec![(own, Carriage::Replaced), (twin, Carriage::Twin)],
        }
    }

    fn add_sources(&self, lane: &Lane) {
        for (private, carriage) in self.sources(lane) {
            self.workers.add_source(&Source {
                private,
                public: lane.public,
                mtu: self.inner_mtu(lane.mtu, carriage),
                backup: lane.backup,
                metered: lane.metered,
                reserve: Reserve {
                    overflow: lane.overflow,
                    interactive: lane.interactive,
                },
                carriage,
                link: Some(lane.uplink_id()),
                uplink: true,
            });
        }
    }

    /// Moves lanes between the carriers, and replaces UDP ports that have gone deaf. Returns whether the
    /// view is out of date.
    pub(super) fn review_passages(&mut self) -> bool {
        let (now, stats) = (Instant::now(), self.workers.address_stats());
        let health = |private| {
            let own = stats.iter().filter(|(stats, _)| stats.ip == private);
            let healths = own.map(|(stats, _)| stats.health);
            // A worker without connections knows nothing.
            let best =
                healths.min_by_key(|&health| (health != Health::Up, health == Health::Unknown));
            best.unwrap_or(Health::Unknown)
        };
        let may_fall_back = self.backend == Backend::Tun && lock(&self.view).may_fall_back;
        let mut has_changed = false;
        for lane in self.lanes.clone() {
            let (before, twin) = (self.choice(&lane), udp::twin(lane.private));
            let fallback = self.fallbacks.entry(lane.private).or_default();
            if may_fall_back
                && fallback.review(now, health(lane.private), health(twin) == Health::Up)
            {
                self.change_carrier(&lane, before);
                has_changed = true;
            }
            for (private, _) in self.sources(&lane) {
                let carries_segments = self.backend == Backend::Udp || private == twin;
                let tcp = carries_segments.then(|| health(private));
                self.renew_deaf_port(now, &lane, private, tcp);
            }
        }
        has_changed
    }

    fn change_carrier(&mut self, lane: &Lane, before: Choice) {
        let (name, twin) = (&lane.name, udp::twin(lane.private));
        match (before, self.choice(lane)) {
            (Choice::Tcp, _) => {
                let added = udp::BoundSocket::on_lane(lane).and_then(|port| {
                    self.workers[0].update(|state, _| state.sockets().add(port.at_twin()))
                });
                if let Err(error) = added {
                    tracing::debug!("{error}");
                    self.fallbacks.remove(&lane.private);
                }
            }
            (_, Choice::Tcp) => self.remove_source(twin),
            (_, Choice::Udp) => {
                tracing::info!("uplink {name:?} does not pass MPTCP, so it travels inside UDP")
            }
            (_, Choice::Both) => {}
        }
        self.add_sources(lane);
    }

    /// `tcp` is the health of the segments that the socket carries, if it carries any.
    fn renew_deaf_port(&mut self, now: Instant, lane: &Lane, private: IpAddr, tcp: Option<Health>) {
        let worker = &self.workers[0];
        let datagrams = worker
            .lock()
            .endpoint
            .sessions()
            .is_heard(worker.now(), private);
        let is_unanswered = match (tcp, datagrams) {
            (Some(Health::Up), _) | (_, Some(true)) => false,
            (tcp, datagrams) => tcp == Some(Health::Silent) || datagrams.is_some(),
        };
        let Some(has_worked) = self
            .deafness
            .entry(private)
            .or_default()
            .review(now, is_unanswered)
        else {
            return;
        };
        let renewed = udp::BoundSocket::on_lane(lane).and_then(|port| {
            let port = if private == lane.private {
                port
            } else {
                port.at_twin()
            };
            worker.update(|state, _| state.sockets().replace(port, has_worked))
        });
        match renewed {
            Ok(()) => tracing::debug!("uplink {:?} tries a fresh UDP port", lane.name),
            Err(error) => tracing::debug!("{error}"),
        }
    }

    fn remove_source(&mut self, private: IpAddr) {
        self.deafness.remove(&private);
        let mut view = lock(&self.view);
        let record = view
            .uplinks
            .iter_mut()
            .find(|record| record.sources.iter().any(|source| source.ip == private));
        if let Some(record) = record {
            let all = self.workers.address_stats();
            for (stats, _) in all.iter().filter(|(stats, _)| stats.ip == private) {
                record.earlier.0 += stats.bytes_sent;
                record.earlier.1 += stats.bytes_received;
            }
            record.sources.retain(|source| source.ip != private);
        }
        self.workers.remove_source(private);
    }

    fn obstacle(&self, lane: &Lane) -> Option<Obstacle> {
        match self.backend {
            Backend::Tun => self.changes.obstacle(lane).map(Obstacle::from),
            Backend::Udp => self
                .platform
                .socket_obstacle(lane)
                .as_ref()
                .map(Obstacle::from),
            Backend::Memory => None,
        }
    }

    /// Writes the view. `failure` is why a usable uplink may have been left without a lane.
    fn publish(&self, snapshot: &Snapshot, failure: Option<&io::Error>) {
        let obstacles: Vec<_> = self.lanes.iter().map(|lane| self.obstacle(lane)).collect();
        let stats = self.workers.address_stats();
        let mut view = lock(&self.view);
        let record = |link: &Uplink| {
            let before = view.uplinks.iter().find(|old| old.link.name == link.name);
            let source = |private, obstacle: Option<&Obstacle>| {
                let mut earlier = before.iter().flat_map(|before| &before.sources);
                let earlier = earlier.find(|source| source.ip == private).cloned();
                let source = earlier.unwrap_or(SourceRecord::new(private));
                source.obstructed_by(obstacle.cloned(), &stats)
            };
            let lanes = self.lanes.iter().zip(&obstacles);
            let lanes = lanes.filter(|(lane, _)| lane.name == link.name);
            let mut sources = Vec::new();
            for (lane, obstacle) in lanes {
                for (private, carriage) in self.sources(lane) {
                    let obstacle = obstacle.as_ref().filter(|_| private == lane.private);
                    let mut source = source(private, obstacle);
                    source.carriage = carriage;
                    sources.push(source);
                }
            }
            let unusable = self.selection.as_ref().and_then(|s| s.obstacle(&link.name));
            let failed = failure.filter(|_| sources.is_empty()).map(Obstacle::from);
            let record = UplinkRecord {
                link: link.clone(),
                obstacle: unusable.map(Obstacle::from).or(failed),
                sources,
                earlier: before.map_or((0, 0), |before| before.earlier),
            };
            // While an `UplinkWatch` exists, logging is left to its owner.
            if view.changes.is_closed() {
                log_change(before, &record);
            }
            record
        };
        let selected = self.selection.iter().flat_map(Uplinks::uplinks);
        view.uplinks = selected.map(record).collect();
        view.own_addresses = snapshot.addresses().collect();
        view.lanes.clone_from(&self.lanes);
        view.changes.send_replace(());
    }
}

/// Logs a change in what the host reports. What the connections have seen is left out.
fn log_change(before: Option<&UplinkRecord>, now: &UplinkRecord) {
    let status = now.status(&[]);
    if before.is_none_or(|before| before.status(&[]).differs_from(&status)) {
        match status.cause {
            Some(_) => tracing::warn!("{status}"),
            None => tracing::info!("{status}"),
        }
    }
}
