//! Signals that ask a run to save and stop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::signal::*;
use signal_hook::flag;

/// A flag that SIGTERM, SIGINT and SIGUSR1 set, for the rest of the process's life.
///
/// A second SIGINT ends the process at once, for someone who will not wait. Schedulers repeat the other two.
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
    stop
}
