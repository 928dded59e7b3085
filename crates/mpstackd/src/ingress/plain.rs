//! `--forward` and `--expose`: TCP to Multipath TCP and back, with not a byte added.

use std::{io, sync::Arc};

use mpstack::Listener;
use tokio::net::TcpListener;

use super::{retry_accept, serve_each, spawn};
use crate::{
    daemon::Shared,
    log::warn_throttled,
    net::{self, Destination},
    relay::{Flow, relay},
};

pub async fn forward(shared: Arc<Shared>, listener: TcpListener, to: Destination) {
    let to = Arc::new(to);
    serve_each(shared.clone(), listener, |socket| {
        let (shared, to) = (shared.clone(), to.clone());
        async move {
            let stream = reach(&to, net::connect_multipath(&shared.stack, &to)).await?;
            relay(socket, Flow::new(stream, &shared.tally))
                .await
                .map(drop)
        }
    })
    .await;
}

pub async fn expose(shared: Arc<Shared>, listener: Listener, to: Destination) {
    let to = Arc::new(to);
    loop {
        let (stream, _) = retry_accept(|| listener.accept()).await;
        let Some(admission) = shared.admit() else {
            stream.abort();
            continue;
        };
        let (flow, to) = (Flow::new(stream, &shared.tally), to.clone());
        spawn(admission, async move {
            let socket = reach(&to, async { net::connect_tcp(to.resolve().await?).await }).await?;
            relay(socket, flow).await.map(drop)
        });
    }
}

async fn reach<T>(to: &Destination, connect: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    connect
        .await
        .inspect_err(|error| warn_throttled!("cannot connect to {to}: {error}"))
}
