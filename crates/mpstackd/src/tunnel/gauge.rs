//! What each end knows of a link. Only a sender knows capacity and loss, so the client asks the
//! server for the other direction.

use mpstack::{Stream, SubflowState, SubflowStats};

use super::fields::{field, values};

const GAUGE: u8 = 4;
const NEW_OFFER: u8 = 5;
/// Loss is encoded as a number of parts in this many.
const WHOLE: f64 = 10_000.0;

/// The server's answer.
#[derive(Debug, PartialEq)]
pub struct Gauges {
    pub(super) links: Vec<Gauge>,
    /// An offer is long, so the client asks for it only when it has changed.
    pub(super) has_new_offer: bool,
}

/// One direction of a link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gauge {
    /// MPTCP's ID of the client's address, which no NAT changes.
    pub(crate) address_id: u8,
    /// Bits per second.
    pub(crate) capacity: Option<u64>,
    pub(crate) loss: Option<f64>,
}

/// The subflows of a stream that work.
pub(super) fn active_subflows(stream: &Stream) -> Vec<SubflowStats> {
    let mut subflows = stream.stats().unwrap_or_default().subflows;
    subflows.retain(|subflow| subflow.state == SubflowState::Active);
    subflows
}

impl From<&SubflowStats> for Gauge {
    fn from(subflow: &SubflowStats) -> Self {
        Self {
            address_id: subflow.client_address_id,
            capacity: subflow.capacity,
            loss: subflow.measured_loss,
        }
    }
}

impl Gauges {
    /// Its fields.
    pub fn encode(&self) -> Vec<u8> {
        let encode = |gauge: &Gauge| {
            let loss = (gauge
                .loss
                .map_or(u16::MAX, |loss| (loss * WHOLE).round() as u16))
            .to_be_bytes();
            let capacity = gauge.capacity.unwrap_or(0).to_be_bytes();
            field(GAUGE, &[&[gauge.address_id][..], &loss, &capacity].concat())
        };
        let news = self.has_new_offer.then(|| field(NEW_OFFER, &[]));
        self.links
            .iter()
            .map(encode)
            .chain(news)
            .flatten()
            .collect()
    }

    /// `None` if it is malformed.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let decode = |value: &[u8]| {
            let (&[address_id, high, low], capacity) = value.split_first_chunk()?;
            Some(Gauge {
                address_id,
                capacity: Some(u64::from_be_bytes(*capacity.first_chunk()?))
                    .filter(|&rate| rate > 0),
                loss: Some(f64::from(u16::from_be_bytes([high, low])) / WHOLE)
                    .filter(|&loss| loss <= 1.0),
            })
        };
        Some(Self {
            links: values(record, GAUGE)?
                .into_iter()
                .map(decode)
                .collect::<Option<_>>()?,
            has_new_offer: !values(record, NEW_OFFER)?.is_empty(),
        })
    }
}

#[test]
fn gauges_have_the_documented_bytes() {
    let links = vec![Gauge {
        address_id: 2,
        capacity: Some(0x0102_0304),
        loss: Some(0.03),
    }];
    let gauges = Gauges {
        links,
        has_new_offer: true,
    };
    let bytes = b"\x04\0\x0b\x02\x01\x2c\0\0\0\0\x01\x02\x03\x04\x05\0\0";
    assert_eq!(gauges.encode(), bytes);
    assert_eq!(Gauges::decode(bytes), Some(gauges));
}
