//! An endless transfer over quinn's QUIC.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use quinn_proto::{
    ClientConfig, Connection, ConnectionHandle, DatagramEvent, Dir, Endpoint, ServerConfig,
    StreamId, TransportConfig,
};
use rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer};

use super::{ADDRESSES, Peer, Tally, hystart};
use crate::scenario::QuicControl;

const SERVER_NAME: &str = "lab.test";
/// Enough that flow control never limits the rate on the lab's links.
const WINDOW: u32 = 16 << 20;
static ZEROS: [u8; 1 << 16] = [0; _];

struct End {
    origin: Instant,
    remote: SocketAddr,
    endpoint: Endpoint,
    connection: Option<(ConnectionHandle, Connection)>,
    is_sender: bool,
    stream: Option<StreamId>,
    received: u64,
    buffer: Vec<u8>,
}

pub(super) fn pair(upload: bool, control: QuicControl, seed: u64) -> Result<[Box<dyn Peer>; 2]> {
    // Ed25519's signatures have one length, so the same seed gives packets of the same sizes.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
    let mut identity = rcgen::CertificateParams::new([SERVER_NAME.into()])?;
    identity.serial_number = Some(1.into());
    let certificate = identity.self_signed(&key)?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.der().clone())?;

    let mut transport = TransportConfig::default();
    (transport.stream_receive_window(WINDOW.into())).send_window(WINDOW.into());
    if control == QuicControl::HyStart {
        transport.congestion_controller_factory(Arc::new(hystart::Factory));
    }
    let transport = Arc::new(transport);
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let mut accepting = ServerConfig::with_single_cert(vec![certificate.into()], key.into())?;
    accepting.transport_config(Arc::clone(&transport));
    let mut dialling = ClientConfig::with_root_certificates(Arc::new(roots))?;
    dialling.transport_config(transport);

    let origin = Instant::now();
    let end = |accepting, remote, is_sender| End {
        origin,
        remote,
        endpoint: Endpoint::new(Arc::default(), accepting, true, Some([seed as u8; 32])),
        connection: None,
        is_sender,
        stream: None,
        received: 0,
        buffer: Vec::new(),
    };
    let mut client = end(None, ADDRESSES[1], upload);
    client.connection =
        Some((client.endpoint).connect(origin, dialling, ADDRESSES[1], SERVER_NAME)?);
    let server = end(Some(Arc::new(accepting)), ADDRESSES[0], !upload);
    Ok([Box::new(client), Box::new(server)])
}

impl End {
    /// Writes or reads as much as the stream allows. One whose connection is lost moves no more.
    fn transfer(&mut self) -> Option<()> {
        let (_, connection) = self.connection.as_mut()?;
        if self.is_sender {
            self.stream = self.stream.or_else(|| connection.streams().open(Dir::Uni));
            let mut stream = connection.send_stream(self.stream?);
            loop {
                stream
                    .write_chunks(&mut [Bytes::from_static(&ZEROS)])
                    .ok()?;
            }
        }
        self.stream = self
            .stream
            .or_else(|| connection.streams().accept(Dir::Uni));
        let mut stream = connection.recv_stream(self.stream?);
        let mut chunks = stream.read(true).ok()?;
        while let Ok(Some(chunk)) = chunks.next(usize::MAX) {
            self.received += chunk.bytes.len() as u64;
        }
        _ = chunks.finalize();
        Some(())
    }
}

impl Peer for End {
    fn receive(&mut self, now: Duration, datagram: &[u8]) -> Result<()> {
        let (now, buffer) = (self.origin + now, &mut self.buffer);
        let event = (self.endpoint).handle(now, self.remote, None, None, datagram.into(), buffer);
        match (event, &mut self.connection) {
            (Some(DatagramEvent::ConnectionEvent(_, event)), Some((_, connection))) => {
                connection.handle_event(event);
            }
            (Some(DatagramEvent::NewConnection(incoming)), None) => {
                let accepted = self.endpoint.accept(incoming, now, buffer, None);
                self.connection = Some(accepted.map_err(|error| error.cause)?);
            }
            (Some(DatagramEvent::NewConnection(incoming)), _) => self.endpoint.ignore(incoming),
            _ => {}
        }
        Ok(())
    }

    fn poll(&mut self, now: Duration, send: &mut dyn FnMut(&[u8])) -> Result<Option<Duration>> {
        let now = self.origin + now;
        self.transfer();
        let Some((handle, connection)) = &mut self.connection else {
            return Ok(None);
        };
        connection.handle_timeout(now);
        while let Some(event) = connection.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(*handle, event) {
                connection.handle_event(answer);
            }
        }
        while connection.poll().is_some() {}
        self.buffer.clear();
        while let Some(transmit) = connection.poll_transmit(now, 1, &mut self.buffer) {
            send(&self.buffer[..transmit.size]);
            self.buffer.clear();
        }
        Ok(connection.poll_timeout().map(|at| at - self.origin))
    }

    fn tally(&self, _: Duration) -> Tally {
        Tally {
            bytes: self.received,
            ..Tally::default()
        }
    }
}
