//! How a contender's connections get from a client to the web server, and the proxies on the way.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::{env, fs};

use anyhow::{Context, Result};
use socket2::{SockRef, Socket};

use super::contender::{Contender, Kind};
use crate::live::helper;
use crate::live::testbed::{
    Family, Namespace, Process, Testbed, Transport, connect_socket, lan_gateway, server_ip, uplink,
};
use crate::scenario::Scenario;

const PUBLIC_PORT: u16 = 80;
const TUNNEL_PORT: u16 = 4443;
const WEB_PORT: u16 = 8000;
const FORWARD_PORT: u16 = 8002;
const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Where an application opens its connections.
#[derive(Clone)]
pub struct Entrance {
    pub host: Namespace,
    pub address: SocketAddr,
    pub transport: Transport,
    /// The only path to leave by.
    pub path: Option<usize>,
    pub cc: Option<String>,
}

/// A contender's processes, and the way in for each client.
pub struct Proxies {
    pub entrances: Vec<Entrance>,
    /// The proxy of each client, if the contender has them.
    pub clients: Vec<Process>,
    pub server: Option<Process>,
}

struct Layout<'a> {
    bed: &'a Testbed,
    scenario: &'a Scenario,
    contender: &'a Contender,
    /// With a LAN, its host is the application, and Linux's MPTCP is behind a plain proxy.
    has_lan: bool,
}

impl Entrance {
    pub fn connect(&self) -> Result<TcpStream> {
        self.connect_with(|_| Ok(()))
    }

    /// Connects a socket that `prepare` has set options on.
    pub fn connect_with(
        &self,
        prepare: impl FnOnce(&Socket) -> std::io::Result<()>,
    ) -> Result<TcpStream> {
        let socket = self.host.socket(self.transport, self.address.ip())?;
        if let Some(path) = self.path {
            socket.bind_device(Some(uplink(path).as_bytes()))?;
        }
        set_cc(&socket, self.cc.as_deref())?;
        prepare(&socket)?;
        connect_socket(socket, self.address)
    }
}

impl Proxies {
    /// Starts the proxies. The web server belongs on the listener.
    pub fn start(
        bed: &Testbed,
        scenario: &Scenario,
        contender: &Contender,
    ) -> Result<(Self, TcpListener)> {
        let layout = Layout {
            bed,
            scenario,
            contender,
            has_lan: bed.lan().is_some(),
        };
        if layout.has_lan && contender.kind == Kind::Mpstack {
            return layout.tunnel();
        }
        let (server, listener) = layout.server()?;
        let clients = (0..=scenario.clients.len()).map(|client| layout.client(client));
        let (entrances, clients): (_, Vec<_>) = clients.collect::<Result<_>>()?;
        let proxies = Self {
            entrances,
            clients: clients.into_iter().flatten().collect(),
            server,
        };
        Ok((proxies, listener))
    }
}

impl Layout<'_> {
    fn tunnel(&self) -> Result<(Proxies, TcpListener)> {
        let web = public_address(WEB_PORT);
        let listener = self.bed.server().listen(Transport::Tcp, web)?;
        let key = env::temp_dir().join(format!("mpstack-compare-{}.key", nix::unistd::gettid()));
        let key_text = key
            .to_str()
            .context("the temporary folder's name is not UTF-8")?;
        let mut keygen =
            (self.bed.server()).spawn(self.contender.settings.program(), &["keygen", key_text])?;
        keygen.wait(std::time::Duration::from_secs(10))?;

        let (address, key_file) = (public_address(TUNNEL_PORT), ["--key-file", key_text]);
        let start = || {
            let arguments = format!("server --listen {address} --allow {}/32", web.ip());
            let server = self.daemon(self.bed.server(), &arguments, &key_file)?;
            let mut arguments = format!("client --server {address} --transparent lan0");
            arguments += &self.paths();
            if self.contender.settings.datagrams {
                arguments += " --datagrams on";
            }
            let clients = (0..=self.scenario.clients.len()).map(|client| {
                let daemon = self.daemon(self.bed.client_of(client), &arguments, &key_file)?;
                Ok((self.plain_entrance(client, web), daemon))
            });
            let (entrances, clients) = clients.collect::<Result<_>>()?;
            anyhow::Ok(Proxies {
                entrances,
                clients,
                server: Some(server),
            })
        };
        let proxies = start();
        fs::remove_file(&key).with_context(|| format!("no key was made: {}", keygen.stderr()))?;
        Ok((proxies?, listener))
    }

    fn server(&self) -> Result<(Option<Process>, TcpListener)> {
        let (host, kind) = (self.bed.server(), self.contender.kind);
        let (public, backend) = (public_address(PUBLIC_PORT), (LOCALHOST, WEB_PORT).into());
        if !kind.has_daemon_server() && kind != Kind::Tcp {
            self.bed.prepare_linux_server()?;
        }
        let proxy = if kind.has_daemon_server() {
            self.daemon(host, &format!("server --expose {public}={backend}"), &[])?
        } else if self.has_lan && kind != Kind::Tcp {
            self.relay(host, &format!("--server {public} {backend}"))?
        } else {
            let listener = host.listen(kernel_transport(kind), public)?;
            set_cc(
                &SockRef::from(&listener),
                self.contender.linux_cc.as_deref(),
            )?;
            return Ok((None, listener));
        };
        Ok((Some(proxy), host.listen(Transport::Tcp, backend)?))
    }

    fn client(&self, client: usize) -> Result<(Entrance, Option<Process>)> {
        let (host, kind) = (self.bed.client_of(client), self.contender.kind);
        let public = public_address(PUBLIC_PORT);
        let local = match self.has_lan {
            true => SocketAddr::new(lan_gateway(Family::V4), FORWARD_PORT),
            false => SocketAddr::new(LOCALHOST, FORWARD_PORT),
        };
        if !kind.has_daemon_client() && kind != Kind::Tcp {
            let is_backup = |path: usize| self.scenario.paths[path].backup;
            self.bed.prepare_linux_on(client, Family::V4, is_backup)?;
        }
        let proxy = if kind.has_daemon_client() {
            let arguments = format!("client --forward {local}={public}{}", self.paths());
            self.daemon(host, &arguments, &[])?
        } else if self.has_lan && kind != Kind::Tcp {
            self.relay(host, &format!("{local} {public}"))?
        } else {
            let entrance = Entrance {
                host: host.clone(),
                address: public,
                transport: kernel_transport(kind),
                path: self.contender.only_path,
                cc: self.contender.linux_cc.clone(),
            };
            return Ok((entrance, None));
        };
        Ok((self.plain_entrance(client, local), Some(proxy)))
    }

    fn plain_entrance(&self, client: usize, address: SocketAddr) -> Entrance {
        let host = self
            .bed
            .lan_of(client)
            .unwrap_or(self.bed.client_of(client));
        Entrance {
            host: host.clone(),
            address,
            transport: Transport::Tcp,
            path: None,
            cc: None,
        }
    }

    fn paths(&self) -> String {
        let paths = self.scenario.paths.iter().enumerate();
        let flags = paths.map(|(path, spec)| {
            let backup = if spec.backup { ",backup" } else { "" };
            format!(" --path {}{backup}", uplink(path))
        });
        flags.collect()
    }

    /// `arguments` are split at spaces, and `more` are not.
    fn daemon(&self, host: &Namespace, arguments: &str, more: &[&str]) -> Result<Process> {
        let settings = &self.contender.settings;
        let arguments = format!("{arguments} {}", settings.arguments());
        let arguments: Vec<_> =
            (arguments.split_whitespace().chain(more.iter().copied())).collect();
        host.start_daemon(settings.program(), &arguments)
    }

    fn relay(&self, host: &Namespace, arguments: &str) -> Result<Process> {
        let cc = self.contender.linux_cc.as_ref();
        let cc = cc.map(|cc| format!("--cc {cc} ")).unwrap_or_default();
        helper::start(host, &format!("relay {cc}{arguments}"))
    }
}

pub fn public_address(port: u16) -> SocketAddr {
    SocketAddr::new(server_ip(Family::V4), port)
}

fn kernel_transport(kind: Kind) -> Transport {
    match kind {
        Kind::Tcp => Transport::Tcp,
        _ => Transport::Mptcp,
    }
}

pub fn set_cc(socket: &Socket, cc: Option<&str>) -> Result<()> {
    let Some(cc) = cc else { return Ok(()) };
    let result = socket.set_tcp_congestion(cc.as_bytes());
    result.with_context(|| format!("the kernel has no {cc}: try `sudo modprobe tcp_{cc}`"))
}
