//! Datagrams inside a channel of the tunnel.

use std::{future::poll_fn, io, sync::Mutex};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use mpstack::{Control, datagram::MAX_DATAGRAM};

use super::lock;
use crate::relay::{CHUNK, Framing};

/// The length and the flow.
const FRAME_HEADER: usize = 8;

/// Frames on a channel of the tunnel. An empty one is a keepalive.
pub struct Frames<L> {
    link: Mutex<L>,
    pub control: Control,
    unread: Mutex<BytesMut>,
}

impl<L: Framing> Frames<L> {
    pub fn new(link: L) -> Self {
        Self {
            control: link.stream().control().clone(),
            link: link.into(),
            unread: Mutex::default(),
        }
    }

    pub async fn read(&self) -> io::Result<(u32, Bytes)> {
        loop {
            if let Some(frame) = split_frame(&mut lock(&self.unread))? {
                return Ok(frame);
            }
            let mut chunks = Vec::new();
            if poll_fn(|cx| lock(&self.link).poll_decode(cx, &mut chunks, CHUNK)).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            lock(&self.unread).extend(chunks);
        }
    }

    pub async fn write_one(&self, flow: u32, payload: &[u8]) -> io::Result<()> {
        let mut frame = BytesMut::new();
        append_frame(&mut frame, flow, payload);
        self.write(frame.freeze()).await
    }

    pub async fn write(&self, mut frames: Bytes) -> io::Result<()> {
        while !frames.is_empty() {
            let part = frames.split_to(frames.len().min(CHUNK));
            let mut sealed = lock(&self.link).encode(part)?;
            while !sealed.is_empty() {
                poll_fn(|cx| lock(&self.link).stream().poll_write_bytes(cx, &mut sealed)).await?;
            }
        }
        Ok(())
    }
}

/// Nobody wants what is still on its way.
impl<L> Drop for Frames<L> {
    fn drop(&mut self) {
        self.control.abort();
    }
}

pub fn append_frame(out: &mut BytesMut, flow: u32, payload: &[u8]) {
    out.put_u32(payload.len() as u32);
    out.put_u32(flow);
    out.put_slice(payload);
}

/// Takes the first frame from `input`, if all of it is there.
pub fn split_frame(input: &mut BytesMut) -> io::Result<Option<(u32, Bytes)>> {
    let Some(mut header) = input.get(..FRAME_HEADER) else {
        return Ok(None);
    };
    let (length, flow) = (header.get_u32() as usize, header.get_u32());
    if length > MAX_DATAGRAM {
        return Err(io::Error::other(
            "the peer sent a datagram that is too long",
        ));
    }
    let end = FRAME_HEADER + length;
    Ok((input.len() >= end).then(|| (flow, input.split_to(end).freeze().slice(FRAME_HEADER..))))
}
