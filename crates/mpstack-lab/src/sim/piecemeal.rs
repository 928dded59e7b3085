//! Writing an object as it comes from an [`Origin`].

use std::ops::Range;

use mpstack_sim::{Network, Socket};

use crate::scenario::Origin;

/// The most that a TLS record holds (RFC 8446 5.1). Its 22 bytes of overhead are left out.
const RECORD: u64 = 1 << 14;

/// Writes the first piece of `rest`, the unwritten bytes of an object, and the others when they come.
pub(super) fn write(net: &mut Network, sender: Socket, origin: Origin, rest: Range<u64>) {
    let piece = Origin::PIECE.min(rest.end - rest.start);
    let unit = if origin.tls { RECORD } else { rest.end };
    let header = rest.start.next_multiple_of(unit);
    if origin.declare
        && header < rest.start + piece
        && let Some(mut stream) = net.stream(sender)
    {
        if origin.tls {
            stream.guess_sizes();
        }
        // An object that the stack has no room to track still goes, as plain data.
        stream.declare_object(unit.min(rest.end - header)).ok();
    }
    net.send(sender, piece);
    let rest = rest.start + piece..rest.end;
    if !rest.is_empty() {
        net.after(origin.time_for(piece), move |net| {
            write(net, sender, origin, rest)
        });
    }
}
