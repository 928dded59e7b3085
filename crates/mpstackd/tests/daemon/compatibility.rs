//! Each end against a peer that speaks only the first release's part of the wire format.
//!
//! The peer spells its messages out in bytes, as `docs/tunnel.md` gives them.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result};
use mpstack_lab::live::testbed::{Transport, live_test};
use mpstackd::parsers::{
    Key,
    handshake::{self, Cipher, Initiator},
    records::{MAX_SEALED, Records},
};

use crate::rig::{PATIENCE, Rig, status};

pub struct OldPeer(TcpStream, Records);

impl OldPeer {
    pub fn connect(rig: &Rig, key_file: &str) -> Result<Self> {
        let key = Key::parse(&fs::read(rig.file(key_file))?)?;
        let server = "10.9.0.2:4500".parse()?;
        let mut stream = rig.bed.client().connect(Transport::Mptcp, server)?;
        let (initiator, hello) = Initiator::new(&key, Cipher::ChaCha)?;
        let mut welcome = [0; 48];
        stream.write_all(&hello)?;
        stream.read_exact(&mut welcome)?;
        Ok(Self(stream, initiator.finish(&welcome)?))
    }

    pub fn send(&mut self, plain: &[u8]) -> Result<()> {
        let mut sealed = [0; 2 + MAX_SEALED];
        let len = self.1.seal(plain, &mut sealed)?;
        Ok(self.0.write_all(&sealed[..len])?)
    }

    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let (mut byte, mut plain) = ([0], [0; MAX_SEALED]);
        loop {
            self.0.read_exact(&mut byte)?;
            if let Some(len) = self.1.open(&mut &byte[..], &mut plain)? {
                return Ok(plain[..len].into());
            }
        }
    }

    /// Echoes every flow. It reports each hello or request that it does not know, and closes.
    fn serve(mut stream: TcpStream, key: &Key, unknown: &mpsc::Sender<Vec<u8>>) -> Result<()> {
        let mut hello = [0; 50];
        stream.read_exact(&mut hello)?;
        let Ok((records, welcome)) = handshake::respond(key, &hello) else {
            return Ok(unknown.send(hello[..1].into())?);
        };
        stream.write_all(&welcome)?;
        let mut peer = Self(stream, records);
        loop {
            match &peer.receive()?[..] {
                [0] => peer.send(&[0])?,
                [1, _, _, _, ..] => {
                    peer.send(&[0])?;
                    while let data @ [_, ..] = &peer.receive()?[..] {
                        peer.send(data)?;
                    }
                    peer.send(&[])?;
                }
                request => return Ok(unknown.send(request.into())?),
            }
        }
    }
}

#[test]
fn an_old_client_is_served() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, (backend, _)) = (rig.server("")?, rig.backend()?);
        let mut client = OldPeer::connect(&rig, "key")?;

        let port = backend.local_addr()?.port().to_be_bytes();
        for _ in 0..2 {
            for (request, answer) in [
                (vec![0], 0),
                ([&[1], &port[..], b"10.9.0.2"].concat(), 2),
                ([&[1], &port[..], b"127.0.0.1"].concat(), 0),
            ] {
                client.send(&request)?;
                assert_eq!(client.receive()?, [answer]);
            }
            client.send(b"question")?;
            client.send(&[])?;
            let (mut origin, mut question) = (backend.accept()?.0, Vec::new());
            origin.read_to_end(&mut question)?;
            origin.write_all(&question)?;
            drop(origin);
            assert_eq!(
                [client.receive()?, client.receive()?],
                [&b"question"[..], b""]
            );
        }
        Ok(())
    });
}

#[test]
fn an_old_server_is_asked_once_and_then_offered_everything() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.bed.prepare_linux_server()?;
        let listener = rig
            .bed
            .server()
            .listen(Transport::Mptcp, "10.9.0.2:4500".parse()?)?;
        let key = Key::parse(&fs::read(rig.file("key"))?)?;
        let (report, unknown) = mpsc::channel();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (key, report) = (key.clone(), report.clone());
                thread::spawn(move || OldPeer::serve(stream, &key, &report));
            }
        });

        let client = rig.client("--transparent lan0 --warm 2")?;
        rig.client_until(|status| status["tunnel"]["warm"] == 2)?;
        let modem = "192.168.100.1:80";
        let from_lan = rig.lan().connect(Transport::Tcp, modem.parse()?)?;
        for mut flow in [from_lan, rig.socks(modem)?, rig.socks(modem)?] {
            let mut echo = [0; 5];
            flow.write_all(b"hello")?;
            flow.read_exact(&mut echo)?;
            assert_eq!(&echo, b"hello");
        }
        assert_eq!(unknown.recv_timeout(PATIENCE).context("never asked")?, [2]);
        assert!(unknown.try_recv().is_err());
        assert_eq!(status(rig.bed.client())?["tunnel"]["state"], "up");
        assert!(!client.stderr().contains("is down"), "{}", client.stderr());
        Ok(())
    });
}
