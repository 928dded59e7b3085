//! The routes from a client to a web server that `bench` measures.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use tun_tap::{Iface, Mode};

use crate::live::helper;
use crate::live::http::{HttpClient, HttpServer};
use crate::live::testbed::{Family, Link, Process, Testbed, Transport, server_ip, uplink};
use crate::live::udp::QuicTransfer;

/// The two servers at the far end. Each value is its port there.
#[derive(Clone, Copy)]
pub enum Service {
    Bulk = 8000,
    Small = 8001,
}

const SOCKS_PORT: u16 = 1080;
const QUIC_PORT: u16 = 8443;
/// The ends of the copy loop's devices.
const LOOP_CLIENT: Ipv4Addr = Ipv4Addr::new(10, 6, 0, 1);
const LOOP_SERVER: Ipv4Addr = Ipv4Addr::new(10, 6, 0, 2);

#[derive(Clone, Debug, PartialEq)]
pub enum ChainKind {
    /// Linux's TCP with nothing in between.
    Direct,
    /// Linux's TCP through a loop that copies packets between two TUN devices without offloads.
    CopyLoop,
    /// Linux's MPTCP behind a plain proxy at each end.
    Peer,
    /// Two `mpstackd` with these flags, by `--forward` and `--expose`.
    Daemons(String),
    /// The same, over interfaces that have no offloads and so carry single packets.
    DaemonsOnPlainCards(String),
    /// Two `mpstackd` with these flags, by SOCKS5 and the encrypted tunnel.
    Tunnel(String),
    /// The same from a host in the client's LAN, by `--transparent`.
    Transparent(String),
}

/// A route, set up on two bare veth links.
pub struct Chain {
    chain_kind: ChainKind,
    pub web: HttpServer,
    _responder: Process,
    pub proxies: Vec<Process>,
    bed: Testbed,
}

impl Chain {
    pub fn start(chain_kind: &ChainKind) -> Result<Self> {
        let bed = Testbed::builder()
            .path(Link::Veth)
            .path(Link::Veth)
            .lan(matches!(chain_kind, ChainKind::Transparent(_)))
            .build()?;
        for host in [bed.client(), bed.server()] {
            // Thousands of connections a second would otherwise use up the ports.
            host.set_sysctl("net.ipv4.ip_local_port_range", "10000 65000")?;
            host.set_sysctl("net.ipv4.tcp_tw_reuse", "1")?;
        }
        let anywhere = |service: Service| SocketAddr::from((Ipv4Addr::UNSPECIFIED, service as u16));
        let web = HttpServer::start(
            bed.server()
                .listen(Transport::Tcp, anywhere(Service::Bulk))?,
        )?;
        let responder = helper::start(
            bed.server(),
            &format!("respond {}", anywhere(Service::Small)),
        )?;
        let proxies = match chain_kind {
            ChainKind::Direct => Vec::new(),
            ChainKind::CopyLoop => start_copy_loop(&bed).map(|()| Vec::new())?,
            ChainKind::Peer => start_relays(&bed)?,
            ChainKind::Daemons(flags) => start_daemons(&bed, flags)?,
            ChainKind::DaemonsOnPlainCards(flags) => {
                remove_offloads(&bed)?;
                start_daemons(&bed, flags)?
            }
            ChainKind::Tunnel(flags) | ChainKind::Transparent(flags) => start_tunnel(&bed, flags)?,
        };
        Ok(Self {
            chain_kind: chain_kind.clone(),
            web,
            _responder: responder,
            proxies,
            bed,
        })
    }

    pub fn connect(&self, service: Service) -> Result<HttpClient> {
        let port = service as u16;
        let first_hop = match self.chain_kind {
            ChainKind::Direct | ChainKind::Transparent(_) => {
                SocketAddr::new(server_ip(Family::V4), port)
            }
            ChainKind::CopyLoop => (LOOP_SERVER, port).into(),
            ChainKind::Peer | ChainKind::Daemons(_) | ChainKind::DaemonsOnPlainCards(_) => {
                local(service)
            }
            ChainKind::Tunnel(_) => (Ipv4Addr::LOCALHOST, SOCKS_PORT).into(),
        };
        let host = self.bed.lan().unwrap_or(self.bed.client());
        let mut stream = host.connect(Transport::Tcp, first_hop)?;
        if matches!(self.chain_kind, ChainKind::Tunnel(_)) {
            // RFC 1928: no authentication, then CONNECT to the server's 127.0.0.1.
            let ([high, low], mut reply) = (port.to_be_bytes(), [0; 10]);
            stream.write_all(&[5, 1, 0])?;
            stream.read_exact(&mut reply[..2])?;
            stream.write_all(&[5, 1, 0, 1, 127, 0, 0, 1, high, low])?;
            stream.read_exact(&mut reply)?;
            ensure!(reply[1] == 0, "the SOCKS5 proxy replied {}", reply[1]);
        }
        Ok(HttpClient::new(stream))
    }

    /// An endless download over QUIC: through the tunnel if the route is one, or else directly.
    pub fn quic_download(&self) -> Result<QuicTransfer> {
        let address = match self.chain_kind {
            ChainKind::Tunnel(_) => Ipv4Addr::LOCALHOST.into(),
            _ => server_ip(Family::V4),
        };
        let address = SocketAddr::new(address, QUIC_PORT);
        let client = self
            .bed
            .client()
            .bind_udp((Ipv4Addr::UNSPECIFIED, 0).into())?;
        QuicTransfer::start_via(client, self.bed.server().bind_udp(address)?, address, false)
    }

    /// The processor time of both proxies, the kernel's work on their behalf included.
    pub fn cpu_time(&self) -> Result<Duration> {
        self.proxies.iter().map(Process::cpu_time).sum()
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        if self.chain_kind == ChainKind::CopyLoop {
            // This fails the loop's reads, which ends its threads.
            for host in [self.bed.client(), self.bed.server()] {
                let _ = host.ip("link delete loop0");
            }
        }
    }
}

fn local(service: Service) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, service as u16).into()
}

/// For each service, what `format` makes of its loopback address and its public one.
fn hops(format: impl Fn(SocketAddr, SocketAddr) -> String) -> String {
    let public = |service| SocketAddr::new(server_ip(Family::V4), service as u16 + 1000);
    [Service::Bulk, Service::Small]
        .map(|service| format(local(service), public(service)))
        .join(" ")
}

fn start_daemons(bed: &Testbed, flags: &str) -> Result<Vec<Process>> {
    let expose = hops(|local, public| format!("--expose {public}={local}"));
    let forward = hops(|local, public| format!("--forward {local}={public}"));
    Ok(vec![
        bed.server().mpstackd(&format!("server {expose} {flags}"))?,
        bed.client()
            .mpstackd(&format!("client {forward} {flags}"))?,
    ])
}

fn remove_offloads(bed: &Testbed) -> Result<()> {
    let (client, server) = (bed.client(), bed.server());
    for (host, card) in [
        (client, uplink(0)),
        (client, uplink(1)),
        (server, "eth0".into()),
    ] {
        host.run(&format!(
            "ethtool -K {card} rx off tx off sg off tso off gso off gro off"
        ))?;
    }
    Ok(())
}

fn start_tunnel(bed: &Testbed, flags: &str) -> Result<Vec<Process>> {
    let key = env::temp_dir().join(format!("mpstack-bench-{}.key", std::process::id()));
    bed.server()
        .run(&format!("mpstackd keygen {}", key.display()))?;
    let (address, key_file) = (SocketAddr::new(server_ip(Family::V4), 4443), key.display());
    let both = format!("--key-file {key_file} {flags}");
    let server = format!(
        "server --listen {address} --allow 127.0.0.1 --allow {} {both}",
        address.ip()
    );
    let ways_in = format!("--socks {SOCKS_PORT} --forward-udp {QUIC_PORT}=127.0.0.1:{QUIC_PORT}");
    let lan = bed.lan().map_or("", |_| "--transparent lan0");
    let client = format!("client --server {address} {ways_in} {lan} {both}");
    let daemons = [
        bed.server().mpstackd(&server),
        bed.client().mpstackd(&client),
    ];
    fs::remove_file(&key)?;
    daemons.into_iter().collect()
}

fn start_relays(bed: &Testbed) -> Result<Vec<Process>> {
    bed.prepare_linux_client(Family::V4)?;
    bed.prepare_linux_server()?;
    let server = format!(
        "relay --server {}",
        hops(|local, public| format!("{public} {local}"))
    );
    let client = format!(
        "relay {}",
        hops(|local, public| format!("{local} {public}"))
    );
    Ok(vec![
        helper::start(bed.server(), &server)?,
        helper::start(bed.client(), &client)?,
    ])
}

fn start_copy_loop(bed: &Testbed) -> Result<()> {
    let mut devices = Vec::new();
    for (host, address) in [(bed.client(), LOOP_CLIENT), (bed.server(), LOOP_SERVER)] {
        devices.push(Arc::new(
            host.enter(|| Iface::without_packet_info("loop0", Mode::Tun))??,
        ));
        host.ip(&format!(
            "link set loop0 up txqueuelen 10000\naddress add {address}/24 dev loop0"
        ))?;
    }
    for (from, to) in [(0, 1), (1, 0)] {
        let (from, to) = (Arc::clone(&devices[from]), Arc::clone(&devices[to]));
        thread::spawn(move || {
            let mut packet = [0; 2048];
            while let Ok(length) = from.recv(&mut packet) {
                let _ = to.send(&packet[..length]);
            }
        });
    }
    Ok(())
}
