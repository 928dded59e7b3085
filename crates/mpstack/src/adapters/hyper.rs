//! A connector for hyper-util's client.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;

use crate::{Stack, Stream};

/// Opens the connections of `hyper_util::client::legacy::Client` on a stack, with its options.
///
/// It refuses `https` unless [told](Self::under_tls) that a TLS connector wraps it. Each response
/// has its connection's [`Control`](crate::Control) among its extensions.
#[derive(Clone, Debug)]
pub struct HttpConnector {
    stack: Stack,
    is_under_tls: bool,
}

impl HttpConnector {
    /// A connector for `http` addresses.
    pub fn new(stack: Stack) -> Self {
        Self {
            stack,
            is_under_tls: false,
        }
    }

    /// Takes `https` addresses too. It encrypts nothing itself, so only a TLS connector may get it.
    #[must_use]
    pub fn under_tls(self) -> Self {
        Self {
            is_under_tls: true,
            ..self
        }
    }

    async fn connect(self, uri: Uri) -> io::Result<TokioIo<Stream>> {
        let invalid = |cause| io::Error::new(io::ErrorKind::InvalidInput, format!("{uri} {cause}"));
        let usual_port = match uri.scheme_str() {
            Some("http") => 80,
            Some("https") if self.is_under_tls => 443,
            Some("https") => return Err(invalid("needs a TLS connector")),
            _ => return Err(invalid("is no HTTP address")),
        };
        let host = uri.host().ok_or_else(|| invalid("has no host"))?;
        let address = (
            host.trim_matches(['[', ']']),
            uri.port_u16().unwrap_or(usual_port),
        );
        self.stack.connect(address).await.map(TokioIo::new)
    }
}

impl tower_service::Service<Uri> for HttpConnector {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.control().clone())
    }
}
