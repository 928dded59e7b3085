//! UDP ASSOCIATE (RFC 1928 7): a relay port for one client, for as long as its connection lasts.

use std::{io, net::SocketAddr, sync::Arc};

use tokio::{
    io::AsyncWriteExt,
    net::{TcpStream, UdpSocket},
};

use super::wire;
use crate::{
    datagrams::{
        self, Batch, Ends, Switch, Way,
        message::{Kind, Message, Peer},
    },
    net::tcp,
};

/// Two reserved bytes, and the fragment number of a whole datagram. Fragments are dropped.
const WHOLE: [u8; 3] = [0; 3];

struct Association(Arc<UdpSocket>);

impl Way for Association {
    fn answer(&self, inner: SocketAddr, _: SocketAddr, message: &Message<'_>, batch: &mut Batch) {
        batch.push(&self.0, &message.peer.frame(&WHOLE, message.payload), inner);
    }
}

pub async fn serve(mut control: TcpStream, switch: &Switch) -> io::Result<()> {
    switch.demand();
    if !switch.has_route().await {
        control.write_all(&wire::no_association()).await?;
        tcp::close(control).await;
        return Ok(());
    }
    let (mut local, client) = (
        control.local_addr()?,
        control.peer_addr()?.ip().to_canonical(),
    );
    local.set_ip(local.ip().to_canonical());
    local.set_port(0);
    let way = Arc::new(Association(datagrams::bind(local)?.into()));
    control
        .write_all(&wire::association(way.0.local_addr()?))
        .await?;

    let send = |Ends { peer: inner, .. }, datagram: &[u8]| {
        let addressed = datagram.strip_prefix(&WHOLE).and_then(Peer::read);
        if let Some((peer, payload)) = addressed.filter(|_| inner.ip() == client) {
            switch.send(&way, inner, &Message::new(Kind::Udp, peer, payload));
        }
    };
    let mut nowhere = tokio::io::sink();
    tokio::select! {
        never = datagrams::for_each(&way.0, send) => match never {},
        closed = tokio::io::copy(&mut control, &mut nowhere) => closed?,
    };
    drop(way);
    tcp::close(control).await;
    Ok(())
}
