//! The TCP of the transparent modes.
//!
//! A SYN is answered only when its destination has been, and in the same way. A browser then tries
//! a site's other addresses when the first refuses or is silent (RFC 8305 5).

use std::{io, sync::Arc};

use mpstack::{IcmpError, Incoming, Interceptor, Verdict};

use crate::{
    fair::{Device, Owner},
    ingress::{Exit, spawn},
    tunnel::message::Refusal,
};

pub async fn serve(exit: Arc<Exit>, interceptor: Arc<Interceptor>) {
    while let Ok(incoming) = interceptor.accept().await {
        let device = exit.devices.at(incoming.ends().inner.ip());
        let verdict = super::verdict(&exit, &interceptor, incoming.ends());
        let admit = || exit.shared.admit(Owner::local(device));
        match (verdict != Verdict::Refuse).then(admit).flatten() {
            Some(share) => spawn(share, carry(exit.clone(), incoming, device, verdict)),
            None => incoming.refuse(),
        }
    }
}

async fn carry(
    exit: Arc<Exit>,
    incoming: Incoming,
    device: Device,
    verdict: Verdict,
) -> io::Result<()> {
    let to = incoming.ends().outer.into();
    let opened = match verdict {
        Verdict::Take if exit.bypass.has_domains() => {
            return Box::pin(super::named::carry(&exit, incoming, device)).await;
        }
        Verdict::Take => exit.open(device, &to).await,
        _ => Box::pin(exit.open_directly(device, &to)).await,
    };
    match opened {
        Ok(onward) => onward.relay_inner(incoming.accept().await?).await,
        Err(refusal) => {
            turn_down(incoming, refusal);
            Err(io::Error::other(refusal))
        }
    }
}

pub(super) fn turn_down(incoming: Incoming, refusal: Refusal) {
    let reporter = incoming.ends().outer.ip();
    match refusal {
        Refusal::NetworkUnreachable => incoming.fail(IcmpError::network_unreachable(reporter)),
        Refusal::HostUnreachable => incoming.fail(IcmpError::host_unreachable(reporter)),
        // The sender repeats its SYN for as long as it cares to wait.
        Refusal::TimedOut => {}
        _ => incoming.refuse(),
    }
}
