//! Two daemons joined by the tunnel, with a web server behind it.

use std::{
    fmt::Debug,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use mpstack_lab::live::{
    http::{HttpClient, HttpServer},
    testbed::{Link, Namespace, Process, Testbed, Transport, find_tool},
};
use serde_json::Value;
use socket2::SockRef;
use tempfile::TempDir;

pub const CARRIERS: [&str; 2] = ["tun", "udp"];
/// Generous, since the tests must pass on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// On the server's loopback, where only the tunnel can reach it.
pub const WEB: &str = "127.0.0.1:8000";
pub const SERVER_FLAGS: &str = "--listen 10.9.0.2:4500 --allow 127.0.0.1 --admin 9100 --drain 0";
pub const CLIENT_FLAGS: &str = "--server 10.9.0.2:4500 --socks 1080 --admin 9100 --drain 0";

pub struct Rig {
    pub bed: Testbed,
    pub web: HttpServer,
    folder: TempDir,
}

impl Rig {
    pub fn new() -> Result<Self> {
        Self::with_links([Link::Veth, Link::Veth])
    }

    /// Links that a download fills without filling the machine.
    pub fn slow() -> Result<Self> {
        Self::with_links([Link::emulated(8.0, 20), Link::emulated(8.0, 30)])
    }

    pub fn with_links([first, second]: [Link; 2]) -> Result<Self> {
        let bed = Testbed::builder()
            .path(first)
            .path(second)
            .nat(true)
            .lan(true)
            .build()?;
        let web = HttpServer::start(bed.server().listen(Transport::Tcp, "[::]:8000".parse()?)?)?;
        let rig = Self {
            bed,
            web,
            folder: TempDir::new()?,
        };
        rig.keygen("key")?;
        Ok(rig)
    }

    /// A path in the test's own folder.
    pub fn file(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Starts a daemon that has the key.
    pub fn daemon(&self, host: &Namespace, arguments: &str) -> Result<Process> {
        host.mpstackd(&format!("{arguments} --key-file {}", self.file("key")))
    }

    pub fn server(&self, flags: &str) -> Result<Process> {
        self.daemon(self.bed.server(), &format!("server {SERVER_FLAGS} {flags}"))
    }

    pub fn client(&self, flags: &str) -> Result<Process> {
        self.daemon(self.bed.client(), &format!("client {CLIENT_FLAGS} {flags}"))
    }

    pub fn lan(&self) -> &Namespace {
        self.bed.lan().expect("the rig has a LAN")
    }

    /// Makes the client a router that translates for its LAN.
    pub fn make_router(&self) -> Result<()> {
        self.bed.client().set_sysctl("net.ipv4.ip_forward", "1")?;
        self.bed.client().nft(
        "table ip home { chain out { type nat hook postrouting priority 100; ip saddr 10.7.0.0/24 masquerade; }; }",
    )
    }

    /// Gives the LAN's host a second address, and so a second device.
    pub fn add_device(&self, address: &str) -> Result<()> {
        self.lan().ip(&format!("address add {address}/24 dev eth0"))
    }

    /// Starts the daemon that a config file describes. It may name the key as `key`.
    pub fn run(&self, host: &Namespace, name: &str, config: &str) -> Result<Process> {
        std::fs::write(self.file(name), config)?;
        host.mpstackd(&format!("run --config {}", self.file(name)))
    }

    pub fn keygen(&self, name: &str) -> Result<()> {
        let command = format!("mpstackd keygen {}", self.file(name));
        self.bed.server().run(&command).map(drop)
    }

    /// Starts a daemon that has the key, and whose `/etc/resolv.conf` names only this server.
    pub fn with_name_server(&self, host: &Namespace, server: &str, line: &str) -> Result<Process> {
        let list = self.file(&format!("resolv-{server}.conf"));
        std::fs::write(&list, format!("nameserver {server}\n"))?;
        let daemon = find_tool("mpstackd")?;
        let (daemon, key) = (daemon.display(), self.file("key"));
        let script = format!(
            "mount --bind {list} /etc/resolv.conf && exec {daemon} {line} --key-file {key}"
        );
        let process = host.spawn("unshare", &["--mount", "sh", "-c", &script])?;
        process.wait_for_line("ready", PATIENCE)?;
        Ok(process)
    }

    /// The arguments with which `env` runs a browser that speaks only when it is told to.
    pub fn chromium(&self) -> Vec<String> {
        // The tests are root, if only in their namespace, and Chromium's sandbox refuses root.
        let line = format!(
            "HOME={0} chromium --headless --no-sandbox --disable-gpu --no-first-run --no-proxy-server \
             --disable-background-networking --disable-component-update --user-data-dir={0}",
            TempDir::new_in(&self.folder).unwrap().keep().display(),
        );
        line.split(' ').map(String::from).collect()
    }

    /// Drops, at the router, all that goes to this port of the server, or stops doing so.
    pub fn silence(&self, port: u16, is_silent: bool) -> Result<()> {
        self.bed.router().nft(&match is_silent {
            true => format!(
                "table inet p{port} {{ chain c {{ type filter hook forward priority 0; th dport {port} drop; th sport {port} drop; }}; }}"
            ),
            false => format!("delete table inet p{port}"),
        })
    }

    /// A listener on the server's loopback, and its address.
    pub fn backend(&self) -> Result<(TcpListener, String)> {
        let listener = self
            .bed
            .server()
            .listen(Transport::Tcp, "127.0.0.1:0".parse()?)?;
        SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
        let address = listener.local_addr()?.to_string();
        Ok((listener, address))
    }

    /// A connection to a port on the client's loopback.
    pub fn local(&self, port: u16) -> Result<TcpStream> {
        self.bed
            .client()
            .connect(Transport::Tcp, ([127, 0, 0, 1], port).into())
    }

    /// The reply code to a SOCKS5 CONNECT, and the connection.
    pub fn socks_reply(&self, to: &str) -> Result<(u8, TcpStream)> {
        self.socks_reply_at(1080, to)
    }

    pub fn socks_reply_at(&self, port: u16, to: &str) -> Result<(u8, TcpStream)> {
        let mut stream = self.local(port)?;
        stream.write_all(&socks_request(to)?)?;
        let mut replies = [0; 12];
        stream.read_exact(&mut replies)?;
        ensure!(replies[..3] == [5, 0, 5], "not SOCKS5: {replies:?}");
        Ok((replies[3], stream))
    }

    pub fn socks(&self, to: &str) -> Result<TcpStream> {
        let (code, stream) = self.socks_reply(to)?;
        ensure!(code == 0, "SOCKS5 reply {code} for {to}");
        Ok(stream)
    }

    /// Downloads on a new connection.
    pub fn fetch(&self, size: u64) -> Result<()> {
        Ok(HttpClient::new(self.socks(WEB)?).get(size)?)
    }

    /// Waits until the client's status satisfies `holds`, and returns it.
    pub fn client_until(&self, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        status_until(self.bed.client(), holds)
    }

    /// Waits until `count` connections are ready, each joined over both uplinks.
    pub fn warmed(&self, count: u64) -> Result<Value> {
        self.client_until(|status| {
            let joined = |path: usize| status["paths"][path]["subflows"].as_u64() >= Some(count);
            status["tunnel"]["warm"].as_u64() >= Some(count) && joined(0) && joined(1)
        })
    }
}

/// The greeting and the request together.
pub fn socks_request(to: &str) -> Result<Vec<u8>> {
    let (host, port) = to.rsplit_once(':').expect("a host and a port");
    let address = match to.parse() {
        Ok(SocketAddr::V4(to)) => [&[1], &to.ip().octets()[..]].concat(),
        Ok(SocketAddr::V6(to)) => [&[4], &to.ip().octets()[..]].concat(),
        Err(_) => [&[3, host.len() as u8], host.as_bytes()].concat(),
    };
    Ok([
        &[5, 1, 0, 5, 1, 0],
        &address[..],
        &port.parse::<u16>()?.to_be_bytes(),
    ]
    .concat())
}

pub fn status(host: &Namespace) -> Result<Value> {
    Ok(serde_json::from_str(
        &host.run("mpstackd status --admin 127.0.0.1:9100 --json")?,
    )?)
}

pub fn status_until(host: &Namespace, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    let start = Instant::now();
    loop {
        let status = status(host)?;
        if holds(&status) {
            return Ok(status);
        }
        if start.elapsed() > PATIENCE {
            bail!("the status never became as expected: {status:#}");
        }
        thread::sleep(Duration::from_millis(40));
    }
}

/// Reads to the end, which must be a reset and not a clean close or silence.
#[track_caller]
pub fn assert_reset(mut stream: &TcpStream) {
    let end = io::copy(&mut stream, &mut io::sink()).map_err(|error| error.kind());
    assert_eq!(end, Err(io::ErrorKind::ConnectionReset));
}

/// An HTTP head, and not a byte more.
pub fn read_head(stream: &TcpStream) -> Result<String> {
    let (mut reader, mut head) = (BufReader::with_capacity(1, stream), String::new());
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    Ok(head)
}

/// Closes with a reset, once the peer has acknowledged all that was written.
pub fn reset_when_acknowledged(stream: TcpStream) -> Result<()> {
    wait_until_acknowledged(&stream)?;
    Ok(SockRef::from(&stream).set_linger(Some(Duration::ZERO))?)
}

pub fn wait_until_acknowledged(stream: &TcpStream) -> Result<()> {
    let start = Instant::now();
    while mpstack::host::unacknowledged_bytes(stream)? > 0 && stream.peer_addr().is_ok() {
        ensure!(start.elapsed() < PATIENCE, "what was written is not taken");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Runs `work` on every case at once, and names the first that fails.
pub fn in_parallel<T: Debug + Sync>(
    cases: impl IntoIterator<Item = T>,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    let cases: Vec<_> = cases.into_iter().collect();
    thread::scope(|scope| {
        let work = &work;
        let run = |case| scope.spawn(move || work(case).with_context(|| format!("{case:?}")));
        let threads: Vec<_> = cases.iter().map(run).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

/// The first `count` seeds, or those of `MPSTACK_SEEDS=100..300`.
pub fn seeds(count: u64) -> Result<std::ops::Range<u64>> {
    let range = std::env::var("MPSTACK_SEEDS").unwrap_or(format!("0..{count}"));
    let (start, end) = range.split_once("..").unwrap_or_default();
    Ok(start.parse()?..end.parse()?)
}

/// Answers each connection with a line that names its source, and waits for it to close. Ends once
/// it is idle.
pub fn serve_sources(host: &Namespace, address: &str) -> Result<()> {
    let listener = host.listen(Transport::Tcp, address.parse()?)?;
    SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
    thread::spawn(move || {
        while let Ok((mut stream, from)) = listener.accept() {
            writeln!(
                stream,
                "{}",
                SocketAddr::new(from.ip().to_canonical(), from.port())
            )
            .ok();
            thread::spawn(move || io::copy(&mut stream, &mut io::sink()));
        }
    });
    Ok(())
}

/// The address from which [`serve_sources`] has heard this connection.
pub fn source_of(stream: &TcpStream) -> Result<SocketAddr> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(line.trim().parse()?)
}

/// A handshake that may take `patience`.
pub fn try_connect(host: &Namespace, to: &str, patience: Duration) -> io::Result<TcpStream> {
    let to = to.parse().expect("an address");
    let connect = || TcpStream::connect_timeout(&to, patience);
    let stream = host.enter(connect).map_err(io::Error::other)??;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// Tries until `attempt` succeeds, and fails with its last error.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
}
