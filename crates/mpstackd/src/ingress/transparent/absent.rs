//! Off Linux there are no transparent modes.

use std::{io, net::SocketAddr, sync::Arc};

use mpstack::host::Finding;

use super::Exit;
use crate::{
    datagrams::{Batch, Way, message::Message},
    os::Interceptor,
};

pub struct Transparent;

impl Transparent {
    pub fn new(_: Arc<Exit>) -> Arc<Self> {
        Arc::new(Self)
    }

    pub async fn start(&self) -> io::Result<Arc<Interceptor>> {
        Err(io::Error::other(
            "that needs Linux; use --socks or --http-proxy",
        ))
    }

    pub async fn start_and_settle(&self) -> io::Result<()> {
        self.start().await.map(drop)
    }

    pub fn keep_block(&self, _: bool) {}

    pub fn obstacle(&self) -> Option<Finding> {
        None
    }
}

impl Way for Interceptor {
    fn answer(&self, _: SocketAddr, _: SocketAddr, _: &Message<'_>, _: &mut Batch) {
        match *self {}
    }
}

pub fn present(interceptor: &Interceptor, _: SocketAddr, _: SocketAddr) -> SocketAddr {
    match *interceptor {}
}
