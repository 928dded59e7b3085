//! An endless download or upload in the background.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{HttpClient, HttpServer, progress::Progress};

const ENDLESS: u64 = 1 << 50;
const STALLED: Duration = Duration::from_secs(20);

/// A transfer that runs until it is stopped or dropped. It waits out any stall.
#[derive(Debug)]
pub struct Transfer {
    stream: TcpStream,
    progress: Progress,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Transfer {
    /// Starts a download.
    pub fn download(client: HttpClient) -> io::Result<Self> {
        let progress = Progress::new();
        Self::start(client, progress.clone(), move |client| {
            client.get_while(ENDLESS, |received| {
                progress.on_read(received);
                true
            })
        })
    }

    /// Starts an upload. The server counts what arrives.
    pub fn upload(client: HttpClient) -> io::Result<Self> {
        Self::start(client, Progress::new(), |client| client.post(ENDLESS))
    }

    /// Starts an upload whose bytes and gaps, as `server` reads them, show here like a download's.
    pub fn upload_to(client: HttpClient, server: &HttpServer) -> io::Result<Self> {
        let progress = Progress::new();
        let path = server.watch_upload(progress.clone());
        Self::start(client, progress, move |client| {
            client.post_to(&path, ENDLESS)
        })
    }

    fn start(
        mut client: HttpClient,
        progress: Progress,
        work: impl FnOnce(&mut HttpClient) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let stream = client.stream().try_clone()?;
        stream.set_read_timeout(None)?;
        stream.set_write_timeout(None)?;
        Ok(Self {
            stream,
            progress,
            thread: Some(thread::spawn(move || work(&mut client))),
        })
    }

    /// The bytes downloaded so far.
    pub fn received(&self) -> u64 {
        self.progress.reads().received
    }

    /// The longest time between two reads since the last call.
    pub fn take_longest_gap(&self) -> Duration {
        std::mem::take(&mut self.progress.reads().longest_gap)
    }

    /// The time since the last read or, before the first, since the start.
    pub fn quiet_for(&self) -> Duration {
        self.progress.reads().last.elapsed()
    }

    /// Waits, for at most 20 s, until `bytes` more have been downloaded.
    pub fn wait_for_more(&self, bytes: u64) -> io::Result<()> {
        let (goal, started) = (self.received() + bytes, Instant::now());
        while self.received() < goal {
            let how = match () {
                () if self.has_ended() => "broke",
                () if started.elapsed() > STALLED => "stalled",
                () => {
                    thread::sleep(Duration::from_millis(5));
                    continue;
                }
            };
            let message = format!("the download {how} after {} bytes", self.received());
            return Err(io::Error::other(message));
        }
        Ok(())
    }

    /// Whether the transfer has failed; [`Self::stop`] says how.
    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Ends the transfer, and fails if it had already failed.
    pub fn stop(mut self) -> io::Result<()> {
        match self.thread.take_if(|thread| thread.is_finished()) {
            Some(thread) => thread
                .join()
                .map_err(|_| io::Error::other("the transfer panicked"))?,
            None => Ok(()),
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
