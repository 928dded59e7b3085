//! `--transparent`: a LAN's TCP, redirected to us by the firewall.

use std::sync::Arc;

use mpstack::Interceptor;

use super::{retry_accept, spawn};
use crate::{daemon::Shared, net::tcp, tunnel::Client};

pub async fn serve(shared: Arc<Shared>, interceptor: Interceptor, tunnel: Arc<Client>) {
    loop {
        let (socket, to) = retry_accept(|| interceptor.accept()).await;
        let prepared = tcp::prepare(&socket);
        let Some(admission) = shared.admit() else {
            continue;
        };
        let tunnel = tunnel.clone();
        spawn(admission, async move {
            prepared?;
            let flow = tunnel
                .open(&to.into())
                .await
                .map_err(std::io::Error::other)?;
            tunnel.relay(socket, flow).await
        });
    }
}
