//! `--socks`: a SOCKS5 proxy for CONNECT and UDP ASSOCIATE, without authentication.

mod associate;
pub mod wire;

use std::{io, sync::Arc};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::{Exit, REQUEST_TIMEOUT, serve_each};
use crate::{fair::Device, net::tcp};
use wire::{Command, Parsed};

pub async fn serve(listener: TcpListener, exit: Arc<Exit>) {
    serve_each(&exit, listener, |socket, device| {
        connection(socket, device, exit.clone())
    })
    .await;
}

async fn connection(mut socket: TcpStream, device: Device, exit: Arc<Exit>) -> io::Result<()> {
    let mut received = Vec::with_capacity(512);
    let opened = match timeout(REQUEST_TIMEOUT, negotiate(&mut socket, &mut received)).await?? {
        Ok(Command::Associate) => return Box::pin(associate::serve(socket, &exit.datagrams)).await,
        Ok(Command::Connect(to)) => exit
            .open(device, &to)
            .await
            .map_err(|refusal| wire::reply(Err(refusal))),
        Err(rejection) => Err(rejection),
    };
    match opened {
        Ok(onward) => {
            socket.write_all(&wire::reply(Ok(()))).await?;
            onward.relay(socket, received.into()).await
        }
        Err(rejection) => {
            socket.write_all(&rejection).await?;
            tcp::close(socket).await;
            Ok(())
        }
    }
}

/// The command, or the bytes that turn the client away. Leaves in `received` what it sent
/// after its request.
async fn negotiate(
    socket: &mut TcpStream,
    received: &mut Vec<u8>,
) -> io::Result<Result<Command, Vec<u8>>> {
    if let Err(rejection) = read(socket, received, wire::greeting).await? {
        return Ok(Err(rejection));
    }
    socket.write_all(&wire::WELCOME).await?;
    read(socket, received, wire::command).await
}

async fn read<T>(
    socket: &mut TcpStream,
    received: &mut Vec<u8>,
    parse: fn(&[u8]) -> Parsed<T>,
) -> io::Result<Result<T, Vec<u8>>> {
    loop {
        if let Some((outcome, used)) = parse(received) {
            received.drain(..used);
            return Ok(outcome);
        }
        if socket.read_buf(received).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}
