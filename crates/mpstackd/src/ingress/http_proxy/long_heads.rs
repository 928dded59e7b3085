//! Bounds the memory that unfinished request heads take.

use tokio::sync::watch;

use crate::fair::{Owner, Quota};

/// Browsers' heads are shorter than this.
const LONG_HEAD: usize = 16 * 1024;
/// So many connections of a listener may be amid a longer one.
pub const MAX_LONG_HEADS: usize = 32;

/// The bytes that a connection has read of a head, or `None` while it reads a body.
#[derive(Clone)]
pub struct HeadLength(watch::Sender<Option<usize>>);

/// Lasts from the end of a head to the end of its body.
pub struct InBody(HeadLength);

impl HeadLength {
    pub fn new() -> Self {
        Self(watch::Sender::new(Some(0)))
    }

    pub fn on_read(&self, bytes: usize) {
        (self.0).send_if_modified(|length| {
            *length = length.map(|length| length + bytes);
            is_long(length)
        });
    }

    pub fn on_complete(&self) -> InBody {
        self.0.send_replace(None);
        InBody(self.clone())
    }

    /// Holds a place in `quota` while the head is long. Completes if that goes to a newer head.
    pub async fn displaced(&self, quota: &Quota, owner: Owner) {
        let mut length = self.0.subscribe();
        while length.wait_for(is_long).await.is_ok() {
            let finished = async { length.wait_for(|it| !is_long(it)).await.is_ok() };
            if quota.displace(owner).hold(finished).await.is_err() {
                return;
            }
        }
    }
}

fn is_long(length: &Option<usize>) -> bool {
    *length > Some(LONG_HEAD)
}

impl Drop for InBody {
    fn drop(&mut self) {
        self.0.0.send_replace(Some(0));
    }
}
