//! The daemon's end of the socket by which `status`, `speedtest` and `reload` reach it.

use std::{io, sync::Arc};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    sync::{Mutex, mpsc, oneshot},
    time::timeout,
};

use super::{
    Reload, Source,
    messages::{Identity, REQUEST_TIMEOUT, Reply, Request, send},
    speedtest,
};
use crate::{
    fair::{Owner, Quota},
    net::retry_accept,
    os::control::{self, Listener, Stream},
};

const MAX_ASKERS: usize = 64;
const MAX_REQUEST: u64 = 256;

/// Asks the daemon to reload, and gets the outcome.
pub type Reloader = mpsc::Sender<oneshot::Sender<Reload>>;

struct Control {
    source: Arc<Source>,
    reloader: Reloader,
    /// Two speed tests would compete for the links.
    measuring: Mutex<()>,
}

pub async fn serve(listener: Listener, source: Arc<Source>, reloader: Reloader) {
    let (places, measuring) = (Quota::new(MAX_ASKERS), Mutex::new(()));
    let control = Arc::new(Control {
        source,
        reloader,
        measuring,
    });
    loop {
        let (socket, user) = retry_accept(|| listener.accept()).await;
        let (place, control) = (places.displace(Owner::client(user, ())), control.clone());
        tokio::spawn(async move { place.hold(control.attend(socket, user)).await });
    }
}

impl Control {
    async fn attend(&self, mut socket: Stream, user: u32) -> io::Result<()> {
        let (asker, mut out) = socket.split();
        let (mut asker, mut line) = (
            tokio::io::BufReader::new(asker.take(MAX_REQUEST)),
            String::new(),
        );
        timeout(REQUEST_TIMEOUT, asker.read_line(&mut line)).await??;
        let is_trusted = control::is_trusted(user);
        let refuse =
            |what| Reply::Failed(format!("only root and the daemon's own user may {what}"));
        let reply = match serde_json::from_str(&line)? {
            Request::Identify => Reply::Identity(Identity {
                role: self.source.role().to_string(),
                config: self.source.config.clone(),
                listening: self.source.listening(),
            }),
            Request::Status => Reply::Status(self.source.status().to_json()),
            Request::History { from, to } => Reply::History(self.source.recordings(from, to)),
            Request::Reload if !is_trusted => refuse("reload it"),
            Request::Reload => {
                let (reply, outcome) = oneshot::channel();
                self.reloader.send(reply).await.ok();
                outcome.await.map_or(
                    Reply::Failed("the daemon is stopping".into()),
                    Reply::Reloaded,
                )
            }
            Request::Speedtest { with_metered: true } if !is_trusted => {
                refuse("spend a metered link's data")
            }
            Request::Speedtest { with_metered } => {
                let measure = async {
                    let _turn = self.measuring.lock().await;
                    speedtest::measure_all(&self.source, with_metered, &mut out).await
                };
                tokio::select! {
                    outcome = measure => outcome.map_or_else(|cause| Reply::Failed(format!("{cause:#}")), Reply::Measured),
                    _ = asker.read_u8() => return Ok(()),
                }
            }
        };
        send(&mut out, &reply).await
    }
}
