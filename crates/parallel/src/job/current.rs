//! The job that this process belongs to.

use std::io::{self, IsTerminal};
use std::ops::Range;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "mpi")]
use super::ending;
use super::launcher::{Launcher, TORCHRUN};
#[cfg(feature = "mpi")]
use crate::comm::{Group, mpi::Session};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::lock::lock;
use crate::process::{Process, host_sizes};

/// This process alone, whose ranks are threads; or all that `mpirun` or `srun` started, each of which
/// is one rank.
///
/// There is one per process, because MPI can be started only once. It is ended when the process exits.
pub struct Job {
    launcher: Option<Launcher>,
    index: usize,
    /// By rank.
    processes: Vec<Process>,
    /// `None` for one process.
    #[cfg(feature = "mpi")]
    pub(crate) session: Option<Session>,
}

static JOB: OnceLock<Result<Job, String>> = OnceLock::new();
static DEADLINE: Mutex<Duration> = Mutex::new(Job::DEFAULT_DEADLINE);

/// The time that [`Job::set_deadline`] set. Asking for it does not start MPI.
pub(crate) fn deadline() -> Duration {
    *lock(&DEADLINE)
}

impl Job {
    /// How long a rank may by default go without answering or making progress.
    pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);

    /// The job of this process. The first call waits for any other processes to make theirs.
    #[doc(alias = "init_process_group")]
    pub fn current() -> Result<&'static Self> {
        match JOB.get_or_init(|| Self::join().map_err(|error| error.to_string())) {
            Ok(job) => Ok(job),
            Err(message) => Err(Error::Layout(message.clone())),
        }
    }

    fn join() -> Result<Self> {
        let launcher = Launcher::find(|key| std::env::var(key).ok(), io::stdin().is_terminal());
        match launcher {
            Some(launcher) if launcher.may_have_others() && launcher.name == TORCHRUN => {
                Err(launcher.refusal("use mpirun or `srun --mpi=pmix`, or start one copy without RANK and WORLD_SIZE"))
            }
            // Without MPI, the first process of a launcher that states no size cannot know of others.
            Some(Launcher { rank: 0, size: None, .. }) if !cfg!(feature = "mpi") => Ok(Self::alone(launcher)),
            Some(launcher) if launcher.may_have_others() => Self::join_others(launcher),
            _ => Ok(Self::alone(launcher)),
        }
    }

    fn alone(launcher: Option<Launcher>) -> Self {
        Self {
            launcher,
            index: 0,
            processes: vec![Process::this("this machine".into())],
            #[cfg(feature = "mpi")]
            session: None,
        }
    }

    #[cfg(not(feature = "mpi"))]
    fn join_others(launcher: Launcher) -> Result<Self> {
        Err(launcher.refusal("build it with the `mpi` feature, or start one copy"))
    }

    #[cfg(feature = "mpi")]
    fn join_others(launcher: Launcher) -> Result<Self> {
        let session = Session::start(Self::DEFAULT_DEADLINE)?;
        if launcher
            .size
            .is_some_and(|size| size != session.processes.len())
            || launcher.rank >= session.processes.len()
        {
            return Err(launcher.refusal(
                "use `srun --mpi=pmix`, or the mpirun of the MPI library that it was built with",
            ));
        }

        // A program need not call `conclude`.
        extern "C" fn end_at_exit() {
            Job::conclude(0, None::<fn()>);
        }
        // SAFETY: the handler is a plain function, valid for the life of the process.
        #[expect(unsafe_code)]
        unsafe {
            libc::atexit(end_at_exit)
        };

        Ok(Self {
            launcher: Some(launcher),
            index: session.rank,
            processes: session.processes.clone(),
            session: Some(session),
        })
    }

    /// The number of processes.
    #[doc(alias = "world_size")]
    pub fn processes(&self) -> usize {
        self.processes.len()
    }

    /// This process's number, which is its rank if there are several. Those of one machine are
    /// consecutive.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The numbers of the processes on this machine.
    #[doc(hidden)]
    pub fn here(&self) -> Range<usize> {
        let is_here = |process: &Process| process.host == self.host();
        let first = self.processes.iter().position(is_here).unwrap_or(0);
        first..first + host_sizes(&self.processes)[self.host()]
    }

    pub(crate) fn host(&self) -> &str {
        &self.processes[self.index].host
    }

    /// The threads that this process can have to itself.
    #[doc(hidden)]
    pub fn share_of_cores(&self) -> usize {
        self.processes[self.index].share_of_cores(&self.processes)
    }

    /// The launcher, the processes and their machines, in words.
    #[doc(hidden)]
    pub fn describe(&self) -> String {
        let count = self.processes();
        match self.launcher {
            Some(Launcher { name, .. }) if count > 1 => {
                let machines = host_sizes(&self.processes).len();
                format!("{count} MPI processes on {machines} machine(s), started by {name}")
            }
            _ => "one process, whose ranks are threads".into(),
        }
    }

    /// With several processes, raises a `dp` of 1 to use those that cp, tp and pp leave, and checks that
    /// each is one rank.
    ///
    /// Returns a warning if a tensor group would span machines.
    pub fn fit(&self, layout: &mut Layout) -> Result<Option<String>> {
        let count = self.processes();
        let model_ranks = layout
            .cp
            .saturating_mul(layout.tp)
            .saturating_mul(layout.pp);
        if count == 1 || model_ranks == 0 {
            return Ok(None);
        }
        if layout.dp == 1 && count.is_multiple_of(model_ranks) {
            layout.dp = count / model_ranks;
        }
        if let Err(error) = self.check_ranks(layout.ranks()) {
            return Err(Error::Layout(format!("with {layout}, {error}")));
        }

        let tp = layout.tp;
        let is_spanned = host_sizes(&self.processes)
            .values()
            .any(|size| !size.is_multiple_of(tp));
        Ok(is_spanned.then(|| {
            format!(
                "warning: tp {tp} spans machines, which is slow; start a multiple of it on each"
            )
        }))
    }

    /// Checks that the job can have this many ranks.
    #[doc(hidden)]
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let count = self.processes();
        if count == 1 || count == ranks {
            return Ok(());
        }
        Err(Error::Layout(format!(
            "{ranks} ranks are needed and {count} processes were started; start {ranks}, or make dp x tp x pp {count}"
        )))
    }

    /// How long another rank may go without answering or making progress before waiting for it is an
    /// error.
    #[doc(alias = "timeout")]
    pub fn set_deadline(&self, deadline: Duration) {
        *lock(&DEADLINE) = deadline;
        #[cfg(feature = "mpi")]
        if let Some(session) = &self.session {
            session.transport.set_deadline(deadline);
        }
    }

    /// Every process's small `value`, in order; also a barrier. Call it outside
    /// [`launch`](crate::launch).
    #[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        operation: &str,
        value: T,
    ) -> Result<Vec<T>> {
        #[cfg(feature = "mpi")]
        if let Some(session) = &self.session {
            return Group::plain("job", session.job_group.clone()).exchange(operation, value);
        }
        Ok(vec![value])
    }

    /// Tells the other processes that this one has failed, so that none waits for it. The job cannot
    /// go on after that.
    pub fn fail(&self) {
        #[cfg(feature = "mpi")]
        if let Some(session) = &self.session {
            session.transport.fail();
        }
    }

    /// For a program's end, with its exit status and a way to report its error if it failed.
    ///
    /// If any process of a job has failed, the lowest that did so on its own reports, and all exit
    /// with its status.
    #[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
    pub fn conclude(status: u8, report: Option<impl FnOnce()>) {
        #[cfg(feature = "mpi")]
        if let Some(Ok(Self {
            session: Some(session),
            ..
        })) = JOB.get()
        {
            return ending::end(session, status.into(), report);
        }
        if let Some(report) = report {
            report();
        }
    }
}
