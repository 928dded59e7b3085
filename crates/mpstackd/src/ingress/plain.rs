//! `--forward` and `--expose`: TCP to Multipath TCP and back, with not a byte added.

use std::{io, net::IpAddr, sync::Arc};

use mpstack::{Group, Listener, Stream};
use tokio::net::{TcpListener, TcpStream};

use super::{Exit, serve_each, spawn};
use crate::{
    fair::Owner,
    log::warn_throttled,
    net::{self, Destination, Groups, Resolver, retry_accept},
    relay::{Flow, Socket, relay},
    shared::Shared,
};

pub async fn forward(exit: Arc<Exit>, listener: TcpListener, to: Destination, group: Group) {
    let shared = &exit.shared;
    let resolver = Resolver::new(shared.stack.clone(), to.clone());
    let to = Arc::new(to);
    serve_each(&exit, listener, |socket, device| {
        let devices = exit.devices.clone();
        let (shared, to, resolver) = (shared.clone(), to.clone(), resolver.clone());
        let options = shared.stack.options().group(group.clone());
        async move {
            let connect = async {
                let addresses = resolver.addresses().await?;
                net::connect_multipath(&shared.stack, addresses, options).await
            };
            let stream = Box::pin(reach(&to, connect)).await?;
            let mut flow = Flow::new(stream, &shared.tally);
            flow.use_for(&devices, device);
            carry(socket, flow).await
        }
    })
    .await;
}

pub async fn expose(
    shared: Arc<Shared>,
    listener: Listener,
    to: Destination,
    groups: Arc<Groups<IpAddr>>,
) {
    let to = Arc::new(to);
    loop {
        let (stream, peer) = retry_accept(|| listener.accept()).await;
        let Some(share) = shared.admit(Owner::stranger(peer.ip())) else {
            stream.abort();
            continue;
        };
        let group = groups.of(peer.ip());
        stream.control().set_group(&group).ok();
        let (flow, to, gate) = (
            Flow::new(stream, &shared.tally),
            to.clone(),
            shared.lookups.clone(),
        );
        spawn(share, async move {
            let _group = group;
            let addresses = to.resolve_for(Owner::stranger(peer.ip()), &gate);
            let socket = reach(&to, async { net::connect_tcp(addresses.await?).await }).await?;
            carry(socket, flow).await
        });
    }
}

async fn carry(socket: TcpStream, mut flow: Flow<Stream>) -> io::Result<()> {
    let mut socket = Socket::new(socket);
    relay(&mut socket, &mut flow).await?;
    drop(flow);
    socket.close().await;
    Ok(())
}

async fn reach<T>(to: &Destination, connect: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    connect
        .await
        .inspect_err(|error| warn_throttled!("cannot connect to {to}: {error}"))
}
