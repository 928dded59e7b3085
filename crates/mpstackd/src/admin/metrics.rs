//! The status as Prometheus metrics.

use std::{collections::BTreeMap, fmt};

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, text::encode},
    metrics::{MetricType, TypedMetric, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use super::datagrams::DatagramStatus;
use super::status::{ClientStatus, DeviceStatus, PathStatus, Status};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

/// A family whose values are known. The crate's own needs 64-bit atomics, which MIPS routers lack.
#[derive(Debug)]
struct Samples<M>(BTreeMap<Labels, M>);

impl<M: EncodeMetric + TypedMetric> EncodeMetric for Samples<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let mut samples = self.0.iter();
        samples.try_for_each(|(labels, value)| value.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub fn render(status: &Status) -> String {
    let mut metrics = Metrics(Registry::with_prefix("mpstackd"));
    let settings = vec![
        ("version", status.version.clone()),
        ("role", status.role.clone()),
        ("carrier", status.carrier.clone()),
        ("scheduler", status.scheduler.clone()),
        ("cc", status.cc.clone()),
    ];
    metrics.gauges("settings", "The settings in effect", [(settings, 1.0)]);
    metrics.gauge("uptime_seconds", "Time since the start", status.uptime_s);
    metrics.paths(&status.paths);
    metrics.quality(&status.paths);
    metrics.clients(&status.clients);
    metrics.devices(&status.devices);
    let published = status.published.iter();
    let published =
        published.map(|it| (vec![("port", it.port.clone())], f64::from(it.state == "up")));
    metrics.gauges(
        "published_up",
        "Whether the server has opened the port",
        published,
    );

    if let Some(tunnel) = &status.tunnel {
        let up = tunnel.servers.iter().map(|server| {
            let label = vec![("server", server.server.clone())];
            (label, f64::from(server.state == "up"))
        });
        metrics.gauges("tunnel_up", "Whether the server answers", up);
        metrics.gauge(
            "tunnel_warm",
            "Connections that wait for a flow",
            tunnel.warm as f64,
        );
    }
    if let Some(datagrams) = &status.datagrams {
        metrics.datagrams(datagrams, &status.paths);
    }
    let (connections, objects) = (&status.connections, &status.objects);
    metrics.gauge(
        "connections_open",
        "Connections being relayed",
        connections.open as f64,
    );
    metrics.gauge(
        "connections_limit",
        "The most that may be open",
        connections.limit as f64,
    );
    metrics.counter("connections", "Connections relayed", connections.total);
    metrics.counter(
        "connections_reset",
        "Connections that ended in a reset",
        connections.reset,
    );
    metrics.counter(
        "connections_refused",
        "Connections refused at the limit",
        connections.refused,
    );
    metrics.counter(
        "objects_declared",
        "Objects declared to the scheduler",
        objects.declared,
    );
    metrics.counter("object_bytes", "The sum of their sizes", objects.bytes);
    let events = status
        .counters
        .iter()
        .map(|(name, &count)| (vec![("event", name.clone())], count));
    metrics.counters(
        "events",
        "Protocol events, such as malformed packets and fallbacks",
        events,
    );

    let mut text = String::new();
    encode(&mut text, &metrics.0).map_or_else(|_| String::new(), |()| text)
}

struct Metrics(Registry);

impl Metrics {
    fn paths(&mut self, paths: &[PathStatus]) {
        let label = |path: &PathStatus| vec![("path", path.name.clone())];
        let states = paths.iter().map(|path| {
            let why = [
                ("state", path.state.clone()),
                ("reason", path.reason.clone().unwrap_or_default()),
            ];
            ([label(path), why.into()].concat(), 1.0)
        });
        self.gauges(
            "path_state",
            "The uplink's state, and why it is unused",
            states,
        );
        let up = paths
            .iter()
            .map(|path| (label(path), f64::from(path.works())));
        self.gauges("path_up", "Whether the uplink works", up);
        let measured = paths.iter().filter(|path| path.rtt_ms > 0.0);
        self.gauges(
            "path_rtt_seconds",
            "Round-trip time",
            measured.map(|path| (label(path), path.rtt_ms / 1e3)),
        );
        self.gauges(
            "path_subflows",
            "Subflows",
            paths.iter().map(|path| (label(path), path.subflows as f64)),
        );
        self.counters(
            "path_sent_bytes",
            "Payload sent",
            paths.iter().map(|path| (label(path), path.bytes_sent)),
        );
        let received = paths.iter().map(|path| (label(path), path.bytes_received));
        self.counters("path_received_bytes", "Payload received", received);
    }

    fn quality(&mut self, paths: &[PathStatus]) {
        type Figure = fn(&PathStatus) -> Option<f64>;
        fn bytes(mbit: Option<f32>) -> Option<f64> {
            Some((f64::from(mbit?) * 125e3).round())
        }
        let figures: [(_, _, Figure); _] = [
            (
                "path_down_capacity_bytes_per_second",
                "Estimated by the server",
                |it| bytes(it.down_capacity_mbit),
            ),
            (
                "path_up_capacity_bytes_per_second",
                "Estimated by the client",
                |it| bytes(it.up_capacity_mbit),
            ),
            (
                "path_down_loss_ratio",
                "Recent loss towards the client",
                |it| it.down_loss,
            ),
            (
                "path_up_loss_ratio",
                "Recent loss towards the server",
                |it| it.up_loss,
            ),
            (
                "path_idle_rtt_seconds",
                "The lowest recent round trip",
                |it| Some(it.idle_rtt_ms? / 1e3),
            ),
            (
                "path_loaded_rtt_seconds",
                "The round trip when last loaded",
                |it| Some(it.loaded_rtt_ms? / 1e3),
            ),
            ("path_used_bytes", "By the interface's counters", |it| {
                Some(it.used_bytes as f64)
            }),
            ("path_cap_bytes", "The cap", |it| Some(it.cap_bytes? as f64)),
            ("path_warning", "Whether it is slow or near its cap", |it| {
                Some(it.warning.is_some().into())
            }),
        ];
        for (name, help, figure) in figures {
            let sample =
                |path: &PathStatus| Some((vec![("path", path.name.clone())], figure(path)?));
            self.gauges(name, help, paths.iter().filter_map(sample));
        }
    }

    fn clients(&mut self, clients: &[ClientStatus]) {
        let each = |value: fn(&ClientStatus) -> u64| {
            let sample =
                move |client: &ClientStatus| (vec![("client", client.name.clone())], value(client));
            clients.iter().map(sample)
        };
        let level = |value| each(value).map(|(labels, value)| (labels, value as f64));
        self.gauges(
            "client_links",
            "Its addresses that answer; 0 while it is offline",
            level(|it| it.links.len() as u64),
        );
        self.gauges(
            "client_connections",
            "Its connections being relayed",
            level(|it| it.connections as u64),
        );
        self.counters(
            "client_sent_bytes",
            "Payload sent to it",
            each(|it| it.bytes_sent),
        );
        self.counters(
            "client_received_bytes",
            "Payload received from it",
            each(|it| it.bytes_received),
        );
    }

    fn devices(&mut self, devices: &[DeviceStatus]) {
        let label = |device: &DeviceStatus| {
            vec![("device", device.name.clone()), ("id", device.id.clone())]
        };
        for (way, name, rate) in [(0, "sent", "up"), (1, "received", "down")] {
            let bytes = devices.iter().flat_map(|device| {
                device.paths.iter().map(move |path| {
                    let labels = [label(device), vec![("path", path.name.clone())]].concat();
                    (labels, [path.bytes_sent, path.bytes_received][way])
                })
            });
            self.counters(
                &format!("device_{name}_bytes"),
                "Its payload in this period",
                bytes,
            );
            let rates = devices.iter().map(|it| {
                (
                    label(it),
                    (f64::from([it.up_mbit, it.down_mbit][way]) * 125e3).round(),
                )
            });
            self.gauges(
                &format!("device_{rate}_bytes_per_second"),
                "Over the last second",
                rates,
            );
        }
    }

    fn datagrams(&mut self, datagrams: &DatagramStatus, paths: &[PathStatus]) {
        self.gauge(
            "datagram_flows",
            "Inner sources of UDP and ping",
            datagrams.flows as f64,
        );
        let counts = datagrams.counts.iter();
        let counts = counts.map(|(name, &count)| (vec![("event", name.clone())], count));
        self.counters("datagrams", "What became of datagrams", counts);
        let wait = ConstCounter::new(datagrams.reorder_wait_s);
        self.0.register(
            "datagram_reorder_wait_seconds",
            "Time spent waiting for earlier datagrams",
            wait,
        );
        let passes =
            |path: &PathStatus| Some((vec![("path", path.name.clone())], f64::from(path.udp?)));
        self.gauges(
            "path_udp",
            "Whether UDP passes on the uplink",
            paths.iter().filter_map(passes),
        );
    }

    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    fn gauges(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let samples = samples.into_iter();
        let samples = samples.map(|(labels, value)| (labels, ConstGauge::new(value)));
        self.0.register(name, help, Samples(samples.collect()));
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let samples = samples.into_iter();
        let samples = samples.map(|(labels, value)| (labels, ConstCounter::new(value)));
        self.0.register(name, help, Samples(samples.collect()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_break_out_of_its_label() {
        let path = PathStatus {
            name: "a\"} 1\n\\<b>".into(),
            bytes_sent: 7,
            ..PathStatus::default()
        };
        let text = render(&Status {
            paths: vec![path],
            ..Status::default()
        });
        let expected = r#"mpstackd_path_sent_bytes_total{path="a\"} 1\n\\<b>"} 7"#;
        assert!(text.lines().any(|line| line == expected), "{text}");
    }
}
