//! The MPI communicator of each group, and the queue of collectives on it.
//!
//! MPI needs all members to start a communicator's collectives in one order, and a flight starts
//! several. So a group runs one flight at a time, first come first served, like a CUDA stream.
//!
//! Making a communicator blocks until all its members do so, which would deadlock if two groups were
//! made in different orders. So members only tell rank 0 that they need one. Once all have, rank 0
//! tells them to make it, and every rank gets such orders in the same sequence.
#![expect(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use mpi::ffi;

use super::flight::Flight;
use crate::comm::transport::{Call, GroupKey};
use crate::lock::lock;

/// The rank that puts the making of communicators in order.
pub(super) const COORDINATOR: usize = 0;

/// Apart from the tags of `wire.rs`, since Open MPI makes a communicator with ordinary messages.
const CREATION_TAG: c_int = 3;

/// Where a flight is put when it has ended.
pub(super) type Landing = Arc<Mutex<Option<Flight>>>;

#[derive(Default)]
struct Group {
    /// Global ranks.
    members: Vec<usize>,
    comm: Option<ffi::MPI_Comm>,
    queue: VecDeque<(Flight, Landing)>,
    /// The number of the last call that this rank has started here.
    last_call: u64,
    is_released: bool,
}

#[derive(Default)]
pub(super) struct Groups {
    groups: HashMap<GroupKey, Group>,
    /// On the coordinator: the ranks that have asked for each communicator so far.
    asking: HashMap<GroupKey, Vec<usize>>,
}

// SAFETY: communicators are handles that any thread may use, one thread at a time.
unsafe impl Send for Groups {}

impl Groups {
    /// Queues a flight. Returns whether it is the group's first, so that a communicator is needed.
    pub(super) fn enqueue(&mut self, call: &Call, flight: Flight, landing: Landing) -> bool {
        let group = self.groups.entry(call.group.key).or_default();
        group.queue.push_back((flight, landing));
        group.last_call = call.number;

        let is_first = group.members.is_empty();
        if is_first {
            group.members.clone_from(&call.group.members);
        }
        is_first
    }

    /// On the coordinator: notes that `rank` needs the communicator of a group of `size`. Returns the
    /// members once all of them do.
    pub(super) fn note_need(
        &mut self,
        key: GroupKey,
        size: usize,
        rank: usize,
    ) -> Option<Vec<usize>> {
        let asking = self.asking.entry(key).or_default();
        asking.push(rank);
        if asking.len() == size {
            self.asking.remove(&key)
        } else {
            None
        }
    }

    /// Makes a group's communicator, together with its other members. `to_mpi` gives MPI's own number
    /// for each global rank.
    pub(super) fn create(&mut self, key: GroupKey, to_mpi: &[usize]) {
        let Some(group) = self.groups.get_mut(&key) else {
            return;
        };
        let ranks: Vec<_> = group
            .members
            .iter()
            .map(|&rank| to_mpi[rank] as c_int)
            .collect();
        let mut everyone = MaybeUninit::uninit();
        let mut members = MaybeUninit::uninit();
        let mut comm = MaybeUninit::uninit();
        // SAFETY: MPI's default error handler aborts, so each call that returns has written its handle.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            ffi::MPI_Comm_group(world, everyone.as_mut_ptr());
            ffi::MPI_Group_incl(
                everyone.assume_init(),
                ranks.len() as c_int,
                ranks.as_ptr(),
                members.as_mut_ptr(),
            );
            ffi::MPI_Comm_create_group(
                world,
                members.assume_init(),
                CREATION_TAG,
                comm.as_mut_ptr(),
            );
            ffi::MPI_Group_free(members.as_mut_ptr());
            ffi::MPI_Group_free(everyone.as_mut_ptr());
            group.comm = Some(comm.assume_init());
        }
    }

    /// Moves each group's first flight on, and lands those that end.
    pub(super) fn poll(&mut self) {
        for group in self.groups.values_mut() {
            let Some(mut comm) = group.comm else {
                continue;
            };
            while let Some((flight, landing)) =
                group.queue.pop_front_if(|(flight, _)| flight.advance(comm))
            {
                *lock(&landing) = Some(flight);
            }
            if group.is_released && group.queue.is_empty() {
                // SAFETY: no operation is under way on the communicator, and none will be started.
                unsafe { ffi::MPI_Comm_free(&mut comm) };
                group.comm = None;
            }
        }
    }

    /// Lets the group's communicator be freed, of which MPI has a limited number.
    pub(super) fn release(&mut self, key: GroupKey) {
        if let Some(group) = self.groups.get_mut(&key) {
            group.is_released = true;
        }
    }

    /// Whether this rank has started the group's call of this `number`.
    pub(super) fn has_joined(&self, key: GroupKey, number: u64) -> bool {
        self.groups
            .get(&key)
            .is_some_and(|group| group.last_call >= number)
    }

    pub(super) fn has_communicator(&self, key: GroupKey) -> bool {
        self.groups
            .get(&key)
            .is_some_and(|group| group.comm.is_some())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.groups.values().all(|group| group.queue.is_empty())
    }

    /// Whether any tensors are moving.
    pub(super) fn is_moving(&self) -> bool {
        let mut first_flights = self.groups.values().filter_map(|group| group.queue.front());
        first_flights.any(|(flight, _)| flight.is_moving())
    }
}
