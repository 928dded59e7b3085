//! Off Linux a stack changes nothing on its host, since only the TUN carrier and interception would.

use std::io;
use std::net::{IpAddr, SocketAddr};

use mpstack_tun::{AddressPlan, Finding, Lane, Snapshot};

use super::Chore;
use crate::wire::Wire;
use crate::worker::Workers;

#[derive(Default)]
pub(crate) struct Changes(());

fn needs_linux<T>() -> io::Result<T> {
    let message = "the TUN carrier needs Linux; choose Carrier::Udp at both ends";
    Err(io::Error::new(io::ErrorKind::Unsupported, message))
}

impl Changes {
    pub(crate) fn with_device(_: bool, _: usize) -> io::Result<(Self, Vec<Wire>)> {
        needs_linux()
    }

    pub(super) fn plan(&self) -> AddressPlan {
        AddressPlan::default()
    }

    pub(super) fn lost_device(&self, _: &Snapshot) -> bool {
        false
    }

    pub(super) fn update(&mut self, _: &Snapshot, _: &[Lane]) -> io::Result<()> {
        Ok(())
    }

    pub(super) fn obstacle(&self, _: &Lane) -> Option<&Finding> {
        None
    }

    pub(super) fn expose(
        &mut self,
        _: SocketAddr,
        _: &Workers,
    ) -> io::Result<(SocketAddr, Vec<IpAddr>)> {
        needs_linux()
    }

    pub(super) fn withdraw(&mut self, _: SocketAddr) -> io::Result<()> {
        needs_linux()
    }

    pub(super) fn perform(&mut self, _: Chore) -> io::Result<bool> {
        Ok(false)
    }

    pub(super) fn restore(&mut self) -> io::Result<()> {
        Ok(())
    }
}
