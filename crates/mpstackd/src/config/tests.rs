use super::{Role, RoleSettings, Settings, parse, still_names};
use crate::cli;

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
    cli::settings_of(&format!("mpstackd {role} {flags}"))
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
        assert_same(settings.to_string(), &settings);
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
        (
            "client",
            "server",
            "line 11: `forward` is a setting of the client",
        ),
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
    for role in [Role::Client, Role::Server] {
        let mut keys = role.other().keys();
        keys.retain(|key| !role.has_key(key) && key != "client");
        assert!(keys.len() > 5);
        for key in keys {
            let flag = format!("--{}", key.replace('_', "-"));
            let expected = format!("is a setting of the {}, and this is a {role}", role.other());
            assert_eq!(
                error_of(from_flags(role, &flag)),
                format!("{flag} {expected}")
            );
            let file = format!("role = '{role}'\n{key} = 1");
            assert_eq!(
                error_of(parse(file.as_bytes())),
                format!("line 2: `{key}` {expected}")
            );
        }
    }
}

#[test]
fn a_broken_file_names_only_the_keys_that_are_still_in_it() {
    let folder = tempfile::TempDir::new().unwrap();
    let config = folder.path().join("server.toml");
    let named = |text: &str| {
        std::fs::write(&config, text).unwrap();
        let is_named = still_names(&config);
        ["north/key", "south/key"].map(|file| is_named(&folder.path().join(file)))
    };
    let head = "role = 'server'\nlisten = 4500\n[[client]\n";
    assert_eq!(
        named(&format!("{head}key_file = 'north/key")),
        [true, false]
    );
    assert_eq!(
        named(&format!(
            "{head}#key_file = 'north/key'\nkeyfile=\"./south/key\" # x"
        )),
        [false, true]
    );
    assert_eq!(named("half a file"), [true, true]);
}

#[test]
fn every_key_has_a_stored_fixture() {
    let stored = [
        include_str!("../../tests/stored/client.toml"),
        include_str!("../../tests/stored/server.toml"),
        include_str!("../../tests/stored/household.toml"),
        include_str!("../../tests/stored/households.toml"),
        include_str!("../../tests/stored/devices.toml"),
    ];
    let stored = stored.map(|file| file.parse::<toml::Table>().unwrap());
    let has = |role: Role, key: &str| {
        let is_its = |file: &&toml::Table| file["role"].as_str() == Some(&role.to_string());
        stored
            .iter()
            .filter(is_its)
            .any(|file| file.contains_key(key))
    };
    for role in [Role::Client, Role::Server] {
        (role.keys().iter()).for_each(|key| assert!(has(role, key), "{role}: {key}"));
    }
    for key in super::keys_of::<super::Common>() {
        assert!(has(Role::Client, &key) || has(Role::Server, &key), "{key}");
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
        assert_same(settings.to_string(), &settings);
        let RoleSettings::Client(client) = settings.role else {
            unreachable!()
        };
        anyhow::Ok(client.uplinks[0].cap.map(|cap| cap.0))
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
