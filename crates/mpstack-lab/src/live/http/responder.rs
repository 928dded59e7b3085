//! A web server for very many connections and one small response.

use std::io::{self, ErrorKind, Read, Write};
use std::thread::{self, JoinHandle};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use slab::Slab;

use super::write_message;

const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);

/// Answers every request with the same bytes of the pattern, from one thread. A client must wait
/// for each response before it sends the next request.
#[derive(Debug)]
pub struct Responder {
    stop: Waker,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Responder {
    /// The length of the response's body.
    pub const SIZE: u64 = 200;

    /// Serves the connections that `listener` accepts.
    pub fn start(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let poll = Poll::new()?;
        Ok(Self {
            stop: Waker::new(poll.registry(), STOP)?,
            thread: Some(thread::spawn(|| {
                serve(poll, TcpListener::from_std(listener))
            })),
        })
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.stop.wake().is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

fn serve(mut poll: Poll, mut listener: TcpListener) -> io::Result<()> {
    let mut response = Vec::new();
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n",
        Responder::SIZE
    );
    write_message(&mut response, &head, Responder::SIZE)?;
    poll.registry()
        .register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut events, mut connections) = (Events::with_capacity(256), Slab::new());
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            other => other?,
        }
        for event in &events {
            match event.token() {
                STOP => return Ok(()),
                LISTENER => {
                    while let Ok((mut stream, _)) = listener.accept() {
                        let token = Token(connections.vacant_key());
                        poll.registry()
                            .register(&mut stream, token, Interest::READABLE)?;
                        connections.insert(stream);
                    }
                }
                Token(key) => {
                    if connections
                        .get(key)
                        .is_some_and(|stream| !answer(stream, &response))
                    {
                        connections.remove(key);
                    }
                }
            }
        }
    }
}

/// False once the connection has ended.
fn answer(mut stream: &TcpStream, response: &[u8]) -> bool {
    let mut request = [0; 1024];
    loop {
        match stream.read(&mut request) {
            Ok(0) => return false,
            Ok(length) if !request[..length].ends_with(b"\r\n\r\n") => {}
            Ok(_) if stream.write_all(response).is_ok() => {}
            Ok(_) => return false,
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
    }
}
