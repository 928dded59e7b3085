//! Which names each address has lately stood for.

use std::{net::IpAddr, time::Duration};

use simple_dns::{Name, Packet, rdata::RData};
use tokio::time::Instant;

use crate::fair::{Device, Owner, Table};

const MAX_ADDRESSES: usize = 8192;
const MAX_ALIASES: usize = 1024;
/// Programs keep an address far longer than its TTL.
const LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hint {
    None,
    /// A bypassed name is there, but perhaps not alone.
    Shared,
    /// DNS has given it for bypassed names, and for no other.
    Bypassed,
}

pub struct Answers {
    addresses: Table<IpAddr, Address>,
    /// A recursive resolver asks for a CNAME's target by itself. Each has the name that led to it.
    aliases: Table<String, String>,
}

#[derive(Default)]
struct Address {
    /// The latest bypassed name, which a reload may since have dropped.
    bypassed: Option<(String, Instant)>,
    /// Any device can put any name in a hello, so only DNS speaks for flows without one.
    answered_at: Option<Instant>,
    other_at: Option<Instant>,
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            addresses: Table::new(MAX_ADDRESSES),
            aliases: Table::new(MAX_ALIASES),
        }
    }
}

fn text(name: &Name<'_>) -> String {
    name.to_string().to_ascii_lowercase()
}

impl Answers {
    pub fn hint(&self, ip: IpAddr, is_covered: impl Fn(&str) -> bool) -> Hint {
        let is_recent = |at: &Instant| at.elapsed() < LIFETIME;
        let is_bypassed = |it: &&Address| {
            (it.bypassed.as_ref()).is_some_and(|(name, at)| is_recent(at) && is_covered(name))
        };
        match self.addresses.get(&ip).filter(is_bypassed) {
            None => Hint::None,
            Some(it)
                if it.answered_at.iter().any(is_recent) && !it.other_at.iter().any(is_recent) =>
            {
                Hint::Bypassed
            }
            Some(_) => Hint::Shared,
        }
    }

    pub fn note_flow(&mut self, device: Device, ip: IpAddr, name: &str, is_covered: bool) {
        self.note(device, ip, is_covered.then_some(name));
    }

    pub fn note_answer(&mut self, device: Device, bytes: &[u8], is_covered: impl Fn(&str) -> bool) {
        let Ok(answer) = Packet::parse(bytes) else {
            return;
        };
        let Some(asked) = answer.questions.first().map(|it| text(&it.qname)) else {
            return;
        };
        let origin = self.aliases.renew(&asked, LIFETIME).cloned();
        let name = [Some(asked), origin]
            .into_iter()
            .flatten()
            .find(|it| is_covered(it));
        for record in &answer.answers {
            let ip = match (&record.rdata, &name) {
                (RData::A(it), _) => IpAddr::V4(it.address.into()),
                (RData::AAAA(it), _) => IpAddr::V6(it.address.into()),
                (RData::CNAME(alias), Some(name)) => {
                    self.aliases.insert(
                        Owner::local(device),
                        text(&alias.0),
                        LIFETIME,
                        name.clone(),
                    );
                    continue;
                }
                _ => continue,
            };
            let address = self.note(device, ip, name.as_deref());
            address.answered_at = name
                .as_ref()
                .map(|_| Instant::now())
                .or(address.answered_at);
        }
    }

    /// `name` is given if it is bypassed.
    fn note(&mut self, device: Device, ip: IpAddr, name: Option<&str>) -> &mut Address {
        if self.addresses.get(&ip).is_none() {
            self.addresses
                .insert(Owner::local(device), ip, LIFETIME, Address::default());
        }
        let address = self.addresses.renew(&ip, LIFETIME).expect("it is there");
        match name {
            Some(name) => address.bypassed = Some((name.into(), Instant::now())),
            None => address.other_at = Some(Instant::now()),
        }
        address
    }
}

#[tokio::test(start_paused = true)]
async fn an_address_is_bypassed_only_while_dns_gives_it_for_no_other_name() {
    use simple_dns::{CLASS, QCLASS, QTYPE, Question, ResourceRecord, TYPE, rdata::CNAME};

    let (mut answers, ip) = (Answers::default(), std::net::Ipv4Addr::new(192, 0, 2, 1));
    let is_covered = |name: &str| name.ends_with("video.test");
    let mut tell = |name: &'static str, data: RData<'static>| {
        let (mut answer, name) = (Packet::new_reply(1), Name::new(name).unwrap());
        let question = Question::new(
            name.clone(),
            QTYPE::TYPE(TYPE::A),
            QCLASS::CLASS(CLASS::IN),
            false,
        );
        answer.questions.push(question);
        answer
            .answers
            .push(ResourceRecord::new(name, CLASS::IN, 5, data));
        answers.note_answer(Device(1), &answer.build_bytes_vec().unwrap(), is_covered);
        answers.hint(ip.into(), is_covered)
    };
    let alias = RData::CNAME(CNAME(Name::new("edge.cdn.test").unwrap()));
    assert_eq!(tell("WWW.video.test", alias), Hint::None);
    assert_eq!(tell("edge.cdn.test", RData::A(ip.into())), Hint::Bypassed);
    assert_eq!(tell("other.test", RData::A(ip.into())), Hint::Shared);
    tokio::time::advance(LIFETIME).await;
    assert_eq!(tell("video.test", RData::A(ip.into())), Hint::Bypassed);
    assert_eq!(answers.hint(ip.into(), |_| false), Hint::None);

    let claimed = [192, 0, 2, 2].into();
    answers.note_flow(Device(2), claimed, "video.test", true);
    assert_eq!(answers.hint(claimed, is_covered), Hint::Shared);
}
