//! The `warmlane` command.

fn main() -> std::process::ExitCode {
    warmlane::cli::main()
}
