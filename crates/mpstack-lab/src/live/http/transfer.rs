//! An endless download or upload in the background.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::HttpClient;

const ENDLESS: u64 = 1 << 50;
const STALLED: Duration = Duration::from_secs(20);

/// A transfer that runs until it is stopped or dropped. It waits out any stall.
#[derive(Debug)]
pub struct Transfer {
    stream: TcpStream,
    progress: Arc<Mutex<Progress>>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

#[derive(Debug, Default)]
struct Progress {
    received: u64,
    last_read: Option<Instant>,
    longest_gap: Duration,
}

impl Transfer {
    /// Starts a download.
    pub fn download(client: HttpClient) -> io::Result<Self> {
        Self::start(client, |client, progress| {
            client.get_while(ENDLESS, |received| {
                let (mut progress, now) = (lock(progress), Instant::now());
                let gap = now - progress.last_read.replace(now).unwrap_or(now);
                progress.longest_gap = progress.longest_gap.max(gap);
                progress.received = received;
                true
            })
        })
    }

    /// Starts an upload. The server counts what arrives.
    pub fn upload(client: HttpClient) -> io::Result<Self> {
        Self::start(client, |client, _| client.post(ENDLESS))
    }

    fn start(
        mut client: HttpClient,
        work: fn(&mut HttpClient, &Mutex<Progress>) -> io::Result<()>,
    ) -> io::Result<Self> {
        let stream = client.stream().try_clone()?;
        stream.set_read_timeout(None)?;
        stream.set_write_timeout(None)?;
        let progress = Arc::new(Mutex::default());
        let shared = Arc::clone(&progress);
        Ok(Self {
            stream,
            progress,
            thread: Some(thread::spawn(move || work(&mut client, &shared))),
        })
    }

    /// The bytes downloaded so far.
    pub fn received(&self) -> u64 {
        lock(&self.progress).received
    }

    /// The longest time between two reads since the last call.
    pub fn take_longest_gap(&self) -> Duration {
        std::mem::take(&mut lock(&self.progress).longest_gap)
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

fn lock(progress: &Mutex<Progress>) -> MutexGuard<'_, Progress> {
    progress.lock().unwrap_or_else(PoisonError::into_inner)
}
