//! The line that `invite` prints and `join` reads: `mpstack-invite-v1/HOST:PORT/KEY/CHECK`.

use std::io::{self, BufRead, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::{config::text, net::Destination, tunnel::key::Key};

const LABEL: &str = "mpstack-invite-v";
const VERSION: &str = "1";
const CHECK_DIGITS: usize = 8;
/// Room for a whole mail around the line.
const MAX_INPUT: usize = 64 << 10;

/// A server and its key. It is neither `Debug` nor `Display`, so that it cannot reach a log.
#[derive(PartialEq)]
pub struct Invitation {
    pub(crate) server: Destination,
    pub(crate) key: Key,
}

impl Invitation {
    pub(super) fn line(&self) -> String {
        let server = self.server.to_string().to_ascii_lowercase();
        let body = format!("{server}/{}", self.key.digits());
        format!("{LABEL}{VERSION}/{body}/{}", check(&body))
    }

    /// Finds it in whatever was pasted, even if a mail has wrapped and quoted it. No error quotes the input.
    pub fn parse(input: &[u8]) -> Result<Self> {
        let mut text = text::decode(input).to_ascii_lowercase();
        text.retain(|c| !c.is_whitespace() && !">\u{ad}\u{200b}\u{2060}\u{feff}".contains(c));
        let mut all = text.split(LABEL).skip(1).map(Self::after_label);
        let first = all.next().with_context(|| {
            format!("that is no invitation; on the server, `mpstackd invite` prints a line that starts with \"{LABEL}{VERSION}\"")
        })??;
        ensure!(
            all.flatten().all(|other| other == first),
            "there are several invitations; give only one"
        );
        Ok(first)
    }

    fn after_label(text: &str) -> Result<Self> {
        let parts: Vec<_> = text.splitn(4, '/').collect();
        if let Ok(version @ 2..) = parts[0].parse::<u16>() {
            bail!(
                "the invitation is in version {version}, and this mpstackd reads version {VERSION}"
            );
        }
        let whole = match parts[..] {
            [_, server, digits, rest] if rest.len() >= CHECK_DIGITS => (server, digits, rest),
            _ => bail!("the invitation is cut short; copy the whole of it, as one line"),
        };
        let (server, digits, rest) = whole;
        let is_intact =
            parts[0] == VERSION && rest.starts_with(&check(&format!("{server}/{digits}")));
        let parsed = server.parse().ok().zip(Key::from_digits(digits));
        let (server, key) = (parsed.filter(|_| is_intact))
            .context("the invitation has changed on its way here; copy it again")?;
        Ok(Self { server, key })
    }

    /// From stdin. A terminal does not show it.
    pub(super) fn ask() -> Result<Self> {
        let terminal = console::Term::stderr();
        if !(io::stdin().is_terminal() && terminal.is_term()) {
            return Self::read(io::stdin().lock());
        }
        terminal.write_str("Paste the line from `mpstackd invite` (it stays hidden): ")?;
        Self::parse(terminal.read_secure_line()?.as_bytes())
    }

    /// Does not wait for the end of the input, which may stay open.
    fn read(input: impl BufRead) -> Result<Self> {
        let (mut input, mut all) = (input.take(MAX_INPUT as u64), Vec::new());
        loop {
            let length = all.len();
            all.extend(input.fill_buf().context("cannot read stdin")?);
            input.consume(all.len() - length);
            let parsed = Self::parse(&all);
            if parsed.is_ok() || all.len() == length {
                return parsed;
            }
        }
    }
}

/// Catches a slip of the hand. It is no defence against a forger.
fn check(body: &str) -> String {
    format!("{:x}", Sha256::digest(body))[..CHECK_DIGITS].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = include_str!("../../tests/stored/invitation.txt");

    fn refusal(input: &str) -> String {
        let error = Invitation::read(input.as_bytes()).err().expect(input);
        format!("{error:#}")
    }

    #[test]
    fn it_survives_mail_chat_and_windows() {
        let line = STORED.trim();
        let (front, back) = line.split_at(72);
        let utf16 = format!("\u{feff}{line}\r\n");
        for input in [
            STORED.into(),
            format!("\u{feff}  {line}\r\n").into_bytes(),
            format!("Here it is:\r\n> {front}\r\n> {back}\r\n\r\nAda").into_bytes(),
            format!("`{}`. “{front}\u{200b}{back}”", line.to_uppercase()).into_bytes(),
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            let invitation = Invitation::read(io::BufReader::with_capacity(7, &input[..])).unwrap();
            assert_eq!(invitation.server.to_string(), "vps.example.com:4500");
            assert!(invitation.key.digits() == "a1".repeat(32) && invitation.line() == line);
        }
    }

    #[test]
    fn an_ipv6_address_survives() {
        let (server, key) = ("[2001:DB8::7]:443".parse().unwrap(), Key::random().unwrap());
        let parsed = Invitation::parse(Invitation { server, key }.line().as_bytes()).unwrap();
        assert_eq!(parsed.server.to_string(), "[2001:db8::7]:443");
    }

    #[test]
    fn any_slip_is_refused_without_being_quoted() {
        let line = STORED.trim();
        for at in 0..line.len() {
            let (front, back) = (&line[..at], &line[at + 1..]);
            for damaged in [
                front.into(),
                format!("{front}{back}"),
                format!("{front}z{back}"),
            ] {
                assert!(!refusal(&damaged).contains("a1a1"));
            }
        }
        let other = Invitation {
            server: "example.org:1".parse().unwrap(),
            key: Key::random().unwrap(),
        };
        for (input, cause) in [
            (String::new(), "no invitation"),
            (line[..80].into(), "cut short"),
            (line.replace("4500", "4501"), "has changed"),
            (line.replace("-v1/", "-v2/"), "version 2"),
            (format!("{line}\n{}\n", other.line()), "several"),
        ] {
            assert!(refusal(&input).contains(cause), "{}", refusal(&input));
        }
        assert!(Invitation::read(io::BufReader::new(io::repeat(b'a'))).is_err());
    }
}
