//! Pairs of sockets that are joined through each way in.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::Mutex,
};

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Process, Transport};

use crate::rig::{PATIENCE, Rig, read_head, socks_request};

const ORIGIN: &str = "10.9.0.2:8001";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// The kernel's own TCP.
    NoProxy,
    Forward,
    Socks,
    HttpConnect,
    Transparent,
    /// SOCKS5 with `--when-down direct` and no server.
    Direct,
}

pub const WAYS: [Way; 5] = [
    Way::Forward,
    Way::Socks,
    Way::HttpConnect,
    Way::Transparent,
    Way::Direct,
];

pub struct Ways<'a> {
    rig: &'a Rig,
    origin: Mutex<TcpListener>,
    _daemons: [Process; 3],
}

impl<'a> Ways<'a> {
    /// Every daemon gets `flags`.
    pub fn start(rig: &'a Rig, flags: &str) -> Result<Self> {
        let server = format!("--allow 10.9.0.2 --expose 10.9.0.2:80={ORIGIN}");
        let client = "--forward 8080=10.9.0.2:80 --http-proxy 3128 --transparent lan0 --warm 2";
        let direct = "client --server 10.9.0.2:1 --carrier udp --socks 1081 --when-down direct";
        let daemons = [
            rig.server(&format!("{server} {flags}"))?,
            rig.client(&format!("{client} {flags}"))?,
            rig.daemon(rig.bed.client(), &format!("{direct} {flags}"))?,
        ];
        let origin = rig.bed.server().listen(Transport::Tcp, ORIGIN.parse()?)?;
        socket2::SockRef::from(&origin).set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            rig,
            origin: origin.into(),
            _daemons: daemons,
        })
    }

    /// The client's socket and the origin's.
    pub fn pair(&self, way: Way) -> Result<[TcpStream; 2]> {
        let (rig, origin) = (self.rig, self.origin.lock().unwrap());
        let near = match way {
            Way::NoProxy => rig.bed.client().connect(Transport::Tcp, ORIGIN.parse()?)?,
            Way::Transparent => rig.lan().connect(Transport::Tcp, ORIGIN.parse()?)?,
            Way::Forward => rig.local(8080)?,
            Way::Socks => rig.socks(ORIGIN)?,
            Way::Direct => {
                let (mut near, mut replies) = (rig.local(1081)?, [0; 12]);
                near.write_all(&socks_request(ORIGIN)?)?;
                near.read_exact(&mut replies)?;
                ensure!(replies[3] == 0, "{replies:?}");
                near
            }
            Way::HttpConnect => {
                let mut near = rig.local(3128)?;
                write!(near, "CONNECT {ORIGIN} HTTP/1.1\r\n\r\n")?;
                ensure!(read_head(&near)?.starts_with("HTTP/1.1 200 "));
                near
            }
        };
        let (far, _) = origin.accept()?;
        far.set_read_timeout(Some(PATIENCE))?;
        far.set_write_timeout(Some(PATIENCE))?;
        Ok([near, far])
    }
}
