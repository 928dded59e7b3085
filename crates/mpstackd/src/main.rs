//! The `mpstackd` command.

/// musl's own allocator hands each large buffer back to the kernel, and faults the next one in.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    mpstackd::main()
}
