//! A connection's way while `--bypass` names domains.
//!
//! Its name comes only after its handshake. Most connections are opened at the server first, as without
//! the flag, and change their way if their name says so. So only those that are bypassed can lose time,
//! and only the first to each address does.

use std::{future::pending, io, pin::pin, time::Duration};

use bytes::BytesMut;
use mpstack::{Incoming, Stream};
use tokio::{
    io::AsyncReadExt,
    time::{sleep, timeout},
};

use super::connections::turn_down;
use crate::{
    bypass::{
        Hint,
        hello::{self, Reading},
    },
    fair::Device,
    ingress::Exit,
    tunnel::message::Refusal,
};

/// Where a client is sure to speak first.
const WEB_PORTS: [u16; 4] = [80, 443, 8080, 8443];
/// A site may drop the server's SYNs. By now a browser has tried its other addresses (RFC 8305 5).
const SERVER_PATIENCE: Duration = Duration::from_secs(1);
/// How long first bytes are awaited, on those ports and on others.
const WEB_PATIENCE: Duration = Duration::from_secs(2);
const OTHER_PATIENCE: Duration = Duration::from_millis(200);
/// How long the rest of a hello is awaited: time to repair a loss on the LAN.
const HELLO_PATIENCE: Duration = Duration::from_millis(500);

pub async fn carry(exit: &Exit, incoming: Incoming, device: Device) -> io::Result<()> {
    let outer = incoming.ends().outer;
    let (to, is_web) = (outer.into(), WEB_PORTS.contains(&outer.port()));
    let mut opening = pin!(exit.open(device, &to));
    let opened = match (exit.bypass.hint(outer.ip()), is_web) {
        (Hint::Bypassed, _) | (Hint::Shared, true) => None,
        (_, true) => timeout(SERVER_PATIENCE, &mut opening).await.ok(),
        (_, false) => Some((&mut opening).await),
    };
    let mut opened = match opened {
        // A bypassed site must work while no server does.
        Some(Err(refusal)) if !is_web || refusal != Refusal::Failed => {
            turn_down(incoming, refusal);
            return Err(io::Error::other(refusal));
        }
        opened => opened,
    };

    let (mut inner, mut early) = (incoming.accept().await?, BytesMut::new());
    let no_name_comes = async {
        match &mut opened {
            Some(Ok(onward)) => onward.has_spoken().await,
            _ => sleep(if is_web { WEB_PATIENCE } else { OTHER_PATIENCE }).await,
        }
    };
    let name = tokio::select! {
        biased;
        name = read_name(&mut inner, &mut early) => name?,
        () = no_name_comes => None,
    };
    let onward = match opened {
        Some(Ok(onward)) if name.is_none() => Ok(onward),
        opened if exit.bypass.decide(device, outer.ip(), name.as_deref()) => {
            drop(opened);
            exit.open_directly(device, &to).await
        }
        Some(opened) => opened,
        None => opening.await,
    };
    let onward = onward
        .inspect_err(|_| inner.abort())
        .map_err(io::Error::other)?;
    onward
        .starting_with(early.freeze())
        .relay_inner(inner)
        .await
}

/// Leaves in `early` all that it has read. Cancel-safe.
async fn read_name(inner: &mut Stream, early: &mut BytesMut) -> io::Result<Option<String>> {
    loop {
        let has_begun = !early.is_empty();
        let stalled = async {
            if has_begun {
                sleep(HELLO_PATIENCE).await
            } else {
                pending().await
            }
        };
        early.reserve(2048);
        tokio::select! {
            read = inner.read_buf(early) => if read? == 0 {
                return Ok(None);
            },
            () = stalled => return Ok(None),
        }
        if let Reading::Complete(name) = hello::read(early) {
            return Ok(name);
        }
    }
}
