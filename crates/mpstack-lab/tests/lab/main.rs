//! The `mpstack-lab` binary, run as its users run it.

mod files;
mod households;
mod papers;
mod senders;
mod sim;
mod sweep;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

/// A folder of one test's own, in which the command runs.
struct Folder(PathBuf);

impl Folder {
    fn new() -> Self {
        let test = std::thread::current().name().unwrap().replace("::", "-");
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
        _ = std::fs::remove_dir_all(&path);
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.0.join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.0.join(name)).unwrap()
    }

    /// Standard output, or standard error if the command fails.
    fn run(&self, arguments: &str) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mpstack-lab"));
        let output = command
            .current_dir(&self.0)
            .args(arguments.split(' '))
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        match output.status.success() {
            true => Ok(text(output.stdout)),
            false => Err(text(output.stderr)),
        }
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json")).unwrap()).unwrap()
    }

    /// The default scheduler's entry for this scenario.
    fn simulate(&self, scenario: &str) -> Value {
        self.write("scenario.toml", scenario);
        self.json("sim scenario.toml")["results"][0].take()
    }
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, tolerance: f64) {
    let found = found.as_f64().unwrap();
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{found} is not near {expected}"
    );
}
