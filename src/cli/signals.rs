//! Signals that ask a run to save and stop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::signal::*;
use signal_hook::flag;

/// A flag that SIGTERM, SIGINT, SIGUSR1 and SIGHUP set, for the rest of the process's life.
///
/// A second SIGINT ends the process at once, for someone who will not wait. Schedulers repeat the others.
pub(super) fn stop_flag() -> Arc<AtomicBool> {
    let stop = Arc::<AtomicBool>::default();
    let interrupted = Arc::<AtomicBool>::default();
    // Registering fails only for signals that cannot be caught, which these are not.
    let _ = flag::register_conditional_default(SIGINT, interrupted.clone());
    let _ = flag::register(SIGINT, interrupted);
    for signal in [
        SIGINT,
        SIGTERM,
        #[cfg(unix)]
        SIGUSR1,
    ] {
        let _ = flag::register(signal, stop.clone());
    }
    // `nohup` ignores SIGHUP so that a run outlives its terminal, and a handler would undo that.
    #[cfg(unix)]
    if !is_ignored(SIGHUP) {
        let _ = flag::register(SIGHUP, stop.clone());
    }
    stop
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: All zeros are a valid `sigaction`. Given no new action, the call only fills that struct.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        let status = libc::sigaction(signal, std::ptr::null(), &mut current);
        status == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
