//! Leaves it to the origin to answer `Expect: 100-continue` (RFC 9110 10.1.1).

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::{
    Request, StatusCode,
    body::{Body, Frame, Incoming, SizeHint},
    header,
};
use tokio::{sync::Notify, time::timeout};

use super::long_heads::InBody;

/// An origin may ignore the expectation. This is as long as common clients wait for it.
const PATIENCE: Duration = Duration::from_secs(3);

/// A request's body. hyper says `100 Continue` when a body is first read, so this reads none before
/// the origin has said so.
pub struct Upload {
    body: Incoming,
    gate: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    _in_body: InBody,
}

impl Upload {
    /// Returns the request for the origin, and a way to let its body go on sooner.
    pub fn gate(mut request: Request<Incoming>, in_body: InBody) -> (Request<Self>, Arc<Notify>) {
        let go_on = Arc::new(Notify::new());
        let expectation = request.headers().get(header::EXPECT);
        let expects =
            expectation.is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        let gate = expects.then(|| {
            let (origin, waiting) = (go_on.clone(), go_on.clone());
            hyper::ext::on_informational(&mut request, move |response| {
                if response.status() == StatusCode::CONTINUE {
                    origin.notify_one();
                }
            });
            Box::pin(async move { drop(timeout(PATIENCE, waiting.notified()).await) }) as _
        });
        (
            request.map(|body| Self {
                body,
                gate,
                _in_body: in_body,
            }),
            go_on,
        )
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(gate) = &mut self.gate {
            ready!(gate.as_mut().poll(cx));
            self.gate = None;
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
