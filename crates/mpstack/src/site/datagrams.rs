//! The UDP sockets that datagrams need beside the TUN carrier. The UDP carrier shares its own.

use std::io;
use std::net::{IpAddr, SocketAddr};

use mpstack_tun::udp;

use super::{Backend, Site};

impl Site {
    /// Opens the UDP port at a listener's address, whose subflows arrive at `inner`. Returns the
    /// private address of a socket that it had to open.
    pub(crate) fn listen_for_datagrams(
        &mut self,
        address: SocketAddr,
        inner: Vec<IpAddr>,
    ) -> io::Result<Option<IpAddr>> {
        if self.backend != Backend::Tun || self.has_twin(address) {
            return Ok(None);
        }
        self.workers[0].update(|state, _| {
            let port =
                udp::BoundSocket::listen(address, self.plan, |ip| state.datagrams.has_socket(ip))?;
            let private = port.private_address();
            state.datagrams.add_socket(port, inner)?;
            Ok(Some(private))
        })
    }

    /// Opens a client's sockets: one at `own_host` if the server is on this host, and otherwise
    /// one for each lane, now and as lanes are added.
    pub(crate) fn dial_datagrams(&mut self, own_host: Option<IpAddr>) -> io::Result<()> {
        if self.backend != Backend::Tun {
            return Ok(());
        }
        match own_host {
            Some(private) => self.ensure_socket(private, || udp::BoundSocket::on_host(private)),
            None => {
                self.dials_datagrams = true;
                self.open_datagram_sockets();
                Ok(())
            }
        }
    }

    /// A lane without a socket shows as silent, and gets another try when a lane is added.
    pub(super) fn open_datagram_sockets(&self) {
        for lane in self.lanes.iter().filter(|_| self.dials_datagrams) {
            if let Err(error) = self.ensure_socket(lane.private, || udp::BoundSocket::on_lane(lane))
            {
                tracing::warn!("{error}");
            }
        }
    }

    fn ensure_socket(
        &self,
        private: IpAddr,
        open: impl FnOnce() -> io::Result<udp::BoundSocket>,
    ) -> io::Result<()> {
        self.workers[0].update(|state, _| match state.datagrams.has_socket(private) {
            true => Ok(()),
            false => state.datagrams.add_socket(open()?, Vec::new()),
        })
    }
}
