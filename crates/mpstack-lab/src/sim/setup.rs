//! One run: a scenario's links, one workload, one scheduler and one seed.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use mpstack_core::{CongestionControl, ConnectionConfig, EndpointConfig, IdleRestart};
use mpstack_sched::SchedulerFactory;
use mpstack_sim::{Network, Path, Side, Socket};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{linux_buffers, small_queues};
use crate::scenario::{Bottleneck, Scenario, Workload};

const JOIN_LIMIT: Duration = Duration::from_secs(120);
/// More than any bulk transfer gets through.
pub(super) const ENDLESS: u64 = 1 << 60;

/// Everything that decides a run. The same setup gives the same outcome.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The paths and events. Its workload is ignored, and [`Setup::new`] copies its transport
    /// settings into `config` and `endpoint`.
    pub scenario: Scenario,
    /// The traffic.
    pub workload: Workload,
    /// The connections' settings at both ends.
    pub config: ConnectionConfig,
    /// Both hosts' settings.
    pub endpoint: EndpointConfig,
    /// Added to the scenario's seed. Runs after the first start at a random place in each trace.
    pub run: u32,
    /// Whether the sender declares each object's size, as the daemon does for HTTP.
    pub declare: bool,
    /// With `false`, the workload and its clock start with the first SYN.
    pub wait_for_joins: bool,
    /// Bytes sent untimed on each connection before the workload.
    pub warm_up_bytes: u64,
    /// Queue lengths in packets, by path, which a change of rate leaves alone. Paths beyond the
    /// list keep the scenario's queue.
    pub queue_packets: Vec<usize>,
    /// Whether to record a [`Timeline`](super::Timeline).
    pub timeline: bool,
    /// Where to write the client's packets.
    pub pcap: Option<PathBuf>,
    /// Whether each connection of a household or burst controls its paths alone, outside a group.
    pub independent: bool,
    /// Whether to record [`Outcome::link_log`].
    pub link_log: bool,
    /// The path of [`Setup::plain_tcp`].
    pub only_path: Option<usize>,
    /// Whether each flow opens a connection of its own, as it would without the daemon.
    pub no_tunnel: bool,
}

impl Setup {
    /// The first run of a workload, with the scenario's congestion control and buffers.
    pub fn new(
        scenario: &Scenario,
        workload: &Workload,
        scheduler: impl Into<SchedulerFactory>,
    ) -> Self {
        let scheduler = match scenario.tcp.small_queues {
            true => small_queues::throttled(scheduler.into()),
            false => scheduler.into(),
        };
        let mut config = ConnectionConfig::default()
            .scheduler(scheduler)
            .congestion_control(scenario.cc.unwrap_or_default())
            .pacing(scenario.tcp.pacing);
        if scenario.tcp.idle_reset {
            config = config.idle_restart(IdleRestart::Reset);
        }
        if scenario.tcp.linux_buffers {
            config = linux_buffers::at_first(config);
        }
        if let Some(bytes) = scenario.send_buffer {
            config = config.send_buffer(bytes);
        }
        if let Some(bytes) = scenario.receive_buffer {
            config = config.receive_buffer(bytes);
        }
        Self {
            scenario: scenario.clone(),
            workload: workload.clone(),
            config,
            endpoint: EndpointConfig::default().share_path_estimates(scenario.tcp.share_estimates),
            run: 0,
            declare: true,
            wait_for_joins: scenario.tcp.wait_for_joins,
            warm_up_bytes: 0,
            queue_packets: Vec::new(),
            timeline: false,
            pcap: None,
            independent: false,
            link_log: false,
            only_path: None,
            no_tunnel: false,
        }
    }

    /// Plain TCP on one of the paths, with everything else the same.
    pub fn plain_tcp(mut self, path: usize) -> Self {
        let ip = self.network().client_ip(path);
        self.config = self.config.multipath(false).local_ip(ip);
        self.only_path = Some(path);
        self
    }

    /// One of the paths as a household without mpstack has it: CUBIC and plain UDP.
    pub fn link_alone(self, path: usize) -> Self {
        let mut setup = self.plain_tcp(path);
        setup.config = setup.config.congestion_control(CongestionControl::Cubic);
        setup.no_tunnel = true;
        setup
    }

    pub(super) fn network(&self) -> Network {
        let seed = self.scenario.seed.wrapping_add(self.run.into());
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let paths = self.scenario.paths.iter().enumerate().map(|(index, spec)| {
            let period = spec.trace_period(false).or(spec.trace_period(true));
            let period = period.filter(|_| self.run > 0);
            let offset = period.map_or(Duration::ZERO, |period| period.mul_f64(rng.random()));
            let mut path = Path::from_links(spec.downlink(offset), spec.uplink(offset));
            if let Some(&packets) = self.queue_packets.get(index) {
                path = path.links(|link| link.queue_packets(packets));
            }
            // A household's queue is in its modem, where the client cannot see it.
            (path.backup(spec.backup)).local_queue(!self.workload.has_many_flows())
        });
        let mut builder = Network::builder()
            .seed(seed)
            .paths(paths)
            .neighbours((self.scenario.clients.len() + self.scenario.rivals.len()) as u8)
            .config(self.config.clone());
        if let Some([down, up]) = self.scenario.bottleneck.map(Bottleneck::links) {
            builder = builder.bottleneck_links(down, up);
        }
        let hosts = Side::BOTH.into_iter();
        hosts
            .fold(builder, |builder, side| {
                builder.endpoint(side, self.endpoint.clone())
            })
            .build()
    }

    /// The settings of one client's connections. Plain TCP keeps to its path on every client.
    pub(super) fn config_of(&self, net: &Network, client: u8) -> ConnectionConfig {
        match self.only_path {
            Some(path) => self.config.clone().local_ip(net.ip_of(client, path)),
            None => self.config.clone(),
        }
    }

    /// Opens the workload's connections, and returns the ends that send its data.
    pub(super) fn connect(
        &self,
        net: &mut Network,
        connections: usize,
        upload: bool,
    ) -> Result<Vec<Socket>> {
        let mut senders = Vec::new();
        for _ in 0..connections {
            let (client, server) = net.connect()?;
            let sender = if upload { client } else { server };
            linux_buffers::tune(net, sender, &self.scenario);
            senders.push(sender);
        }
        for &sender in senders.iter().filter(|_| self.wait_for_joins) {
            wait_for_joins(net, sender)?;
        }
        for &sender in senders.iter().filter(|_| self.warm_up_bytes > 0) {
            net.transfer(sender, self.warm_up_bytes)?;
        }
        Ok(senders)
    }
}

pub(super) fn wait_for_joins(net: &mut Network, socket: Socket) -> Result<()> {
    let is_decided = |net: &mut Network| net.is_joined(socket) || net.failed(socket).is_err();
    let joined = net.run_for_or_until(JOIN_LIMIT, is_decided)?;
    net.failed(socket)?;
    if !joined {
        bail!(
            "not every path joined within {JOIN_LIMIT:?}: one loses too much, or its round trip is over 6 s"
        );
    }
    Ok(())
}
