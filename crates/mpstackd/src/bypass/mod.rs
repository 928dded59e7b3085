//! `--bypass` by domain and port, and `--bypass-source` by hardware address. The firewall takes these
//! flows like any other, and they are then led out over a link. Ranges never get this far.
//!
//! The name that a flow gives decides. One that gives none goes by what DNS has said of its address.

mod answers;
mod datagrams;
pub mod hello;
pub mod quic;

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
};

use tokio::sync::watch;

use crate::{config::ClientSettings, devices::Devices, fair::Device, lock};
use answers::Answers;
pub use answers::Hint;
pub use datagrams::Sorter;

pub struct Bypass {
    settings: watch::Receiver<ClientSettings>,
    devices: Arc<Devices>,
    answers: Mutex<Answers>,
}

/// Whether `name` is `domain` or lies under it. Both are in lower case, and "" is the root.
pub fn is_within(name: &str, domain: &str) -> bool {
    let head = name.strip_suffix(domain);
    domain.is_empty() || head.is_some_and(|head| head.is_empty() || head.ends_with('.'))
}

impl Bypass {
    pub fn new(settings: watch::Receiver<ClientSettings>, devices: Arc<Devices>) -> Arc<Self> {
        let answers = Mutex::default();
        Arc::new(Self {
            settings,
            devices,
            answers,
        })
    }

    pub fn has_domains(&self) -> bool {
        !self.settings.borrow().bypass_domains.is_empty()
    }

    /// Whether it is bypassed whatever its name.
    pub fn covers_flow(&self, from: IpAddr, to: SocketAddr) -> bool {
        let (has_port, has_macs) = {
            let settings = self.settings.borrow();
            (
                settings.bypass_ports.contains(&to.port()),
                !settings.bypass_macs.is_empty(),
            )
        };
        has_port || (has_macs && self.devices.is_bypassed(self.devices.at(from)))
    }

    pub fn covers_name(&self, name: &str) -> bool {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        let domains = &self.settings.borrow().bypass_domains;
        domains.iter().any(|domain| is_within(&name, domain))
    }

    pub fn hint(&self, ip: IpAddr) -> Hint {
        lock(&self.answers).hint(ip, |name| self.covers_name(name))
    }

    /// For a flow that has given this name, or is known to give none.
    pub fn decide(&self, device: Device, to: IpAddr, name: Option<&str>) -> bool {
        let Some(name) = name else {
            return self.hint(to) == Hint::Bypassed;
        };
        let is_covered = self.covers_name(name);
        lock(&self.answers).note_flow(device, to, name, is_covered);
        is_covered
    }

    /// Takes a DNS answer on its way to `asker`.
    pub fn observe(&self, asker: IpAddr, answer: &[u8]) {
        let device = self.devices.at(asker);
        lock(&self.answers).note_answer(device, answer, |name| self.covers_name(name));
    }
}

#[test]
fn only_whole_labels_make_a_domain() {
    let domains = [
        "",
        "com",
        "example.com",
        "vps.example.com",
        "ample.com",
        "www.example.com",
    ];
    let within = domains.map(|it| is_within("vps.example.com", it));
    assert_eq!(within, [true, true, true, true, false, false]);
}
