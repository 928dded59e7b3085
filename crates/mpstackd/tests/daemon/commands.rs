//! The commands that start no daemon.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use mpstack_lab::live::testbed::live_test;
use tempfile::TempDir;

use crate::rig::{PATIENCE, Rig};

/// Whether it succeeded, its stdout and its stderr.
fn mpstackd(folder: &TempDir, arguments: &str) -> (bool, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mpstackd"));
    let output = command
        .current_dir(folder)
        .args(arguments.split(' '))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.success(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn keygen_writes_a_private_file_once() {
    let folder = TempDir::new().unwrap();
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert_eq!(
        mpstackd(&folder, "keygen a"),
        (true, String::new(), String::new())
    );
    assert_eq!(
        folder
            .path()
            .join("a")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    let first = read("a");
    let (succeeded, _, error) = mpstackd(&folder, "keygen a");
    assert!(
        !succeeded && error.contains("a exists") && read("a") == first,
        "{error}"
    );
    mpstackd(&folder, "keygen b");
    assert_ne!(read("b"), first);
}

#[test]
fn check_prints_the_settings_and_only_warns_of_absent_interfaces() {
    let folder = TempDir::new().unwrap();
    let config = "role = 'client'\nserver = 'example.com:4500'\nsocks = 1080\nkey_file = 'key'\npath = 'absent0'";
    fs::write(folder.path().join("config"), config).unwrap();
    let (succeeded, _, error) = mpstackd(&folder, "check --config config");
    assert!(!succeeded && error.contains("mpstackd keygen"), "{error}");

    mpstackd(&folder, "keygen key");
    let (succeeded, settings, warnings) = mpstackd(&folder, "check --config config");
    assert!(succeeded && warnings.contains("absent0"), "{warnings}");
    assert!(
        settings.contains("socks = \"127.0.0.1:1080\"") && settings.contains("warm = 8"),
        "{settings}"
    );
}

#[test]
fn the_packaged_configs_are_valid() {
    let folder = TempDir::new().unwrap();
    mpstackd(&folder, "keygen tunnel.key");
    for role in ["client", "server"] {
        let sample = format!("{}/../../packaging/{role}.toml", env!("CARGO_MANIFEST_DIR"));
        fs::copy(sample, folder.path().join("config")).unwrap();
        let (succeeded, settings, error) = mpstackd(&folder, "check --config config");
        assert!(
            succeeded && settings.starts_with(&format!("role = \"{role}\"")),
            "{error}"
        );
    }
}

/// The files in `tests/stored` are as a release took them. Add to them, and never edit one.
#[test]
fn stored_configs_and_keys_open_whole() {
    let folder = TempDir::new().unwrap();
    let write = |name, text| fs::write(folder.path().join(name), text).unwrap();
    write("tunnel.key", include_str!("../stored/tunnel.key"));
    write("north.key", include_str!("../stored/north.key"));
    for stored in [
        include_str!("../stored/household.toml"),
        include_str!("../stored/households.toml"),
        include_str!("../stored/devices.toml"),
        include_str!("../stored/client.toml"),
        include_str!("../stored/server.toml"),
    ] {
        write("config", stored);
        let (succeeded, printed, error) = mpstackd(&folder, "check --config config");
        assert!(succeeded, "{error}");
        // Lists are printed in their short form, and the key file's path in full.
        let in_folder = format!("key_file = \"{}/", folder.path().display());
        let mut expected = stored.replace("key_file = \"", &in_folder);
        for (list, key) in [
            ("bypass", "cidr"),
            ("allow", "cidr"),
            ("announce", "address"),
        ] {
            if let Some((before, rest)) = expected.split_once(&format!("[[{list}]]\n{key} = ")) {
                let (value, after) = rest.split_once('\n').unwrap();
                expected = format!("{before}{list} = [{value}]\n{after}");
            }
        }
        for line in expected.lines() {
            let is_printed = printed.lines().any(|printed| printed == line);
            assert!(is_printed, "{line} is missing from {printed}");
        }
    }
}

#[test]
fn doctor_passes_a_good_host_and_gives_the_fix_for_a_bad_one() {
    live_test(|| {
        let rig = Rig::new()?;
        let host = rig.bed.client();
        let report = host.run("mpstackd doctor")?;
        assert!(
            report.contains("wan1") && report.contains("wan2"),
            "{report}"
        );

        host.nft("table inet other { chain forward { type filter hook forward priority 0; policy drop; }; }")?;
        let mut doctor = host.spawn("mpstackd", &["doctor", "--path", "wan9"])?;
        assert!(!doctor.wait(PATIENCE)?.success());
        let report = doctor.stdout();
        assert!(
            report.contains("wan9") && report.contains("inet other") && report.contains("fix: "),
            "{report}"
        );
        Ok(())
    });
}
