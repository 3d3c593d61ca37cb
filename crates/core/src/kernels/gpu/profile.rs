//! Counts and times what one thread puts on a GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use burn::cubecl::MemoryScope;
use burn::cubecl::future::block_on;
use burn::cubecl::logging::{LaunchObservation, LaunchObserver, TimingMethod, TimingRequest};

use super::buffer::Gpu;

/// All launches of one kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Launches {
    /// How many there were.
    pub count: u64,
    /// Their time on the device.
    pub time: Duration,
}

/// What was put on a GPU while [`record`] ran.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// Kernels and vendor calls, by name.
    pub kernels: BTreeMap<String, Launches>,
    /// The most bytes that tensors took at any launch.
    pub peak_bytes: u64,
    /// The most bytes that the allocator held for them.
    pub reserved_bytes: u64,
}

struct Recorder {
    gpu: Gpu,
    thread: ThreadId,
    profile: Mutex<Profile>,
}

/// CubeCL has one observer for the process, and vendor calls go to the same one.
static RECORDER: RwLock<Option<Arc<Recorder>>> = RwLock::new(None);

/// `crate::module::KernelName<F>` as `KernelName`.
fn short_name(kernel: &str) -> String {
    let without_generics = kernel.split('<').next().unwrap_or(kernel);
    without_generics
        .rsplit("::")
        .next()
        .unwrap_or(kernel)
        .to_owned()
}

impl Recorder {
    fn is_own_thread(&self) -> bool {
        thread::current().id() == self.thread
    }

    fn update(&self, change: impl FnOnce(&mut Profile)) {
        change(&mut self.profile.lock().unwrap_or_else(PoisonError::into_inner));
    }
}

impl LaunchObserver for Recorder {
    fn launched(&self, kernel: &'static str) {
        if !self.is_own_thread() {
            return;
        }
        // A kernel's results are allocated before its launch, so memory is at its highest at one of these moments.
        let usage = self
            .gpu
            .client
            .memory_report(MemoryScope::CurrentStream)
            .usage();
        self.update(|profile| {
            profile.kernels.entry(short_name(kernel)).or_default().count += 1;
            profile.peak_bytes = profile.peak_bytes.max(usage.bytes_in_use);
            profile.reserved_bytes = profile.reserved_bytes.max(usage.bytes_reserved);
        });
    }

    fn timing(&self) -> TimingRequest {
        TimingRequest::Resolved
    }

    fn timed(&self, kernel: &'static str, duration: Duration, _: TimingMethod) {
        if self.is_own_thread() {
            self.update(|profile| {
                profile.kernels.entry(short_name(kernel)).or_default().time += duration
            });
        }
    }
}

/// Removes the recorder, however the work ends.
struct Recording(
    #[expect(dead_code, reason = "it observes until it is dropped")] LaunchObservation,
);

impl Drop for Recording {
    fn drop(&mut self) {
        *RECORDER.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Runs `work`, and records what it launches from this thread. Only one thread of a process may record at a time.
///
/// Each kernel is waited for, so the work takes longer than it otherwise would.
pub fn record<R>(gpu: &Gpu, work: impl FnOnce() -> R) -> (R, Profile) {
    let recorder = Arc::new(Recorder {
        gpu: gpu.clone(),
        thread: thread::current().id(),
        profile: Mutex::default(),
    });
    *RECORDER.write().unwrap_or_else(PoisonError::into_inner) = Some(recorder.clone());
    let recording = Recording(LaunchObservation::new(recorder.clone()));
    let result = work();
    drop(recording);
    let profile = recorder
        .profile
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone();
    (result, profile)
}

/// Runs `call`, which queues work of a vendor's library, and records it as a launch of `name`.
///
/// Work on a stream of its own, as NCCL's is, gets counted but takes no time on this thread's stream.
pub fn vendor_call<R>(name: &'static str, call: impl FnOnce() -> R) -> R {
    let recorder = RECORDER
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .clone();
    let Some(recorder) = recorder.filter(|recorder| recorder.is_own_thread()) else {
        return call();
    };
    recorder.launched(name);
    let client = &recorder.gpu.client;
    let window = client.profile_start();
    let result = call();
    // A device refuses to time while it captures a graph.
    if let Ok(measured) = window.and_then(|window| client.profile_end(window))
        && let Some(ticks) = block_on(measured.resolve())
    {
        recorder.timed(name, ticks.duration(), TimingMethod::Device);
    }
    result
}
