//! Peers that speak another version of the tunnel, or pretend to.

use std::io::{Read, Write};

use anyhow::Result;
use mpstack_lab::live::testbed::{Transport, live_test};
use mpstackd::parsers::handshake::VERSION;

use crate::rig::{PATIENCE, Rig};

#[test]
fn a_server_names_its_clients_version_and_tells_it_its_own() {
    live_test(|| {
        let rig = Rig::new()?;
        for version in [1, VERSION - 1, VERSION + 1] {
            let mut server = rig.server("")?;
            let mut peer = (rig.bed.router()).connect(Transport::Tcp, "10.9.0.2:4500".parse()?)?;
            peer.write_all(&[[version, 1].as_slice(), &[7; 48]].concat())?;
            let mut verdict = [0; 2];
            peer.read_exact(&mut verdict)?;
            assert_eq!(verdict[0], VERSION);
            server.wait_for_log(&format!("version {version}"), PATIENCE)?;
            server.terminate()?;
        }
        Ok(())
    });
}

/// Anybody on the path can break off a handshake or answer it.
#[test]
fn a_client_names_the_cause_and_never_offers_less() {
    live_test(|| {
        let rig = Rig::new()?;
        let impostor = (rig.bed.server()).listen(Transport::Tcp, "10.9.0.2:4500".parse()?)?;
        let client = rig.client("--warm 1")?;
        let answer = |verdict: &[u8]| -> Result<()> {
            let (mut stream, mut hello) = (impostor.accept()?.0, [0; 58]);
            stream.read_exact(&mut hello)?;
            assert_eq!(hello[0], VERSION);
            Ok(stream.write_all(verdict)?)
        };
        let newer = format!("version {}", VERSION + 1);
        for (verdict, cause) in [
            (&[][..], "run the same release at both ends"),
            (&[VERSION + 1, 1], &newer),
            (&[VERSION, 1], "key"),
        ] {
            (0..3).try_for_each(|_| answer(verdict))?;
            client.wait_for_log(cause, PATIENCE)?;
        }
        Ok(())
    });
}
