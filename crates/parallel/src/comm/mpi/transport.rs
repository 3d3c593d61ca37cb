//! The progress engine as a [`Transport`] that any thread may call and wait on.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ashloom_core::host;
use burn::Tensor;

use super::flight::{Flight, MOST_VALUES};
use super::groups::Landing;
use super::progress::ProgressEngine;
use super::wait::{Awaited, Waiter};
use crate::comm::communicator::{Message, Pending};
use crate::comm::transport::{
    Address, Call, Envelope, GroupKey, Lane, NativeCollectives, Transport,
};
use crate::error::Result;
use crate::lock::lock;
use crate::process::Process;

/// A wait polls without pause for this long, and then sleeps between polls.
const SPIN: Duration = Duration::from_millis(20);
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// How often the background thread polls while something is under way, and otherwise.
const BUSY_POLL: Duration = Duration::from_millis(1);
const IDLE_POLL: Duration = Duration::from_millis(5);

pub(crate) struct MpiTransport {
    engine: Mutex<ProgressEngine>,
    /// By rank.
    processes: Vec<Process>,
    /// The thread that does the rank's own work.
    own_thread: Mutex<ThreadId>,
    waits: AtomicU64,
}

impl MpiTransport {
    pub(super) fn new(engine: ProgressEngine, processes: Vec<Process>) -> Self {
        Self {
            engine: Mutex::new(engine),
            processes,
            own_thread: Mutex::new(thread::current().id()),
            waits: AtomicU64::new(0),
        }
    }

    pub(super) fn engine(&self) -> MutexGuard<'_, ProgressEngine> {
        lock(&self.engine)
    }

    /// Makes the calling thread the rank's own. With `reports_progress`, a rank that goes quiet is
    /// taken to hang.
    pub(crate) fn begin(&self, reports_progress: bool) {
        *lock(&self.own_thread) = thread::current().id();
        self.engine().liveness.expect_progress(reports_progress);
    }

    pub(crate) fn set_deadline(&self, deadline: Duration) {
        self.engine().liveness.deadline = deadline;
    }

    /// Tells all ranks that this one has failed.
    pub(crate) fn fail(&self) {
        self.engine().fail();
    }

    /// The lowest rank that is known to have failed.
    pub(crate) fn failed(&self) -> Option<usize> {
        self.engine().failed
    }

    /// Moves transfers on and answers other ranks while this one computes, until MPI ends.
    pub(super) fn poll_in_background(&self) {
        loop {
            let mut engine = self.engine();
            engine.poll();
            if engine.is_closed {
                return;
            }
            // A thread that waits polls for itself.
            let is_needed = !engine.is_idle() && engine.liveness.waiters == 0;
            drop(engine);
            thread::sleep(if is_needed { BUSY_POLL } else { IDLE_POLL });
        }
    }

    /// Polls until `take` gives a value.
    fn wait<T>(
        &self,
        awaited: Awaited,
        take: impl Fn(&mut ProgressEngine) -> Result<Option<T>>,
    ) -> Result<T> {
        let is_own_thread = *lock(&self.own_thread) == thread::current().id();
        let mut engine = self.engine();
        engine.liveness.waiters += 1;
        let began = engine.liveness.clock;
        drop(engine);

        let number = self.waits.fetch_add(1, Relaxed);
        let waiter = Waiter {
            awaited,
            number,
            is_own_thread,
            processes: &self.processes,
            began,
            last_ping: began,
        };
        let result = self.poll_until(waiter, take);

        let liveness = &mut self.engine().liveness;
        liveness.waiters -= 1;
        liveness.note_progress();
        if is_own_thread {
            liveness.own_wait = None;
            liveness.deadlock = None;
        }
        result
    }

    fn poll_until<T>(
        &self,
        mut waiter: Waiter,
        take: impl Fn(&mut ProgressEngine) -> Result<Option<T>>,
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            let mut engine = self.engine();
            engine.poll();
            if let Some(value) = take(&mut engine)? {
                return Ok(value);
            }
            engine.check()?;
            waiter.check_on_others(&mut engine)?;

            // A transfer that has taken an eighth of the deadline is stuck, and not worth a core.
            let waited = engine.liveness.clock - waiter.began;
            let is_moving = engine.is_moving() && waited < engine.liveness.deadline / 8;
            drop(engine);
            if waiter.is_own_thread && (is_moving || started.elapsed() < SPIN) {
                thread::yield_now();
            } else {
                thread::sleep((started.elapsed() / 200).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
            }
        }
    }
}

impl Transport for MpiTransport {
    fn send(&self, address: Address, envelope: Envelope) -> Result<()> {
        let mut engine = self.engine();
        engine.check()?;
        engine.liveness.note_progress();
        engine.send(address, envelope);
        Ok(())
    }

    fn receive(&self, address: &Address, operation: &Arc<str>) -> Result<Envelope> {
        let awaited = Awaited::Envelope {
            from: address.from,
            operation,
        };
        self.wait(awaited, |engine| Ok(engine.mailboxes.take(address)))
    }

    fn shares_memory(&self) -> bool {
        false
    }

    fn note_progress(&self, _rank: usize) {
        self.engine().liveness.note_progress();
    }

    fn native(self: Arc<Self>, call: &Call) -> Option<Arc<dyn NativeCollectives>> {
        // Envelopes carry what is too large for MPI to count, and a group of one needs no communicator.
        if call.total_len() > MOST_VALUES || call.group.size() == 1 {
            None
        } else {
            Some(self)
        }
    }

    fn release(&self, group: GroupKey) {
        self.engine().groups.release(group);
    }
}

impl NativeCollectives for MpiTransport {
    fn start(self: Arc<Self>, call: Call, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        let call = Arc::new(call);
        let flight = Flight::new(call.clone(), tensors);
        let landing = Landing::default();

        let mut engine = self.engine();
        engine.check()?;
        engine.liveness.note_progress();
        engine.start(&call, flight, landing.clone());
        drop(engine);
        Ok(Box::new(InFlight {
            transport: self,
            call,
            landing,
        }))
    }
}

struct InFlight {
    transport: Arc<MpiTransport>,
    call: Arc<Call>,
    landing: Landing,
}

impl InFlight {
    /// The lane on which a member would have sent an envelope, had it made another kind of call.
    fn lane(&self) -> Lane {
        Lane::Collective {
            number: self.call.number,
            round: 0,
        }
    }

    /// Fails if a member has sent an envelope for another operation in place of this one.
    fn check_for_other_calls(&self, engine: &ProgressEngine) -> Result<()> {
        for (address, envelope) in engine.mailboxes.waiting() {
            if address.group == self.call.group.key && address.lane == self.lane() {
                envelope.check(address, &self.call.operation)?;
            }
        }
        Ok(())
    }

    /// All members have found that their digests differ. They tell each other their operations, so
    /// that the error can name two.
    fn compare_operations(&self) -> Result<()> {
        let group = &self.call.group;
        let operation = &self.call.operation;
        let address = |from, to| Address {
            group: group.key,
            from,
            to,
            lane: self.lane(),
        };
        for &member in &group.members {
            let envelope = Envelope {
                operation: operation.clone(),
                message: Message::default(),
            };
            self.transport
                .send(address(group.global_rank(), member), envelope)?;
        }
        for &member in &group.members {
            let address = address(member, group.global_rank());
            self.transport
                .receive(&address, operation)?
                .check(&address, operation)?;
        }
        Ok(())
    }
}

impl Pending for InFlight {
    fn wait(&mut self) -> Result<()> {
        self.transport
            .wait(Awaited::Collective(&self.call), |engine| {
                self.check_for_other_calls(engine)?;
                Ok(lock(&self.landing).is_some().then_some(()))
            })
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        self.wait()?;
        let flight = lock(&self.landing).take();
        let Some(results) = flight.and_then(Flight::into_results) else {
            self.compare_operations()?;
            return Err(self.call.mismatch());
        };

        let mut tensors = Vec::new();
        for (contents, &dtype) in results.into_iter().zip(&self.call.dtypes) {
            tensors.push(host::cast(contents.into_tensor(), dtype));
        }
        Ok(tensors)
    }
}
