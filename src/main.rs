//! The `ashloom` command.

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> std::process::ExitCode {
    #[cfg(all(feature = "wgpu", target_os = "linux"))]
    keep_wayland_quiet();
    ashloom::cli::main(&ashloom::registry())
}

/// Graphics drivers look for a display, and on a server Wayland's library then prints an error about
/// `XDG_RUNTIME_DIR`. Given a socket's absolute path, it fails without a word.
#[cfg(all(feature = "wgpu", target_os = "linux"))]
#[allow(unsafe_code)]
fn keep_wayland_quiet() {
    if std::env::var_os("XDG_RUNTIME_DIR").is_none()
        && std::env::var_os("WAYLAND_DISPLAY").is_none()
    {
        // SAFETY: The process has only its main thread so far, so nothing reads the environment.
        unsafe { std::env::set_var("WAYLAND_DISPLAY", "/dev/null") };
    }
}
