//! What a household costs its router: CPU and memory on links of a real rate, through `--transparent`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::measure::median;
use super::report::Figure;
use crate::live::http::{HttpClient, HttpServer, Transfer};
use crate::live::testbed::{Family, Link, Namespace, Process, Testbed, Transport, server_ip};
use crate::live::udp::QuicTransfer;
use crate::scenario::{PathSpec, Scenario};
use crate::target::Target::AtMost;

const PEER: &str = "wireguard-go";
const WEB_PORT: u16 = 8000;
const FLOWS: usize = 4;
/// Time for congestion control to fill the links.
const RAMP: Duration = Duration::from_secs(2);
/// Time for buffers to reach their size.
const FILLING: Duration = Duration::from_secs(10);
/// The default on a router with 128 MB.
const SMALL_MEMORY: &str = "--max-memory 32";

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Down,
    Up,
    Quic,
}

/// A LAN, its router and a server.
struct Household {
    web: HttpServer,
    /// Where the LAN reaches the server.
    site: IpAddr,
    client: Process,
    server: Process,
    bed: Testbed,
}

fn home() -> Result<Vec<PathSpec>> {
    Ok(Scenario::built_in("home")
        .context("no scenario `home`")?
        .paths)
}

/// The client's CPU time for each GB, beside that of a tunnel which only encrypts.
pub fn cpu(flags: &str, time: Duration, rounds: u32) -> Result<Vec<Figure>> {
    let fast = vec![
        PathSpec::new("cable", 150.0, 20.0),
        PathSpec::new("5g", 100.0, 40.0),
    ];
    let mut figures = Vec::new();
    for (links, paths) in [("home", home()?), ("150 + 100", fast)] {
        let both = [
            Household::on_wireguard(&paths)?,
            Household::bonded(&paths, flags, flags)?,
        ];
        for (name, load) in [
            ("TCP down", Load::Down),
            ("TCP up", Load::Up),
            ("QUIC", Load::Quic),
        ] {
            let mut samples = [Vec::new(), Vec::new()];
            for _ in 0..rounds {
                for (household, samples) in both.iter().zip(&mut samples) {
                    samples.push(household.cpu_seconds_per_gb(load, time)?);
                }
            }
            let ([peer, ours], measure) =
                (samples.map(median), format!("{links}, {name}, CPU s/GB"));
            figures.push(Figure::new(&measure, PEER, peer));
            let ours = Figure::new(&measure, "mpstack", ours).beside(PEER, peer);
            figures.push(ours.target(Some(AtMost(0.3))));
        }
    }
    Ok(figures)
}

/// Peak resident memory. The transparent modes hold no socket of the kernel's for a flow.
pub fn memory(flags: &str) -> Result<Vec<Figure>> {
    let peaks = |load, flows| {
        let household = Household::bonded(&home()?, &format!("{flags} {SMALL_MEMORY}"), flags)?;
        let _transfers = household.transfers(load, flows)?;
        sleep(FILLING);
        let megabytes = |daemon: &Process| anyhow::Ok(daemon.peak_resident_bytes()? as f64 / 1e6);
        anyhow::Ok((megabytes(&household.client)?, megabytes(&household.server)?))
    };
    let figure = |end, load, value, most| Figure::new(end, load, value).target(Some(AtMost(most)));
    let (client, server) = ("a small client, MB", "the server, MB");
    let (few, many) = (peaks(Load::Down, 128)?.1, peaks(Load::Down, 1280)?.1);
    let many = Figure::new(server, "1,280 downloads", many).beside("128", few);
    Ok(vec![
        figure(client, "300 uploads", peaks(Load::Up, 300)?.0, 48.0),
        figure(client, "2,000 downloads", peaks(Load::Down, 2000)?.0, 48.0),
        figure(server, "128 downloads", few, 60.0),
        many.target(Some(AtMost(10.0))),
    ])
}

impl Household {
    fn bonded(paths: &[PathSpec], client_flags: &str, server_flags: &str) -> Result<Self> {
        let (bed, folder, site) = (testbed(paths)?, TempDir::new()?, server_ip(Family::V4));
        let key = folder.path().join("key").display().to_string();
        bed.server().run(&format!("mpstackd keygen {key}"))?;
        let server = format!(
            "server --listen {site}:4443 --allow {site} --key-file {key} --drain 0 {server_flags}"
        );
        let client = format!(
            "client --server {site}:4443 --transparent lan0 --key-file {key} --drain 0 {client_flags}"
        );
        Ok(Self {
            web: web_server(&bed)?,
            site,
            server: bed.server().mpstackd(&server)?,
            client: bed.client().mpstackd(&client)?,
            bed,
        })
    }

    /// On one link that has the rates of all.
    fn on_wireguard(paths: &[PathSpec]) -> Result<Self> {
        let mut link = paths[0].clone();
        link.rate_mbit = paths.iter().map(|it| it.rate_mbit).sum();
        link.up_mbit = Some(
            paths
                .iter()
                .map(|it| it.up_mbit.unwrap_or(it.rate_mbit))
                .sum(),
        );
        let (bed, folder) = (testbed(&[link])?, TempDir::new()?);
        let server = WireGuard::start(bed.server(), &folder, 's', "10.6.0.1")?;
        let client = WireGuard::start(bed.client(), &folder, 'c', "10.6.0.2")?;
        server.add_peer(&client, "")?;
        client.add_peer(
            &server,
            &format!("endpoint {}:51820", server_ip(Family::V4)),
        )?;
        bed.client().set_sysctl("net.ipv4.ip_forward", "1")?;
        bed.server().ip("route replace 10.7.0.0/24 via 10.6.0.2")?;
        Ok(Self {
            web: web_server(&bed)?,
            site: Ipv4Addr::new(10, 6, 0, 1).into(),
            client: client.process,
            server: server.process,
            bed,
        })
    }

    fn lan(&self) -> &Namespace {
        self.bed.lan().expect("it was built with one")
    }

    fn transfers(&self, load: Load, count: usize) -> Result<Vec<Transfer>> {
        let connect = || {
            self.lan()
                .connect(Transport::Tcp, (self.site, WEB_PORT).into())
        };
        // All connect first, so that none waits behind the others' data.
        let streams = std::thread::scope(|scope| {
            let each = Vec::from_iter((0..count).map(|_| scope.spawn(connect)));
            each.into_iter()
                .map(|it| it.join().expect("it does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        let start = if load == Load::Up {
            Transfer::upload
        } else {
            Transfer::download
        };
        Ok(streams
            .into_iter()
            .map(HttpClient::new)
            .map(start)
            .collect::<Result<_, _>>()?)
    }

    fn cpu_seconds_per_gb(&self, load: Load, time: Duration) -> Result<f64> {
        let watch = |delivered: &dyn Fn() -> u64| {
            sleep(RAMP);
            let (bytes, cpu) = (delivered(), self.client.cpu_time()?);
            sleep(time);
            Ok((self.client.cpu_time()? - cpu).as_secs_f64() * 1e9 / (delivered() - bytes) as f64)
        };
        if load == Load::Quic {
            let client = self.lan().bind_udp((Ipv4Addr::UNSPECIFIED, 0).into())?;
            let transfer = QuicTransfer::start(
                client,
                self.bed.server().bind_udp((self.site, 0).into())?,
                false,
            )?;
            return watch(&|| transfer.received()).and_then(|cost| transfer.stop().map(|()| cost));
        }
        let transfers = self.transfers(load, FLOWS)?;
        let cost = watch(&|| {
            transfers.iter().map(Transfer::received).sum::<u64>() + self.web.uploaded_bytes()
        });
        transfers.into_iter().try_for_each(Transfer::stop)?;
        cost
    }
}

impl Drop for Household {
    /// Killed, wireguard-go would leave its socket's file behind.
    fn drop(&mut self) {
        for daemon in [&mut self.client, &mut self.server] {
            daemon.terminate().ok();
        }
    }
}

fn testbed(paths: &[PathSpec]) -> Result<Testbed> {
    let links = paths.iter().map(Link::steady);
    links
        .fold(Testbed::builder().lan(true), |bed, link| bed.path(link))
        .build()
}

fn web_server(bed: &Testbed) -> Result<HttpServer> {
    let anywhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, WEB_PORT));
    Ok(HttpServer::start(
        bed.server().listen(Transport::Tcp, anywhere)?,
    )?)
}

struct WireGuard<'a> {
    host: &'a Namespace,
    interface: String,
    public_key: String,
    process: Process,
}

impl<'a> WireGuard<'a> {
    fn start(host: &'a Namespace, folder: &TempDir, end: char, address: &str) -> Result<Self> {
        // Its control socket is a file with this name, which all namespaces share.
        let interface = format!("wg{end}{}", std::process::id());
        let process = host.spawn(PEER, &["--foreground", &interface])?;
        let key = folder.path().join(&interface);
        std::fs::write(&key, host.run("wg genkey")?)?;
        let set = format!(
            "wg set {interface} listen-port 51820 private-key {}",
            key.display()
        );
        let started = Instant::now();
        while let Err(error) = host.run(&set) {
            anyhow::ensure!(
                started.elapsed() < FILLING,
                "{error:#}: {}",
                process.stderr()
            );
            sleep(Duration::from_millis(50));
        }
        host.ip(&format!(
            "address add {address}/24 dev {interface}\nlink set {interface} up"
        ))?;
        let public_key = host
            .run(&format!("wg show {interface} public-key"))?
            .trim()
            .into();
        Ok(Self {
            host,
            interface,
            public_key,
            process,
        })
    }

    fn add_peer(&self, peer: &Self, more: &str) -> Result<()> {
        let (interface, key) = (&self.interface, &peer.public_key);
        (self.host)
            .run(&format!(
                "wg set {interface} peer {key} allowed-ips 10.0.0.0/8 {more}"
            ))
            .map(drop)
    }
}
