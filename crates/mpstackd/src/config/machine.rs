//! Defaults that depend on the machine.

/// In MiB.
const MAX_DEFAULT_MEMORY: usize = 1024;

/// The default of `--max-memory`: a quarter of the machine's, since a router cannot spare more.
pub fn default_memory() -> usize {
    quarter_of(&std::fs::read_to_string("/proc/meminfo").unwrap_or_default())
}

fn quarter_of(meminfo: &str) -> usize {
    let mut words = meminfo.split_whitespace();
    let total = words.find(|&word| word == "MemTotal:").and(words.next());
    let kib = total.and_then(|kib| kib.parse().ok()).unwrap_or(usize::MAX);
    (kib / 1024 / 4).clamp(1, MAX_DEFAULT_MEMORY)
}

#[test]
fn a_small_machine_gets_a_small_default() {
    assert_eq!(quarter_of("MemTotal:  124680 kB\nMemFree:  60000 kB\n"), 30);
    assert_eq!(quarter_of("MemTotal:  24000000 kB\n"), MAX_DEFAULT_MEMORY);
}
