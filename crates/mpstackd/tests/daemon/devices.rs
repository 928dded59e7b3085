//! Who uses the links, and who gets how much of them.

use std::{
    net::{SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use mpstack_lab::live::{
    http::{HttpClient, Transfer},
    testbed::{Link, live_test},
};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::{rig::*, udp::*};

fn web_from(rig: &Rig, source: &str) -> Result<HttpClient> {
    let source = SocketAddr::new(source.parse()?, 0);
    let to: SocketAddr = if source.is_ipv4() {
        "10.9.0.2:8000"
    } else {
        "[fd00:9::2]:8000"
    }
    .parse()?;
    let socket =
        (rig.lan()).enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None))??;
    socket.bind(&source.into())?;
    socket.connect_timeout(&to.into(), PATIENCE)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(HttpClient::new(TcpStream::from(socket)))
}

fn device<'a>(status: &'a Value, address: &str) -> &'a Value {
    let has_it = |it: &&Value| {
        it["addresses"]
            .as_array()
            .unwrap()
            .contains(&address.into())
    };
    status["devices"]
        .as_array()
        .unwrap()
        .iter()
        .find(has_it)
        .unwrap_or(&Value::Null)
}

#[test]
fn a_device_is_one_in_both_families_and_keeps_its_name_and_bytes() {
    live_test(|| {
        let (rig, name) = (Rig::new()?, "<b>\"tv\"</b>");
        rig.lan().ip("link set eth0 address 02:00:00:00:00:07")?;
        rig.add_device("10.7.0.3")?;
        std::fs::write(
            rig.file("leases"),
            format!("0 02:00:00:00:00:07 10.7.0.2 {name} *\n"),
        )?;
        let flags = format!(
            "{TRANSPARENT} --leases {} --state-dir {}",
            rig.file("leases"),
            rig.file("state")
        );
        let [_server, mut client] = start(&rig, "", &flags)?;
        rig.warmed(2)?;
        web_from(&rig, "10.7.0.2")?.get(2_000_000)?;
        web_from(&rig, "fd00:7::2")?.post(1_000_000)?;
        web_from(&rig, "10.7.0.3")?.get(500_000)?;
        let call = bind(rig.lan(), "10.7.0.2:0")?;
        for _ in 0..200 {
            outside(&call, ECHO, 1000)?;
        }

        let is_counted = |status: &Value| {
            let is_near = |figure: &Value, bytes: u64| {
                (bytes..bytes * 103 / 100).contains(&figure.as_u64().unwrap_or(0))
            };
            let (tv, other) = (device(status, "fd00:7::2"), device(status, "10.7.0.3"));
            let on_links = tv["paths"].as_array().into_iter().flatten();
            let on_links: u64 = on_links
                .filter_map(|it| it["bytes_received"].as_u64())
                .sum();
            (tv["name"] == name && other["name"] == "10.7.0.3" && tv["bytes_received"] == on_links)
                && is_near(&tv["bytes_received"], 2_200_000)
                && is_near(&tv["bytes_sent"], 1_200_000)
                && is_near(&other["bytes_received"], 500_000)
        };
        rig.client_until(is_counted)?;
        let metrics = rig
            .bed
            .client()
            .run("env -i curl -qsSf http://127.0.0.1:9100/metrics")?;
        assert!(
            metrics.contains(r#"device_received_bytes_total{device="<b>\"tv\"</b>""#),
            "{metrics}"
        );

        client.terminate()?;
        std::fs::remove_file(rig.file("leases"))?;
        let _client = rig.client(&flags)?;
        rig.client_until(is_counted).map(drop)
    });
}

#[test]
fn one_flow_gets_its_devices_share_beside_many() {
    live_test(|| {
        let cases = [("", 0.4..0.6), ("--priority 10.7.0.3=high", 0.75..0.95)];
        for (flags, expected) in cases {
            let rig = Rig::with_links([Link::emulated(4.0, 40), Link::emulated(4.0, 60)])?;
            rig.add_device("10.7.0.3")?;
            let _daemons = start(&rig, "", &format!("{TRANSPARENT} {flags}"))?;
            rig.warmed(8)?;
            let sources = ["10.7.0.3"].into_iter().chain(["10.7.0.2"; 16]);
            let downloads = sources.map(|source| Ok(Transfer::download(web_from(&rig, source)?)?));
            let downloads: Vec<_> = downloads.collect::<Result<_>>()?;
            let counts = || {
                [
                    downloads[0].received(),
                    downloads.iter().map(Transfer::received).sum(),
                ]
            };
            // Each flow's first bytes go ahead, so the shares take a while to settle.
            eventually(|| {
                let before = counts();
                thread::sleep(Duration::from_secs(3));
                let [one, all] = [0, 1].map(|it| (counts()[it] - before[it]) as f64);
                ensure!(
                    expected.contains(&(one / all)),
                    "{one} of {all} bytes with {flags:?}"
                );
                Ok(())
            })?;
        }
        Ok(())
    });
}
