//! Packets as one line of text, in the manner of tcpdump.

use std::fmt::{self, Display, Formatter};

use super::{MptcpOption, Segment, segment::mptcp_subtype};

const SUBTYPE_NAMES: [&str; 9] = [
    "MP_CAPABLE",
    "MP_JOIN",
    "DSS",
    "ADD_ADDR",
    "REMOVE_ADDR",
    "MP_PRIO",
    "MP_FAIL",
    "MP_FASTCLOSE",
    "MP_TCPRST",
];

/// Displays any IP packet.
pub(crate) struct Shown<'a>(pub &'a [u8]);

impl Display for Shown<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match Segment::parse(self.0) {
            Some(segment) => segment.fmt(f),
            None => write!(f, "{} bytes that are not TCP", self.0.len()),
        }
    }
}

impl Display for Segment {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} > {} [", self.source, self.destination)?;
        let letters = [
            (Self::SYN, "S"),
            (Self::FIN, "F"),
            (Self::RST, "R"),
            (Self::ACK, "."),
        ];
        for (_, letter) in letters.iter().filter(|(flag, _)| self.has(*flag)) {
            f.write_str(letter)?;
        }
        let (seq, ack, window, len) = (self.seq, self.ack, self.window, self.payload.len());
        write!(f, "] seq {seq} ack {ack} win {window} len {len}")?;
        self.options
            .iter()
            .try_for_each(|option| show_option(option, f))
    }
}

fn show_option(option: &[u8], f: &mut Formatter<'_>) -> fmt::Result {
    let body = option.get(2..).unwrap_or_default();
    match (option.first(), mptcp_subtype(option)) {
        (_, Some(subtype)) if subtype == MptcpOption::Dss as u8 => show_dss(body, f),
        (_, Some(subtype)) => {
            let name = SUBTYPE_NAMES.get(usize::from(subtype)).unwrap_or(&"MPTCP");
            write!(f, ", {name} ")?;
            body.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
        }
        (Some(2), _) => write!(f, ", mss {}", number(body)),
        (Some(3), _) => write!(f, ", wscale {}", number(body)),
        (Some(4), _) => write!(f, ", sack-ok"),
        (Some(5), _) => write!(f, ", sack {:?}", words(body)),
        (Some(8), _) => write!(f, ", ts {:?}", words(body)),
        _ => write!(f, ", option {option:?}"),
    }
}

/// RFC 8684 figure 9.
fn show_dss(body: &[u8], f: &mut Formatter<'_>) -> fmt::Result {
    let [_, flags, ref fields @ ..] = *body else {
        return write!(f, ", DSS cut short");
    };
    let width = |present: u8, wide: u8| match (flags & present, flags & wide) {
        (0, _) => 0,
        (_, 0) => 4,
        _ => 8,
    };
    let mapping = usize::from(flags & 0x04 != 0);
    write!(
        f,
        ", DSS{}",
        if flags & 0x10 != 0 { " DATA_FIN" } else { "" }
    )?;
    let mut rest = fields;
    for (name, width) in [
        ("ack", width(0x01, 0x02)),
        ("dsn", width(0x04, 0x08)),
        ("ssn", mapping * 4),
        ("len", mapping * 2),
        ("checksum", mapping * 2),
    ] {
        if let Some((field, after)) = rest.split_at_checked(width).filter(|_| width > 0) {
            write!(f, " {name} {}", number(field))?;
            rest = after;
        }
    }
    Ok(())
}

fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.chunks(4).map(number).collect()
}
