//! The status for a terminal.

use std::iter::{once, repeat};

use super::status::{ClientStatus, DeviceStatus, PathStatus, PublishedStatus, Status};

pub fn render(status: &Status) -> String {
    let Status {
        version,
        role,
        carrier,
        scheduler,
        cc,
        connections,
        ..
    } = status;
    let draining = if status.draining { ", draining" } else { "" };
    let mut lines = vec![
        format!(
            "mpstackd {version}: {role} on {carrier}, scheduler {scheduler}, cc {cc}{draining}"
        ),
        format!(
            "connections: {} open, {} in all, {} reset, {} refused",
            connections.open, connections.total, connections.reset, connections.refused,
        ),
    ];
    let reload = &status.reload;
    lines.extend(
        reload
            .problems
            .iter()
            .map(|problem| format!("last reload: {problem}")),
    );
    if !reload.needs_restart.is_empty() {
        lines.push(format!(
            "waiting for a restart: {}",
            reload.needs_restart.join(", ")
        ));
    }
    if let Some(tunnel) = &status.tunnel {
        let active = &tunnel.active;
        let ready = format!("{} connections ready", tunnel.warm);
        let others = tunnel
            .servers
            .iter()
            .filter(|other| other.server != active.server);
        for (server, detail) in once((active, &*ready)).chain(others.zip(repeat("in reserve"))) {
            let detail = server.error.as_deref().unwrap_or(detail);
            lines.push(format!(
                "tunnel to {}: {}, {detail}",
                server.server, server.state
            ));
        }
        if active.error.is_some() && tunnel.when_down == "direct" {
            lines.push("new connections go direct, outside the tunnel".into());
        }
    }
    lines.extend(status.transparent_error.clone());
    if let Some(datagrams) = &status.datagrams {
        lines.push(format!("datagrams: {}", datagrams.summary));
    }
    for published in &status.published {
        let cause = published.error.as_ref().map(|cause| format!(": {cause}"));
        let PublishedStatus {
            port, to, state, ..
        } = published;
        lines.push(format!(
            "port {port} to {to}: {state}{}",
            cause.unwrap_or_default()
        ));
    }
    if !status.clients.is_empty() {
        lines.push(String::new());
        lines.extend(client_table(&status.clients));
    }
    if !status.paths.is_empty() {
        lines.push(String::new());
        lines.extend(path_table(&status.paths, carrier));
        let fix =
            |path: &PathStatus| Some(format!("fix for {}: {}", path.name, path.fix.as_ref()?));
        lines.extend(status.paths.iter().filter_map(fix));
        lines.push(String::new());
        lines.extend(quality_table(&status.paths));
    } else if role == "client" {
        lines.push("no uplink has an address and a default route; try `mpstackd doctor`".into());
    }
    if !status.devices.is_empty() {
        lines.push(String::new());
        lines.extend(device_table(&status.devices));
    }
    // A name must not be able to inject terminal escapes.
    lines
        .iter()
        .map(|line| line.replace(char::is_control, "\u{fffd}") + "\n")
        .collect()
}

fn path_table(paths: &[PathStatus], carrier: &str) -> Vec<String> {
    let mut rows =
        vec![["PATH", "STATE", "RTT", "SENT", "RECEIVED", "SUBFLOWS", ""].map(String::from)];
    rows.extend(paths.iter().map(|path| {
        [
            path.label.as_ref().map_or(path.name.clone(), |label| {
                format!("{} ({label})", path.name)
            }),
            path.state.clone(),
            if path.rtt_ms > 0.0 {
                format!("{:.1} ms", path.rtt_ms)
            } else {
                "-".into()
            },
            size(path.bytes_sent),
            size(path.bytes_received),
            path.subflows.to_string(),
            match path.udp {
                Some(false) => "TCP only: UDP does not pass".into(),
                _ if path.works() && path.carrier != carrier => {
                    "inside UDP, as MPTCP does not pass".into()
                }
                _ => path.reason.clone().unwrap_or_default(),
            },
        ]
    }));
    align(&rows)
}

fn quality_table(paths: &[PathStatus]) -> Vec<String> {
    let pair = |figures: [Option<f64>; 2]| {
        figures
            .map(|it| it.map_or("-".into(), |it| format!("{it:.1}")))
            .join("/")
    };
    let heads = [
        "DOWN/UP",
        "",
        "MBIT/S",
        "CAPACITY",
        "LOSS %",
        "IDLE/LOADED MS",
        "CAP",
        "",
    ];
    let mut rows = vec![heads.map(String::from)];
    rows.extend(paths.iter().map(|path| {
        let cap = path
            .cap_bytes
            .map(|cap| format!("{} of {}", size(path.used_bytes), size(cap)));
        [
            path.name.clone(),
            String::new(),
            pair([path.down_mbit, path.up_mbit].map(|it| Some(it.into()))),
            pair([path.down_capacity_mbit, path.up_capacity_mbit].map(|it| it.map(f64::from))),
            pair([path.down_loss, path.up_loss].map(|it| Some(100.0 * it?))),
            pair([path.idle_rtt_ms, path.loaded_rtt_ms]),
            cap.unwrap_or("-".into()),
            path.warning.clone().unwrap_or_default(),
        ]
    }));
    align(&rows)
}

fn device_table(devices: &[DeviceStatus]) -> Vec<String> {
    let mut rows = vec![
        [
            "DEVICE", "PRIORITY", "MBIT/S", "SENT", "RECEIVED", "BY LINK",
        ]
        .map(String::from),
    ];
    rows.extend(devices.iter().map(|device| {
        let paths = device.paths.iter();
        let paths = paths.map(|it| {
            format!(
                "{} {}",
                it.name,
                size(it.bytes_sent.saturating_add(it.bytes_received))
            )
        });
        [
            device.name.clone(),
            device.priority.clone(),
            format!("{:.1}/{:.1}", device.down_mbit, device.up_mbit),
            size(device.bytes_sent),
            size(device.bytes_received),
            Vec::from_iter(paths).join(", "),
        ]
    }));
    align(&rows)
}

fn client_table(clients: &[ClientStatus]) -> Vec<String> {
    let mut rows = vec![
        [
            "CLIENT", "ONLINE", "LINKS", "SENT", "RECEIVED", "OPEN", "PORTS",
        ]
        .map(String::from),
    ];
    rows.extend(clients.iter().map(|client| {
        let online = client
            .online_s
            .map(|s| format!("{}:{:02}:{:02}", s / 3600, s / 60 % 60, s % 60));
        [
            client.name.clone(),
            online.unwrap_or("no".into()),
            client.links.len().to_string(),
            size(client.bytes_sent),
            size(client.bytes_received),
            client.connections.to_string(),
            client.ports.join(" "),
        ]
    }));
    align(&rows)
}

/// The first two columns and the last are text, and the rest figures.
pub fn align<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [_; N] = std::array::from_fn(width);
    let cell = |(column, text): (usize, &String)| match column {
        2.. if column < N - 1 => format!("{text:>0$}  ", widths[column]),
        _ => format!("{text:<0$}  ", widths[column]),
    };
    rows.iter()
        .map(|row| {
            row.iter()
                .enumerate()
                .map(cell)
                .collect::<String>()
                .trim_end()
                .into()
        })
        .collect()
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_says_why_a_path_is_unused() {
        let paths = serde_json::from_str::<Vec<PathStatus>>(
            r#"[{"name": "wan1", "state": "up", "rtt_ms": 20.44, "bytes_received": 1500000, "subflows": 8},
                {"name": "lte", "state": "silent", "reason": "nothing comes back", "bytes_sent": 999}]"#,
        );
        let expected = [
            "PATH  STATE       RTT   SENT  RECEIVED  SUBFLOWS",
            "wan1  up      20.4 ms    0 B    1.5 MB         8",
            "lte   silent        -  999 B       0 B         0  nothing comes back",
        ];
        assert_eq!(path_table(&paths.unwrap(), ""), expected);
    }
}
