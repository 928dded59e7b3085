//! The ways in: each accepts connections and hands them to the relay.

mod exit;
pub mod http_proxy;
pub mod plain;
pub mod publish;
pub mod socks;
#[cfg_attr(not(target_os = "linux"), path = "transparent/absent.rs")]
pub mod transparent;

use std::{io, time::Duration};

use tokio::net::{TcpListener, TcpStream};
use tracing::debug;

use crate::{
    fair::{Device, Owner, Share},
    net::retry_accept,
};
pub use exit::Exit;
use exit::Onward;

/// How long a proxy's client has to say where it wants to go.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves each connection in a task of its own, and resets those past the limit.
async fn serve_each<F>(exit: &Exit, listener: TcpListener, serve: impl Fn(TcpStream, Device) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    loop {
        let (socket, peer) = retry_accept(|| listener.accept()).await;
        let device = exit.devices.at(peer.ip());
        if let Some(share) = exit.shared.admit(Owner::local(device)) {
            spawn(share, serve(socket, device));
        }
    }
}

fn spawn(share: Share, connection: impl Future<Output = io::Result<()>> + Send + 'static) {
    // Unboxed, the task would hold room for the future twice: as captured and as awaited.
    let connection = Box::pin(connection);
    tokio::spawn(async move {
        if let Err(error) = share.hold(connection).await.flatten() {
            debug!("a connection failed: {error}");
        }
    });
}
