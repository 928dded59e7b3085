use clap::FromArgMatches;

use super::{Role, Settings, parse};

const CLIENT: &str = r#"role = "client"
scheduler = "minrtt"

[[path]]
interface = "wan1"

[[path]]
interface = "wan2"
backup = true

[[forward]]
listen = "127.0.0.1:8002"
to = "10.9.0.2:8000"
"#;

fn from_flags(role: Role, flags: &str) -> anyhow::Result<Settings> {
    let command = Settings::flags().no_binary_name(true);
    Settings::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace())?)?
        .with_role(role)
}

#[track_caller]
fn assert_same(file: impl AsRef<[u8]>, expected: &Settings) {
    assert_eq!(parse(file.as_ref()).unwrap().differences(expected), [""; 0]);
}

fn error_of(result: anyhow::Result<Settings>) -> String {
    format!("{:#}", result.err().expect("it should be refused"))
}

#[test]
fn a_file_equals_its_flags_and_its_own_printout() {
    let client = "--scheduler minrtt --path wan1 --path wan2,backup --forward 8002=10.9.0.2:8000";
    let server = "--listen [::]:4500 --key-file k --allow 10.1.2.3/8 --allow ::1 --offload off \
                  --announce 192.0.2.1:4501 --deny-initial-joins --admin 9100 --duplicates 2 --checksum";
    let server_file = "role = 'server'\nlisten = '[::]:4500'\nkey_file = 'k'\noffload = false\n\
                       allow = ['10.0.0.0/8', { cidr = '::1/128' }]\ndeny_initial_joins = true\n\
                       admin = 9100\nduplicates = 2\nchecksum = 'on'\n[[announce]]\naddress = '192.0.2.1:4501'";
    for (role, flags, file) in [
        (Role::Client, client, CLIENT),
        (Role::Server, server, server_file),
    ] {
        let settings = from_flags(role, flags).unwrap();
        assert_same(file, &settings);
        assert_same(toml::to_string(&settings).unwrap(), &settings);
    }
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let expected = parse(CLIENT.as_bytes()).unwrap();
    let windows = format!("\u{feff}{}", CLIENT.replace('\n', "\r\n"));
    assert_same(&windows, &expected);
    assert_same(
        windows
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
        &expected,
    );
    assert_same(
        windows
            .encode_utf16()
            .flat_map(u16::to_be_bytes)
            .collect::<Vec<_>>(),
        &expected,
    );
    assert_same([b"# B\xfcro\n", CLIENT.as_bytes()].concat(), &expected);
    assert_same(
        CLIENT
            .replace("minrtt", "MinRTT")
            .replace("client", "Client"),
        &expected,
    );
}

#[test]
fn mistakes_name_their_line_and_the_likely_word() {
    for (right, wrong, expected) in [
        (
            "scheduler",
            "schedular",
            "line 2: unknown key `schedular`; did you mean `scheduler`?",
        ),
        (
            "scheduler",
            "HTTP-Proxy",
            "line 2: unknown key `HTTP-Proxy`; did you mean `http_proxy`?",
        ),
        (
            "backup",
            "bakup",
            "line 9: unknown field `bakup`, expected one of `interface`, `backup`",
        ),
        (
            "[[forward]]",
            "[[foward]]",
            "line 11: unknown key `foward`; did you mean `forward`?",
        ),
        ("backup", "cc", "line 9: `cc` does not belong in this table"),
        (
            "10.9.0.2:8000",
            "10.9.0.2",
            "line 13: \"10.9.0.2\" is not a host and port",
        ),
        ("minrtt", "fastest", "line 2: "),
        ("role = \"client\"", "", "`role` is missing"),
        ("client", "server", "`path` is a setting of the client"),
        ("wan2", "wan1", "`path` names \"wan1\" twice"),
    ] {
        let error = error_of(parse(CLIENT.replace(right, wrong).as_bytes()));
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn flags_that_cannot_work_together_say_why() {
    for (flags, expected) in [
        ("", "a client needs --forward or --server"),
        ("--socks 1080", "--socks needs --server"),
        ("--socks 1080 --server a:1", "--server needs --key-file"),
        (
            "--server a:1 --key-file k",
            "--server needs --socks or --http-proxy or --transparent or --transparent-host or --forward-udp or --publish",
        ),
        (
            "--forward 1=a:1 --key-file k",
            "--key-file needs --server: --forward is not encrypted",
        ),
        (
            "--forward 1=a:1 --admin 1",
            "two services would listen on 127.0.0.1:1",
        ),
        (
            "--forward 1=a:1 --max-subflows 9",
            "--max-subflows is 9; use 1 to 8",
        ),
        (
            "--forward 1=a:1 --workers 18446744073709551615",
            "--workers is 18446744073709551615; use 1 to 64",
        ),
        (
            "--forward 1=a:1 --duplicates 101",
            "--duplicates is 101; use 0 to 100",
        ),
        (
            "--server a:1 --key-file k --transparent lan0,backup",
            "--transparent takes the name of one interface, not \"lan0,backup\"",
        ),
        (
            "--expose 1=a:1",
            "--expose is a setting of the server, and this is a client",
        ),
    ] {
        assert_eq!(error_of(from_flags(Role::Client, flags)), expected);
    }
}

#[test]
fn each_flag_of_one_role_is_refused_in_the_other() {
    let values = ["", "direct", "1", "a:1", "1=a:1", "10.0.0.1"];
    for (role, other) in [(Role::Client, Role::Server), (Role::Server, Role::Client)] {
        for flag in Settings::flags()
            .get_arguments()
            .filter(|it| other.owns(it))
        {
            let flag = flag.get_long().unwrap();
            let expected = format!("--{flag} is a setting of the {other}, and this is a {role}");
            let error = |value| error_of(from_flags(role, &format!("--{flag} {value}")));
            assert!(values.map(error).contains(&expected), "{flag}");
        }
    }
}

#[test]
fn a_value_in_another_encoding_is_refused() {
    let file = b"role = 'server'\nkey_file = 'B\xfcro.key'";
    assert!(error_of(parse(file)).starts_with("line 2: not UTF-8"));
}

#[test]
fn a_key_given_as_the_config_is_not_echoed() {
    let secret = "5e".repeat(32);
    assert!(!error_of(parse(format!("mpstack-key-v1 {secret}").as_bytes())).contains("5e5e"));
}

#[test]
fn pasted_typography_is_named() {
    for (line, culprit) in [
        ("role =\u{a0}'client'", "non-breaking"),
        ("role = “client”", "curly quotes"),
    ] {
        assert!(error_of(parse(line.as_bytes())).contains(culprit));
    }
}

#[test]
fn caps_read_as_people_type_them() {
    let cap = |text: &str| {
        let file = format!(
            "role = 'client'\nforward = '1=a:1'\npath = 'lte, Metered, cap={text}, reset-day=31'"
        );
        let settings = parse(file.as_bytes())?;
        assert_same(toml::to_string(&settings)?, &settings);
        anyhow::Ok(settings.path[0].cap.map(|cap| cap.0))
    };
    for (text, megabytes) in [
        ("20GB", 20_000),
        ("20 gb", 20_000),
        ("1.5TB", 1_500_000),
        ("500M", 500),
    ] {
        assert_eq!(cap(text).unwrap(), Some(megabytes * 1_000_000), "{text}");
    }
    assert_eq!(cap("1 GiB").unwrap(), Some(1 << 30));
    for bad in ["20", "", "-1GB", "1,5TB", "lots"] {
        assert!(cap(bad).is_err(), "{bad}");
    }
}
