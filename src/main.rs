//! The `hotpool` daemon and its command line.

/// Most of what a task allocates is freed on another thread, which glibc's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hotpool::run_binary()
}
