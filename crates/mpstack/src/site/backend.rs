//! What a site runs on.

use mpstack_tun::Host;

pub(crate) enum Backend {
    Tun(Host),
    /// It has a host once it intercepts.
    Udp(Option<Host>),
    Memory,
}

impl Backend {
    /// What the stack has changed on its host, if anything.
    pub(super) fn host(&mut self) -> Option<&mut Host> {
        match self {
            Self::Tun(host) | Self::Udp(Some(host)) => Some(host),
            Self::Udp(None) | Self::Memory => None,
        }
    }

    pub(super) fn is_memory(&self) -> bool {
        matches!(self, Self::Memory)
    }
}
