//! The `ashloom` command.

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> std::process::ExitCode {
    ashloom::cli::main(&ashloom::registry())
}
