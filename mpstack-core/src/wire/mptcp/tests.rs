use super::*;
use proptest::prelude::*;

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
        .collect()
}

/// Option bodies as Linux sends them.
const FROM_LINUX: [&str; 10] = [
    "0181",
    "01818b83b2613f6785b7",
    "018138d1ea21b3401b9b8b83b2613f6785b7",
    "30057f0000025aafbc8ad16d92e0",
    "31057f000002",
    "1000dea7e1fedee37116",
    "1005079de67bc592ec7005358f26",
    "10006aea0945e8455428008eafa120291385c64f853f",
    "200df42e1d48bbc66423b4bdbd0b0000000100052a74",
    "201f1d2dc357f42e1d4dbbc66423b4bdbd100000000000016e46",
];

#[test]
fn writes_back_what_linux_sent() {
    for body in FROM_LINUX.map(bytes) {
        assert_eq!(
            MptcpOption::parse(&body)
                .unwrap()
                .unwrap()
                .body()
                .as_slice(),
            body
        );
    }
}

#[test]
fn reads_a_mapping_with_mixed_sizes() {
    let expected = Dss {
        data_ack: Some(DataSeq::Short(0xf42e_1d48)),
        mapping: Some(DssMapping {
            data_seq: DataSeq::Long(0xbbc6_6423_b4bd_bd0b),
            subflow_seq: 1,
            length: 5,
            checksum: Some(0x2a74),
            data_fin: false,
        }),
    };
    assert_eq!(
        MptcpOption::parse(&bytes(FROM_LINUX[8])),
        Ok(Some(MptcpOption::Dss(expected)))
    );
}

#[test]
fn one_byte_too_few_or_many_is_malformed() {
    for mut body in FROM_LINUX.map(bytes) {
        assert_eq!(MptcpOption::parse(&body[..body.len() - 1]), Err(Malformed));
        body.push(0);
        assert_eq!(MptcpOption::parse(&body), Err(Malformed));
    }
}

#[test]
fn version_zero_is_not_ours() {
    assert_eq!(MptcpOption::parse(&bytes("00810102030405060708")), Ok(None));
}

proptest! {
    #[test]
    fn whatever_parses_survives_a_round_trip(body in prop::collection::vec(any::<u8>(), 0..=38)) {
        if let Ok(Some(option)) = MptcpOption::parse(&body) {
            prop_assert_eq!(MptcpOption::parse(&option.body()), Ok(Some(option)));
        }
    }
}
