//! Scenario and trace files as people save them.

use crate::Folder;

const SCENARIO: &str =
    "[[path]]\nrtt_ms = 20\ntrace = 'link.trace'\n\n[workload]\nsize = 9000\ncount = 3\n";
const TRACE: &str = "1\n1\n4\n25\n";

#[test]
fn the_way_a_file_was_saved_does_not_change_the_result() {
    let folder = Folder::new();
    let run = |save: fn(&str) -> Vec<u8>, scheduler| {
        folder.write("s.toml", save(SCENARIO));
        folder.write("link.trace", save(TRACE));
        folder
            .run(&format!("sim s.toml --json --scheduler {scheduler}"))
            .unwrap()
    };
    let plain = run(|text| text.into(), "sttf");
    let ways: [fn(&str) -> Vec<u8>; 4] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")).into(),
        |text| text.trim_end().replace('\n', "\r").into(),
        |text| text.replace("25", "25.0").replace("9000", "9000.0").into(),
        |text| {
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
    ];
    for save in ways {
        assert_eq!(run(save, "STTF"), plain);
    }
}

#[test]
fn a_bad_trace_is_reported_with_both_files_and_lines() {
    let folder = Folder::new();
    folder.write("s.toml", SCENARIO);
    let error = || folder.run("sim s.toml").unwrap_err();
    assert!(error().starts_with("error: s.toml:3: trace link.trace: cannot read it"));
    for (trace, expected) in [
        (&b""[..], "link.trace:1: the trace is empty"),
        (b"5\n9\n7\n", "link.trace:3: the trace is not sorted"),
        (b"5\n\xe9\n", "link.trace:2: not UTF-8"),
    ] {
        folder.write("link.trace", trace);
        assert!(
            error().starts_with(&format!("error: s.toml:3: trace {expected}")),
            "{}",
            error()
        );
    }
}

#[test]
fn unknown_names_list_the_known_ones() {
    let folder = Folder::new();
    assert!(
        folder
            .run("sim equl")
            .unwrap_err()
            .contains("equal, near-far")
    );
    assert!(
        folder
            .run("sim equal --scheduler stf")
            .unwrap_err()
            .contains("sttf")
    );
    assert!(
        folder
            .run("sim equal --cc vegas")
            .unwrap_err()
            .contains("cubic")
    );
}

/// The files in `tests/stored` are as a release took them. Add to them, and never edit one.
#[test]
fn a_stored_scenario_opens_whole() {
    let folder = Folder::new();
    folder.write("s.toml", include_str!("../stored/scenario.toml"));
    folder.write("link.trace", include_str!("../stored/link.trace"));
    let json = folder.json("sim s.toml");
    assert!(json["seed"] == 7 && json["cc"] == "cubic", "{json}");
    let result = &json["results"][0];
    assert!(
        result["samples"] == 40 && result["bytes"] == 440_000,
        "{result}"
    );
    // The backup takes over during the cut, and gives way after it.
    let share = |path: usize| result["path_bytes"][path].as_f64().unwrap() / 440_000.0;
    assert!(share(0) > 0.3 && share(1) > 0.2, "{result}");
}
