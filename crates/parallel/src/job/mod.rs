//! The processes that were started together.

#[cfg(feature = "mpi")]
mod ending;
mod launcher;
mod process;

use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use launcher::{Launcher, TORCHRUN};
pub(crate) use process::Process;
#[cfg(feature = "mpi")]
pub(crate) use process::order_by_host;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "mpi")]
use crate::comm::mpi::Session;
use crate::comm::{Group, Postal};
use crate::{Error, Layout, Result};

/// This process alone, whose ranks are threads; or all that `mpirun` or `srun` started, each of which is one rank.
///
/// There is one per process, because MPI can be started only once. It is ended when the process exits.
pub struct Job {
    launcher: Option<Launcher>,
    index: usize,
    /// By rank.
    processes: Vec<Process>,
    deadline: Mutex<Duration>,
    /// `None` for one process.
    all: Option<Postal>,
    #[cfg(feature = "mpi")]
    pub(crate) session: Option<Session>,
}

static JOB: OnceLock<Result<Job, String>> = OnceLock::new();

impl Job {
    /// How long a rank may by default go without answering or making progress.
    pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);

    /// The job of this process. The first call waits for any other processes to make theirs.
    pub fn current() -> Result<&'static Self> {
        JOB.get_or_init(|| Self::join().map_err(|error| error.to_string()))
            .as_ref()
            .map_err(|error| Error::Layout(error.clone()))
    }

    fn join() -> Result<Self> {
        let launcher = Launcher::find(|key| std::env::var(key).ok());
        let alone = Self {
            launcher,
            index: 0,
            processes: vec![Process::this("this machine".into())],
            deadline: Mutex::new(Self::DEFAULT_DEADLINE),
            all: None,
            #[cfg(feature = "mpi")]
            session: None,
        };
        let Some(Launcher { name, size, .. }) = launcher.filter(|launcher| launcher.size > 1)
        else {
            return Ok(alone);
        };
        let refuse = |remedy: &str| {
            Error::Layout(format!(
                "{name} started {size} copies of this program, which cannot reach each other and would each train alone; {remedy}"
            ))
        };
        if name == TORCHRUN {
            return Err(refuse(
                "use mpirun or `srun --mpi=pmix`, or start one copy without RANK and WORLD_SIZE",
            ));
        }
        #[cfg(not(feature = "mpi"))]
        return Err(refuse("build it with the `mpi` feature, or start one copy"));
        #[cfg(feature = "mpi")]
        {
            let session = Session::start(Self::DEFAULT_DEADLINE)?;
            let (index, processes) = (session.rank, session.processes.clone());
            if processes.len() != size {
                return Err(refuse(
                    "use `srun --mpi=pmix`, or the mpirun of the MPI library that it was built with",
                ));
            }
            ending::at_exit();
            let all = Some(Postal::all(session.post.clone(), "job", index, size));
            Ok(Self {
                index,
                processes,
                all,
                session: Some(session),
                ..alone
            })
        }
    }

    /// The number of processes.
    pub fn processes(&self) -> usize {
        self.processes.len()
    }

    /// This process's number, which is its rank if there are several. Those of one machine are consecutive.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The numbers of the processes on this machine.
    #[doc(hidden)]
    pub fn here(&self) -> Range<usize> {
        let first = self
            .processes
            .iter()
            .position(|process| process.host == self.host())
            .unwrap_or(0);
        first..first + process::host_sizes(&self.processes)[self.host()]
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
        match (self.launcher, self.processes()) {
            (Some(Launcher { name, .. }), count @ 2..) => {
                format!(
                    "{count} MPI processes on {} machine(s), started by {name}",
                    process::host_sizes(&self.processes).len()
                )
            }
            _ => "one process, whose ranks are threads".into(),
        }
    }

    /// With several processes, raises a `dp` of 1 to use those that tp and pp leave, and checks that each is one rank.
    ///
    /// Returns a warning if a tensor group would span machines.
    pub fn fit(&self, layout: &mut Layout) -> Result<Option<String>> {
        let (count, model_ranks) = (self.processes(), layout.tp.saturating_mul(layout.pp));
        if count == 1 || model_ranks == 0 {
            return Ok(None);
        }
        if layout.dp == 1 && count.is_multiple_of(model_ranks) {
            layout.dp = count / model_ranks;
        }
        self.check_ranks(layout.ranks())
            .map_err(|error| Error::Layout(format!("with {layout}, {error}")))?;
        let is_spanned = process::host_sizes(&self.processes)
            .values()
            .any(|size| !size.is_multiple_of(layout.tp));
        Ok(is_spanned.then(|| {
            format!(
                "warning: tp {} spans machines, which is slow; start a multiple of it on each",
                layout.tp
            )
        }))
    }

    /// Checks that the job can have this many ranks.
    #[doc(hidden)]
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        match self.processes() {
            count if count == 1 || count == ranks => Ok(()),
            count => Err(Error::Layout(format!(
                "{ranks} ranks are needed and {count} processes were started; start {ranks}, or make dp x tp x pp {count}"
            ))),
        }
    }

    /// How long another process may go without answering or making progress before waiting for it is an error.
    pub fn set_deadline(&self, deadline: Duration) {
        *self.deadline.lock().unwrap_or_else(PoisonError::into_inner) = deadline;
        #[cfg(feature = "mpi")]
        self.session
            .iter()
            .for_each(|session| session.post.set_deadline(deadline));
    }

    /// The time that [`Job::set_deadline`] set.
    #[doc(hidden)]
    pub fn deadline(&self) -> Duration {
        *self.deadline.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Every process's small `value`, in order; also a barrier. Call it outside [`launch`](crate::launch).
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        operation: &str,
        value: T,
    ) -> Result<Vec<T>> {
        match &self.all {
            Some(all) => {
                Group::plain("job", std::sync::Arc::new(all.clone())).exchange(operation, value)
            }
            None => Ok(vec![value]),
        }
    }

    /// Tells the other processes that this one has failed, so that none waits for it. The job cannot go on after that.
    pub fn fail(&self) {
        #[cfg(feature = "mpi")]
        self.session.iter().for_each(|session| session.post.fail());
    }

    /// For a program's end, with its exit status and a way to report its error if it failed.
    ///
    /// If any process of a job has failed, the lowest that did so on its own reports, and all exit with its status.
    pub fn conclude(_status: u8, report: Option<impl FnOnce()>) {
        #[cfg(feature = "mpi")]
        if let Some(Ok(job)) = JOB
            .get()
            .filter(|job| job.as_ref().is_ok_and(|job| job.session.is_some()))
        {
            return ending::end(job, _status.into(), report);
        }
        report.into_iter().for_each(|report| report());
    }
}
