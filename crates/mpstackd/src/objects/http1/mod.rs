//! HTTP/1.1: pairs requests with their responses and follows the framing of both (RFC 9112).

mod head;
mod reader;

use std::collections::VecDeque;

use super::{Boundary, frames::HTTP2_PREFACE};
use head::Method;
use reader::{Reader, Step};

/// More unanswered requests than this, and we stop following the connection.
const MAX_PIPELINED: usize = 1024;

/// What the connection carries once it is no longer HTTP/1.
#[derive(Clone, Copy)]
pub(super) enum NextProtocol {
    /// HTTP/2, whose first outbound frame comes after `skip` more bytes.
    Http2 {
        skip: usize,
    },
    /// Anything at all, from its first byte: a CONNECT request was granted.
    Tunnel,
    Unknown,
}

pub(super) struct Exchange {
    /// Whether the requests are the outbound direction.
    we_request: bool,
    requests: Reader,
    responses: Reader,
    unanswered: VecDeque<Method>,
}

impl Exchange {
    pub(super) fn new(we_request: bool) -> Self {
        Self {
            we_request,
            requests: Reader::default(),
            responses: Reader::default(),
            unanswered: VecDeque::new(),
        }
    }

    /// Follows outbound bytes that start at `offset`. If HTTP/1 ends among them, says what follows
    /// and after how many.
    pub(super) fn outbound(
        &mut self,
        data: &[u8],
        offset: u64,
        found: &mut impl FnMut(Boundary),
    ) -> Option<(NextProtocol, usize)> {
        self.follow(self.we_request, data, &mut |end, ends_message| {
            found(Boundary {
                end: offset.saturating_add(end),
                ends_message,
            });
        })
    }

    /// Like [`Self::outbound`], for the direction whose boundaries nobody needs.
    pub(super) fn inbound(&mut self, data: &[u8]) -> Option<(NextProtocol, usize)> {
        self.follow(!self.we_request, data, &mut |_, _| {})
    }

    fn follow(
        &mut self,
        is_request: bool,
        data: &[u8],
        found: &mut dyn FnMut(u64, bool),
    ) -> Option<(NextProtocol, usize)> {
        let mut rest = data;
        while !rest.is_empty() {
            let reader = if is_request {
                &mut self.requests
            } else {
                &mut self.responses
            };
            let mut switch = None;
            let step = reader.step(&mut rest, |head| {
                if !is_request {
                    head::response(head, &mut self.unanswered, self.we_request, &mut switch)
                } else if let Some(tail) = HTTP2_PREFACE.strip_prefix(head) {
                    // The preface's first line and blank line read as a head.
                    let skip = if self.we_request { tail.len() } else { 0 };
                    switch = Some(NextProtocol::Http2 { skip });
                    None
                } else {
                    let (method, body) = head::request(head)?;
                    self.unanswered.push_back(method);
                    (self.unanswered.len() <= MAX_PIPELINED).then_some(body)
                }
            });
            let used = data.len() - rest.len();
            match step {
                Step::Nothing => {}
                Step::Ends { after, message } => found(after.saturating_add(used as u64), message),
                Step::Lost => switch = switch.or(Some(NextProtocol::Unknown)),
            }
            if let Some(switch) = switch {
                return Some((switch, used));
            }
        }
        None
    }
}
