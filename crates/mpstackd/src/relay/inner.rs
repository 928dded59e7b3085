//! A connection of the transparent modes, which our own stack ends, as one end of a relay.

use std::{
    future::poll_fn,
    io,
    ops::RangeInclusive,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use mpstack::Stream;

use super::{End, Progress};

/// The window follows the flow's share of the links, so that an uploader does not run seconds ahead
/// of them. The largest fills a gigabit at 30 ms.
const WINDOW: RangeInclusive<usize> = 16 << 10..=4 << 20;

pub struct Inner {
    stream: Stream,
    unwritten: Vec<Bytes>,
    window: usize,
    /// Since the window was last set.
    read: usize,
    /// What [`End::was_cut`] has read ahead.
    remains: Vec<Bytes>,
    is_released: bool,
}

impl Inner {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            unwritten: Vec::new(),
            window: *WINDOW.start(),
            read: 0,
            remains: Vec::new(),
            is_released: false,
        }
    }

    /// Keeps a released stream until its peer has everything, so that a drain waits for that.
    pub async fn close(mut self) {
        poll_fn(|cx| self.poll_delivered(cx)).await;
    }
}

impl End for Inner {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        if self.remains.is_empty() {
            return self.stream.poll_read_chunks(cx, out, limit);
        }
        let len = self.remains.iter().map(Bytes::len).sum();
        out.append(&mut self.remains);
        Poll::Ready(Ok(len))
    }

    fn on_read(&mut self, len: usize, was_held_back: bool, share: &dyn Fn() -> Option<usize>) {
        self.read += len;
        if self.read < self.window / 2 {
            return;
        }
        // It grows only while the window, and not the sink, sets the pace.
        let most = self.window * if was_held_back { 1 } else { 2 };
        let wanted = share().map_or(most, |share| (share / 2).min(most));
        (self.read, self.window) = (0, wanted.clamp(*WINDOW.start(), *WINDOW.end()));
        self.stream.control().set_receive_buffer(self.window).ok();
    }

    fn queue(&mut self) -> &mut Vec<Bytes> {
        &mut self.unwritten
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(chunk) = self.unwritten.first_mut() {
            if chunk.is_empty() {
                self.unwritten.remove(0);
            } else {
                ready!(self.stream.poll_write_bytes(cx, chunk))?;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        self.stream.poll_send_capacity(cx)
    }

    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        self.stream.finish();
        Poll::Ready(Ok(()))
    }

    fn poll_failed(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        self.stream.poll_failed(cx)
    }

    fn poll_delivered(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.stream.poll_acknowledged(cx).map(drop)
    }

    fn progress(&self) -> Progress {
        Progress::of_stream(&self.stream, self.unwritten.is_empty())
    }

    fn was_cut(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        loop {
            match (self.stream).poll_read_chunks(&mut cx, &mut self.remains, usize::MAX) {
                Poll::Ready(Ok(1..)) => {}
                last => return !matches!(last, Poll::Ready(Ok(0))),
            }
        }
    }

    fn release(&mut self) {
        self.is_released = true;
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.is_released {
            self.stream.abort();
        }
    }
}
