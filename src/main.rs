//! The `hotpool` daemon and its command line.

mod daemon;

fn main() -> std::process::ExitCode {
    daemon::cli::main()
}
