use super::*;

const FILE: &str = r#"seed = 7
cc = "reno"

[[path]]
name = "wifi"
rate_mbit = 25
rtt_ms = 15
loss = 0.01

[[event]]
at_s = 2
path = "wifi"
action = "cut"

[workload]
kind = "objects"
size = 22000
"#;

fn parse(text: &str) -> anyhow::Result<Scenario> {
    Scenario::parse(text, Path::new("links.toml"))
}

#[test]
fn spelling_does_not_change_the_scenario() {
    let plain = parse(FILE).unwrap();
    assert_eq!((plain.seed, plain.paths[0].queue_ms), (7, 50.0));
    assert_eq!(
        plain.workload,
        Some(Workload::Objects(Objects::new(22_000)))
    );
    for text in [
        format!("\u{feff}{FILE}"),
        FILE.replace('\n', "\r\n\r\n"),
        FILE.replace("25", "25.0").replace("22000", "22000.0"),
        FILE.replace("reno", "RENO").replace("cut", "Cut"),
    ] {
        assert_eq!(parse(&text).unwrap(), plain);
    }
}

#[test]
fn mistakes_are_reported_with_file_line_and_cause() {
    for (right, wrong, expected) in [
        (
            "rate_mbit",
            "rate_mbps",
            "links.toml:6: unknown key `rate_mbps`",
        ),
        (
            "= 25",
            "= 0",
            "links.toml:6: rate_mbit must be from 0.01 to 100000, not 0",
        ),
        ("= 25", "= nan", "links.toml:6: rate_mbit must be"),
        (
            "= 25",
            "= \"fast\"",
            "links.toml:6: invalid type: string \"fast\", expected a number",
        ),
        (
            "rate_mbit = 25",
            "",
            "links.toml:4: a path needs rate_mbit or trace",
        ),
        ("rtt_ms = 15", "", "links.toml:4: missing key `rtt_ms`"),
        ("0.01", "5", "links.toml:8: loss must be from 0 to 1, not 5"),
        (
            "loss = 0.01",
            "trace = \"gone\"",
            "links.toml:8: trace gone: cannot read it",
        ),
        (
            "path = \"wifi\"",
            "path = \"lte\"",
            "links.toml:12: no path is named \"lte\"",
        ),
        (
            "\"cut\"",
            "\"rate\"",
            "links.toml:13: action = \"rate\" needs rate_mbit",
        ),
        (
            "22000",
            "1e15",
            "links.toml:17: size must be from 1 to 10000000000",
        ),
        (
            "22000",
            "1e10",
            "links.toml:15: the workload moves more than the limit",
        ),
        ("22000", "1.5", "links.toml:17: size must be a whole number"),
    ] {
        let error = parse(&FILE.replace(right, wrong)).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    let pasted = parse(&FILE.replace("seed ", "seed\u{a0}")).unwrap_err();
    assert!(
        pasted
            .to_string()
            .ends_with("retype the '\\u{a0}' on this line")
    );
    let nine_paths = "[[path]]\nrate_mbit = 1\nrtt_ms = 1\n".repeat(9);
    let error = parse(&nine_paths).unwrap_err().to_string();
    assert_eq!(error, "links.toml:25: a scenario has at most 8 paths");
}

#[test]
fn built_in_scenarios_have_the_expected_limits() {
    let expected = [
        [22, 33, 105, 94],
        [12, 23, 75, 188],
        [23, 63, 313, 27],
        [41, 63, 214, 45],
        [23, 51, 212, 42],
        [25, 41, 132, 75],
        [26, 47, 150, 66],
        [38, 74, 316, 28],
    ];
    let figures = |scenario: &Scenario| {
        let limit = |size| scenario.limit_ms(&Objects::new(size));
        let capacity = scenario.capacity_mbit(false);
        [limit(22_000), limit(150_000), limit(1_000_000), capacity].map(|x| x.round() as u32)
    };
    let found: Vec<_> = Scenario::all_built_in().iter().map(figures).collect();
    assert_eq!(found, expected);
}

const HOUSEHOLD: &str = include_str!("../../tests/stored/household.toml");

#[test]
fn mistakes_in_a_household_name_their_cause() {
    for (right, wrong, expected) in [
        ("up_mbit = 2", "up_mbit = 0", "up_mbit must be from 0.01"),
        (
            "policer_bytes = 50000",
            "",
            "needs both policer_mbit and policer_bytes",
        ),
        (
            "policer_bytes = 50000",
            "policer_bytes = 300",
            "policer_bytes must be from 1514",
        ),
        ("grant_ms = 4", "grant_ms = -1", "grant_ms must be from 0"),
        ("loss = 0.02", "", "\"loss\" needs loss"),
        ("loss = 0.02", "loss = 2", "write 0.05 for 5%"),
        (
            "loss = 0.02",
            "loss = 0.02\nkeep_queue = true",
            "no other action takes them",
        ),
        (
            "path = \"dsl\"\nupload",
            "path = \"cable\"\nupload",
            "no path is named \"cable\"",
        ),
        ("[[rival]]", "[rival]", "with double brackets"),
        (
            "downloads = 3",
            "downloads = 1001",
            "downloads must be from 0 to 1000",
        ),
        ("chats = 2", "chats = 0", "chats must be from 1"),
        (
            "\"household\"",
            "\"bulk\"",
            "[[client]] needs a workload of kind",
        ),
        ("seconds = 3", "seconds = 86400", "more than the limit"),
    ] {
        assert!(HOUSEHOLD.contains(right), "{right}");
        let error = parse(&HOUSEHOLD.replacen(right, wrong, 1)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn what_the_links_allow_follows_policers_loss_events_and_rivals() {
    let scenario = parse(HOUSEHOLD).unwrap();
    let Some(Workload::Household(household)) = &scenario.workload else {
        panic!("{scenario:?}");
    };
    let assert_near = |found: f64, frames_mbit: f64| {
        let expected = frames_mbit * 1420.0 / 1514.0;
        assert!(
            (found / expected - 1.0).abs() < 1e-3,
            "{found} is not {expected}"
        );
    };
    // Of the three timed seconds, one is before the rate falls and two before the loss rises.
    let (dsl, lte) = ((12.0 + 2.0 * 6.0) / 3.0, 4.0 * (2.0 * 0.99 + 0.98) / 3.0);
    let [down, up] = [false, true].map(|upload| scenario.mean_capacities(household, upload));
    assert_near(down[0], dsl);
    assert_near(down[1], lte);
    assert_near(up[0], 2.0);
    assert_near(up[1], lte / 4.0);

    let ack_share = 39.0 / 1514.0;
    let all = (dsl + lte + 2.0 + lte / 4.0) * (1.0 - ack_share);
    assert_near(scenario.allowed_mbit(household, &[0.0]), all);
    assert_near(scenario.allowed_mbit(household, &[0.5]) + 0.5, all);
    // A rival that takes everything does not lower the bar to nothing.
    let contested = 2.0 - dsl * ack_share;
    assert_near(
        scenario.allowed_mbit(household, &[2.0]),
        all - 0.65 * contested,
    );
}
