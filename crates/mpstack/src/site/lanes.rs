//! Following the uplinks as they come, go and change.

use std::io;

use mpstack_tun::{Lane, PathSpec, Snapshot, Uplink, Uplinks, udp};

use super::{Backend, Site, in_memory, require_interfaces, unsupported};
use crate::lock;
use crate::status::{Obstacle, SourceRecord, UplinkRecord};
use crate::worker::Source;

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
            self.remove_lane(&lane);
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
                        None => udp::Port::on_lane(lane),
                    })?;
                }
                self.lanes.push(lane.clone());
                self.open_datagram_sockets();
            }
        }
        let Lane {
            private,
            public,
            backup,
            ..
        } = *lane;
        let mtu = self.inner_mtu(lane.mtu);
        self.workers.add_source(&Source {
            private,
            public,
            mtu,
            backup,
            metered: lane.metered,
            link: Some(lane.uplink_id()),
            uplink: true,
        });
        for worker in self.workers.iter() {
            if let Some(reader) = self.platform.queue_reader(lane)? {
                worker.lock().local_queues.watch(private, reader);
            }
        }
        Ok(())
    }

    fn remove_lane(&self, lane: &Lane) {
        let mut view = lock(&self.view);
        let record = view.uplinks.iter_mut().find(|record| {
            record
                .sources
                .iter()
                .any(|source| source.ip == lane.private)
        });
        if let Some(record) = record {
            let all = self.workers.address_stats();
            for (stats, _) in all.iter().filter(|(stats, _)| stats.ip == lane.private) {
                record.earlier.0 += stats.bytes_sent;
                record.earlier.1 += stats.bytes_received;
            }
            record.sources.retain(|source| source.ip != lane.private);
        }
        self.workers.remove_source(lane.private);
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
            let source = |(lane, obstacle): (&Lane, &Option<Obstacle>)| {
                let mut earlier = before.iter().flat_map(|before| &before.sources);
                let earlier = earlier.find(|source| source.ip == lane.private).cloned();
                let source = earlier.unwrap_or(SourceRecord::new(lane.private));
                source.obstructed_by(obstacle.clone(), &stats)
            };
            let lanes = self.lanes.iter().zip(&obstacles);
            let sources: Vec<_> = lanes
                .filter(|(lane, _)| lane.name == link.name)
                .map(source)
                .collect();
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
