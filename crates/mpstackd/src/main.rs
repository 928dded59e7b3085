//! The `mpstackd` command.

fn main() -> std::process::ExitCode {
    mpstackd::main()
}
