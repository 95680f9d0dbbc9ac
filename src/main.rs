//! The `warmlane` command.

fn main() -> std::process::ExitCode {
    warmlane::Cli::new().main()
}
