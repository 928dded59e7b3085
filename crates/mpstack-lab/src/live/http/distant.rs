//! Objects from an [`Origin`]: a server whose bytes come at a set rate, in clear or in TLS, and its
//! client.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Result, ensure};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use super::{READ_BUFFER, read_body, read_head, write_message};
use crate::scenario::Origin;

const HOST: &str = "lab";

/// No protocol begins like this, so a daemon that sees it declares nothing on the connection.
const DISGUISE: &[u8] = b"?\r\n\r\n";

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

/// Both ends of a connection that carries objects of one size.
pub struct DistantSite {
    origin: Origin,
    size: u64,
    server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
}

impl DistantSite {
    /// A site with a new certificate, which its client alone trusts.
    pub fn new(origin: Origin, size: u64) -> Result<Self> {
        let identity = rcgen::generate_simple_self_signed([HOST.into()])?;
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        let mut roots = RootCertStore::empty();
        roots.add(identity.cert.der().clone())?;
        #[allow(
            deprecated,
            reason = "it lacks post-quantum keys, which emulated links do not need"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(Self {
            origin,
            size,
            server: Arc::new(server.with_single_cert(vec![identity.cert.into()], key.into())?),
            client: Arc::new(client.with_no_client_auth()),
        })
    }

    /// Answers every request on `stream` with the object, and calls `began` as it does.
    pub fn serve(&self, mut stream: TcpStream, began: impl Fn()) -> Result<()> {
        stream.set_nodelay(true)?;
        if !self.origin.declare {
            stream.read_exact(&mut [0; DISGUISE.len()])?;
        }
        let paced = Paced {
            stream,
            origin: self.origin,
            due: Instant::now(),
        };
        let stream: Box<dyn Duplex> = match self.origin.tls {
            true => Box::new(StreamOwned::new(
                ServerConnection::new(self.server.clone())?,
                paced,
            )),
            false => Box::new(paced),
        };
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", self.size);
        let mut stream = BufReader::new(stream);
        while !read_head(&mut stream)?.is_empty() {
            began();
            write_message(stream.get_mut(), &head, self.size)?;
            stream.get_mut().flush()?;
        }
        Ok(())
    }

    /// Returns a function that downloads and checks the object once more over `stream`.
    pub fn client(&self, mut stream: TcpStream) -> Result<impl FnMut() -> Result<()> + use<>> {
        if !self.origin.declare {
            stream.write_all(DISGUISE)?;
        }
        let stream: Box<dyn Duplex> = match self.origin.tls {
            true => {
                let session = ClientConnection::new(self.client.clone(), HOST.try_into()?)?;
                Box::new(StreamOwned::new(session, stream))
            }
            false => Box::new(stream),
        };
        let (mut stream, size) = (BufReader::with_capacity(READ_BUFFER, stream), self.size);
        let request = format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n");
        Ok(move || {
            stream.get_mut().write_all(request.as_bytes())?;
            ensure!(
                !read_head(&mut stream)?.is_empty(),
                "the connection closed without a response"
            );
            Ok(read_body(&mut stream, size, |_| true)?)
        })
    }
}

/// Writes piece by piece at the origin's rate, counted from the last request.
struct Paced {
    stream: TcpStream,
    origin: Origin,
    due: Instant,
}

impl Read for Paced {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.due = Instant::now();
        Ok(length)
    }
}

impl Write for Paced {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        sleep(self.due.saturating_duration_since(Instant::now()));
        // A late timer must not lower the rate, so what has come due meanwhile goes too.
        let overdue = self
            .due
            .elapsed()
            .div_duration_f64(self.origin.time_for(Origin::PIECE));
        let allowed = (1 + overdue as usize) * Origin::PIECE as usize;
        let written = self.stream.write(&data[..data.len().min(allowed)])?;
        self.due += self.origin.time_for(written as u64);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
