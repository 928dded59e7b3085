//! A web server that sends and checks the pattern, with a thread for each connection.

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, poll};

use super::{READ_BUFFER, content_length, progress::Progress, read_body, read_head, write_message};

/// Answers `GET /bytes/N` with N bytes of the pattern, and `POST /sink` with 200 if the body is
/// the pattern. Dropping it closes its connections.
#[derive(Debug)]
pub struct HttpServer {
    address: SocketAddr,
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Shared {
    stopped: AtomicBool,
    split_head: AtomicBool,
    uploaded: AtomicU64,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    connections: HashMap<RawFd, Arc<TcpStream>>,
    last_response: Option<Instant>,
    wants_next: Option<mpsc::Sender<TcpStream>>,
    /// By the path that each is posted to.
    watched_uploads: HashMap<String, Progress>,
}

impl HttpServer {
    /// Serves the connections that `listener` accepts.
    pub fn start(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared::default());
        let for_acceptor = Arc::clone(&shared);
        Ok(Self {
            address,
            shared,
            acceptor: Some(thread::spawn(move || for_acceptor.accept(&listener))),
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether to write each response's head and body in separate calls, as many simple servers
    /// do. By default they go in one.
    pub fn set_split_head(&self, split: bool) {
        self.shared.split_head.store(split, Ordering::Relaxed);
    }

    /// When it began to write its latest response.
    pub fn last_response(&self) -> Option<Instant> {
        self.shared.state().last_response
    }

    /// The bytes of request bodies that it has read.
    pub fn uploaded_bytes(&self) -> u64 {
        self.shared.uploaded.load(Ordering::Relaxed)
    }

    /// A path under which an upload is reported to `progress`.
    pub(super) fn watch_upload(&self, progress: Progress) -> String {
        let watched = &mut self.shared.state().watched_uploads;
        let path = format!("/sink/{}", watched.len());
        watched.insert(path.clone(), progress);
        path
    }

    /// Leaves the next connection for the caller to serve.
    pub fn hand_over_next(&self) -> mpsc::Receiver<TcpStream> {
        let (sender, receiver) = mpsc::channel();
        self.shared.state().wants_next = Some(sender);
        receiver
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.shared.state().connections.len()
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
        if let Some(acceptor) = self.acceptor.take() {
            let _ = acceptor.join();
        }
        for stream in self.shared.state().connections.values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn accept(self: Arc<Self>, listener: &TcpListener) {
        while !self.stopped.load(Ordering::Relaxed) {
            let Ok((stream, _)) = listener.accept() else {
                let _ = poll(
                    &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
                    50u8,
                );
                continue;
            };
            if let Some(taker) = self.state().wants_next.take() {
                let _ = taker.send(stream);
                continue;
            }
            let (stream, shared) = (Arc::new(stream), Arc::clone(&self));
            self.state()
                .connections
                .insert(stream.as_raw_fd(), Arc::clone(&stream));
            thread::spawn(move || {
                // The client learns of a failure by the connection's end.
                let _ = shared.serve(&stream);
                shared.state().connections.remove(&stream.as_raw_fd());
            });
        }
    }

    fn serve(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut reader = BufReader::with_capacity(READ_BUFFER, stream);
        loop {
            let head = read_head(&mut reader)?;
            if head.is_empty() {
                return Ok(());
            }
            let mut headers = [httparse::EMPTY_HEADER; 32];
            let mut request = httparse::Request::new(&mut headers);
            request.parse(&head).map_err(io::Error::other)?;

            let path = request.path.unwrap_or_default();
            let progress = self.state().watched_uploads.get(path).cloned();
            let mut counted = 0;
            let upload = content_length(request.headers).unwrap_or(0);
            let body = read_body(&mut reader, upload, |total| {
                self.uploaded.fetch_add(total - counted, Ordering::Relaxed);
                counted = total;
                progress.iter().for_each(|progress| progress.on_read(total));
                true
            });
            if let Err(error) = body {
                return self.respond(stream, &format!("400 {error}"), 0);
            }

            self.state().last_response = Some(Instant::now());
            match path.strip_prefix("/bytes/").map(str::parse) {
                Some(Ok(size)) => self.respond(stream, "200 OK", size)?,
                None if path == "/sink" => self.respond(stream, "200 OK", 0)?,
                _ => self.respond(stream, "404 Not Found", 0)?,
            }
        }
    }

    fn respond(&self, mut stream: &TcpStream, status: &str, size: u64) -> io::Result<()> {
        let mut head = format!("HTTP/1.1 {status}\r\nContent-Length: {size}\r\n\r\n");
        if self.split_head.load(Ordering::Relaxed) {
            stream.write_all(std::mem::take(&mut head).as_bytes())?;
        }
        write_message(stream, &head, size)
    }
}
