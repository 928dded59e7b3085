//! The daemon's object detector: HTTP/1.1, HTTP/2 frames and TLS records.
//!
//! The byte 0xff ends a turn, and the two directions take turns. The first byte of the input says
//! which starts, and in what pieces the data arrives.

#![no_main]

use libfuzzer_sys::fuzz_target;
use mpstackd::parsers::Detector;

fuzz_target!(|input: &[u8]| {
    let Some((&mode, turns)) = input.split_first() else {
        return;
    };
    let mut detector = Detector::default();
    let (mut is_outbound, mut last_end) = (mode & 1 == 1, 0);
    for turn in turns.split(|&byte| byte == 0xff) {
        for piece in turn.chunks(usize::from(mode / 2) + 1) {
            match is_outbound {
                false => detector.inbound(piece),
                true => detector.outbound(piece, &mut |boundary| {
                    assert!(boundary.end >= last_end, "boundaries went backwards");
                    last_end = boundary.end;
                }),
            }
        }
        is_outbound = !is_outbound;
    }
});
