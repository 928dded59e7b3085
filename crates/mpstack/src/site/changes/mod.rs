//! What a stack has changed on a Linux host: its device, routes and firewall.

mod gate_reader;

use std::io;
use std::net::{IpAddr, SocketAddr};

use mpstack_tun::{AddressPlan, Finding, Host, Lane, Snapshot};

use self::gate_reader::GateReader;
use super::Chore;
use crate::wire::Wire;
use crate::worker::Workers;

#[derive(Default)]
pub(crate) struct Changes {
    /// The UDP carrier has none until it intercepts.
    host: Option<Host>,
    /// Present once the TUN carrier has listened beyond loopback.
    gate_reader: Option<GateReader>,
    /// The worker of its interceptor.
    pub(super) flows: Option<Workers>,
}

impl Changes {
    /// Adds a TUN device, and returns a wire for each of its queues.
    pub(crate) fn with_device(offload: bool, queues: usize) -> io::Result<(Self, Vec<Wire>)> {
        let mut changes = Self::default();
        let queues = changes.host()?.open_device(offload, queues)?;
        let wires = queues.into_iter().map(Wire::tun);
        Ok((changes, wires.collect::<io::Result<_>>()?))
    }

    pub(super) fn host(&mut self) -> io::Result<&mut Host> {
        match &mut self.host {
            Some(host) => Ok(host),
            none => Ok(none.insert(Host::claim()?)),
        }
    }

    pub(super) fn plan(&self) -> AddressPlan {
        self.host.as_ref().map(Host::plan).unwrap_or_default()
    }

    pub(super) fn lost_device(&self, snapshot: &Snapshot) -> bool {
        (self.host.as_ref()).is_some_and(|host| host.lost_device(snapshot))
    }

    /// Routes `lanes` from the device.
    pub(super) fn update(&mut self, snapshot: &Snapshot, lanes: &[Lane]) -> io::Result<()> {
        (self.host.as_mut()).map_or(Ok(()), |host| host.update(snapshot, lanes))
    }

    pub(super) fn obstacle(&self, lane: &Lane) -> Option<&Finding> {
        self.host.as_ref()?.obstacle(lane)
    }

    /// Translates a port of the host to the device. Returns the bound address and the private ones.
    pub(super) fn expose(
        &mut self,
        address: SocketAddr,
        workers: &Workers,
    ) -> io::Result<(SocketAddr, Vec<IpAddr>)> {
        if self.gate_reader.is_none() && !address.ip().is_loopback() {
            self.gate_reader = Some(GateReader::start(self.host()?, workers.clone())?);
        }
        self.host()?.expose(address)
    }

    pub(super) fn withdraw(&mut self, address: SocketAddr) -> io::Result<()> {
        self.host()?.withdraw(address)
    }

    /// Returns whether the uplinks may be affected.
    pub(super) fn perform(&mut self, chore: Chore) -> io::Result<bool> {
        match (chore, &mut self.host) {
            (Chore::StopIntercepting, Some(host)) => {
                self.flows = None;
                host.stop_intercepting().map(|()| false)
            }
            (Chore::CheckFirewall, Some(host)) => host.repair_firewall(),
            (Chore::ReviewFirewall, Some(host)) => {
                host.review_firewall();
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    pub(super) fn restore(&mut self) -> io::Result<()> {
        self.gate_reader = None;
        // Its resets need the interception's rules.
        self.flows.take().iter().for_each(Workers::stop);
        self.host.as_mut().map_or(Ok(()), Host::restore)
    }
}
