//! An application that uses the tunnel as a library.

use std::{
    io::{ErrorKind, Read, Write},
    thread,
};

use anyhow::Result;
use mpstack::{Carrier, Stack};
use mpstack_lab::live::testbed::live_test;
use mpstackd::Tunnel;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    runtime,
    time::timeout,
};

use crate::rig::{PATIENCE, Rig, reset_when_acknowledged};

#[test]
fn an_application_reaches_the_internet_through_a_server() {
    const SIZE: usize = 3_000_000;
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, (backend, to)) = (rig.server("")?, rig.backend()?);
        rig.keygen("other")?;
        let [key, other] = ["key", "other"].map(|name| std::fs::read(rig.file(name)).unwrap());
        let origin = thread::spawn(move || -> Result<Vec<u8>> {
            let (mut first, mut request) = (backend.accept()?.0, vec![0; SIZE]);
            first.read_exact(&mut request)?;
            first.write_all(&request)?;
            drop(first);
            let mut second = backend.accept()?.0;
            second.read_exact(&mut [0])?;
            reset_when_acknowledged(second)?;
            let mut last = Vec::new();
            backend.accept()?.0.read_to_end(&mut last)?;
            Ok(last)
        });

        let application = async {
            let stack = Stack::builder().carrier(Carrier::Udp).build().await?;
            let tunnel = Tunnel::new(&stack, "10.9.0.2:4500", &key)?;
            let sent = Vec::from_iter((0..SIZE).map(|at| (at % 251) as u8));
            let (mut stream, mut echoed) = (tunnel.connect(&to).await?, Vec::new());
            stream.write_all(&sent).await?;
            stream.read_to_end(&mut echoed).await?;
            assert!(echoed == sent);

            let mut stream = tunnel.connect(&to).await?;
            stream.write_all(b"x").await?;
            let cut = stream.read_to_end(&mut echoed).await.unwrap_err();
            assert_eq!(cut.kind(), ErrorKind::ConnectionReset);

            let stranger = Tunnel::new(&stack, "10.9.0.2:4500", &other)?;
            for (tunnel, to, kind) in [
                (&tunnel, "127.0.0.1:1", ErrorKind::ConnectionRefused),
                (&tunnel, "10.1.1.1:80", ErrorKind::PermissionDenied),
                (&stranger, &to, ErrorKind::NotConnected),
            ] {
                assert_eq!(
                    tunnel.connect(to).await.err().map(|it| it.kind()),
                    Some(kind)
                );
            }

            // Neither drop loses a byte.
            tunnel.connect(&to).await?.write_all(&sent).await?;
            drop(tunnel);
            let last = tokio::task::spawn_blocking(|| origin.join().unwrap());
            assert!(last.await?? == sent);
            anyhow::Ok(())
        };
        rig.bed.client().enter(|| {
            let runtime = runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            runtime.block_on(async { timeout(PATIENCE, application).await? })
        })?
    });
}
