//! The `warmlane` command.

// The system's allocator keeps what a burst of uploads took, and is slower at small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    warmlane::cli::main()
}
