//! The messages of SOCKS5 (RFC 1928).

use std::net::{IpAddr, SocketAddr};

use crate::{
    datagrams::message::Peer,
    net::Destination,
    tunnel::message::{Answer, Refusal},
};

const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const UDP_ASSOCIATE: u8 = 3;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

/// The answer to an acceptable greeting.
pub const WELCOME: [u8; 2] = [VERSION, NO_AUTHENTICATION];

/// `None` until the message is whole. Then what it asks for, or the bytes that reject it, and its
/// length.
pub type Parsed<T> = Option<(Result<T, Vec<u8>>, usize)>;

/// Section 6.
enum Code {
    Succeeded = 0,
    GeneralFailure = 1,
    NotAllowed = 2,
    NetworkUnreachable = 3,
    HostUnreachable = 4,
    ConnectionRefused = 5,
    TtlExpired = 6,
    CommandNotSupported = 7,
    AddressTypeNotSupported = 8,
}

/// Section 3.
pub fn greeting(input: &[u8]) -> Parsed<()> {
    let rejection = || vec![VERSION, NO_ACCEPTABLE_METHOD];
    if *input.first()? != VERSION {
        return Some((Err(rejection()), 1));
    }
    let end = 2 + usize::from(*input.get(1)?);
    let acceptable = input.get(2..end)?.contains(&NO_AUTHENTICATION);
    Some((acceptable.then_some(()).ok_or_else(rejection), end))
}

/// Section 4.
pub fn request(input: &[u8]) -> Parsed<Destination> {
    let (&[version, command, _, kind], rest) = input.split_first_chunk()?;
    let (host, rest) = match (version, kind) {
        (VERSION, IPV4) => address::<4>(rest)?,
        (VERSION, IPV6) => address::<16>(rest)?,
        (VERSION, NAME) => {
            let (&len, rest) = rest.split_first()?;
            let (name, rest) = rest.split_at_checked(len.into())?;
            (String::from_utf8(name.to_vec()).unwrap_or_default(), rest)
        }
        (VERSION, _) => return Some((Err(encode(Code::AddressTypeNotSupported)), 4)),
        _ => return Some((Err(encode(Code::GeneralFailure)), 4)),
    };
    let (&port, rest) = rest.split_first_chunk()?;
    let destination = match command {
        CONNECT => Destination::new(&host, u16::from_be_bytes(port)).ok_or(Code::HostUnreachable),
        _ => Err(Code::CommandNotSupported),
    };
    Some((destination.map_err(encode), input.len() - rest.len()))
}

/// What a client asks for.
pub(super) enum Command {
    Connect(Destination),
    /// Clients behind a NAT cannot know the address that they name, so it is ignored.
    Associate,
}

/// Like [`request`], for both commands.
pub(super) fn command(input: &[u8]) -> Parsed<Command> {
    let (outcome, used) = request(input)?;
    let is_associate = matches!(input, [VERSION, UDP_ASSOCIATE, _, IPV4 | IPV6 | NAME, ..]);
    let outcome = if is_associate {
        Ok(Command::Associate)
    } else {
        outcome.map(Command::Connect)
    };
    Some((outcome, used))
}

/// The reply that gives the relay's address.
pub(super) fn association(relay: SocketAddr) -> Vec<u8> {
    Peer::Address(relay).frame(&[VERSION, Code::Succeeded as u8, 0], &[])
}

pub(super) fn no_association() -> Vec<u8> {
    encode(Code::CommandNotSupported)
}

/// The reply that passes on the tunnel's answer.
pub fn reply(answer: Answer) -> Vec<u8> {
    encode(match answer {
        Ok(()) => Code::Succeeded,
        Err(Refusal::Failed | Refusal::Busy) => Code::GeneralFailure,
        Err(Refusal::NotAllowed) => Code::NotAllowed,
        Err(Refusal::NetworkUnreachable) => Code::NetworkUnreachable,
        Err(Refusal::HostUnreachable | Refusal::UnknownName) => Code::HostUnreachable,
        Err(Refusal::Refused) => Code::ConnectionRefused,
        Err(Refusal::TimedOut) => Code::TtlExpired,
    })
}

fn address<const N: usize>(input: &[u8]) -> Option<(String, &[u8])>
where
    IpAddr: From<[u8; N]>,
{
    input
        .split_first_chunk::<N>()
        .map(|(&octets, rest)| (IpAddr::from(octets).to_string(), rest))
}

/// The bound address is known only to the tunnel's server, so it is left as zeros.
fn encode(code: Code) -> Vec<u8> {
    vec![VERSION, code as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_parse_once_whole_and_leave_what_follows() {
        for (message, expected) in [
            (&b"\x05\x01\0\x01\xc0\0\x02\x01\0\x50"[..], "192.0.2.1:80"),
            (
                b"\x05\x01\0\x04\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01\x01\xbb",
                "[2001:db8::1]:443",
            ),
            (b"\x05\x01\0\x03\x0bexample.com\0\x50", "example.com:80"),
        ] {
            assert!((0..message.len()).all(|len| request(&message[..len]).is_none()));
            let parsed = request(&[message, b"early data"].concat());
            assert_eq!(parsed, Some((Ok(expected.parse().unwrap()), message.len())));
        }
    }

    #[test]
    fn what_we_cannot_serve_gets_its_own_code() {
        for (message, code) in [
            (&b"\x05\x03\0\x01\0\0\0\0\0\0"[..], 7),
            (b"\x05\x01\0\x09", 8),
            (b"\x04\x01\0\x01", 1),
            (b"\x05\x01\0\x03\0\0\x50", 4),
            (b"\x05\x01\0\x03\x03a\0b\0\x50", 4),
        ] {
            assert_eq!(request(message).unwrap().0.unwrap_err()[1], code);
        }
        assert_eq!(greeting(b"\x05\x02\x02"), None);
        assert_eq!(greeting(b"\x05\x02\x02\0\x05"), Some((Ok(()), 4)));
        assert_eq!(greeting(b"\x05\x01\x02").unwrap().0, Err(vec![5, 0xff]));
        assert!(greeting(b"G").unwrap().0.is_err());
    }
}
