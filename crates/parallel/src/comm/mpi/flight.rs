//! One collective on its way through MPI.
//!
//! It passes up to three stages, each of which is MPI's own non-blocking collectives:
//!
//! 1. An all-reduce of the call's digest. MPI would mix up or overrun the buffers of ranks that make
//!    different calls, so no tensor moves before all are known to make the same.
//! 2. For a sum, an all-to-all that brings each rank its row from every rank. It adds them in rank order.
//! 3. Unless it is a reduce-scatter, an all-gather of the rows.
#![expect(unsafe_code)]

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;

use burn::Tensor;
use mpi::ffi;

use super::bucket::Bucket;
use super::contents::{Contents, Element};
use super::requests::Requests;
use crate::comm::communicator::Collective;
use crate::comm::transport::Call;

/// MPI counts in `int`. This leaves room for rows that are longer than the average.
pub(super) const MOST_VALUES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Queued,
    Comparing,
    Scattering,
    Gathering,
    Done,
    /// The ranks' calls differ.
    Refused,
}

/// Once it has left `Stage::Queued`, it must not be dropped before it has ended: MPI uses its buffers.
pub(super) struct Flight {
    call: Arc<Call>,
    stage: Stage,
    requests: Requests,
    /// This rank's digest and its complement, and then the largest of each over all ranks.
    digests: Box<[[u64; 2]; 2]>,
    transfers: Vec<Transfer>,
}

/// One bucket's buffers.
struct Transfer {
    bucket: Bucket,
    /// All rows: this rank's input to a sum, and the output of an all-gather.
    rows: Contents,
    /// The other ranks' versions of this rank's row, in rank order.
    received: Contents,
    /// This rank's row: the result of a sum, and the input to an all-gather.
    own_row: Contents,
    sent_spans: Spans,
    received_spans: Spans,
}

/// How many values go to or come from each rank, and where in the buffer they start.
#[derive(Default)]
struct Spans {
    counts: Vec<c_int>,
    starts: Vec<c_int>,
}

impl Flight {
    /// Packs `tensors`, which must have the lengths that `call` implies, and at most [`MOST_VALUES`].
    pub(super) fn new(call: Arc<Call>, tensors: Vec<Tensor<1>>) -> Self {
        let mut contents: Vec<_> = tensors.into_iter().map(Contents::of).map(Some).collect();
        let mut transfers = Vec::new();
        for bucket in Bucket::all_for(&call) {
            let given = bucket
                .tensors
                .iter()
                .filter_map(|&tensor| contents[tensor].take())
                .collect();
            transfers.push(Transfer::new(&call, bucket, given));
        }
        let digest = call.digest();
        let digests = Box::new([[digest, !digest], [0, 0]]);
        Self {
            call,
            stage: Stage::Queued,
            requests: Requests::default(),
            digests,
            transfers,
        }
    }

    /// Whether tensors are moving, as opposed to the ranks still having to meet.
    pub(super) fn is_moving(&self) -> bool {
        matches!(self.stage, Stage::Scattering | Stage::Gathering)
    }

    /// Goes as far as it can without waiting, and tells whether it has ended. `comm` must be the
    /// communicator of the call's group, on which no other collective is under way.
    pub(super) fn advance(&mut self, comm: ffi::MPI_Comm) -> bool {
        let rank = self.call.group.rank;
        while self.requests.are_complete() {
            self.stage = match (self.stage, &self.call.collective) {
                (Stage::Queued, _) => self.start_comparing(comm),
                // The largest complement is that of the smallest digest.
                (Stage::Comparing, _) if self.digests[1] != self.digests[0] => Stage::Refused,
                (Stage::Comparing, Collective::AllGather(_)) => self.start_all_gather(comm),
                (Stage::Comparing, _) => self.start_all_to_all(comm),
                (Stage::Scattering, collective) => {
                    for transfer in &mut self.transfers {
                        transfer.add_rows(rank);
                    }
                    if *collective == Collective::AllReduce {
                        self.start_all_gather(comm)
                    } else {
                        Stage::Done
                    }
                }
                (Stage::Gathering, _) => Stage::Done,
                (Stage::Done | Stage::Refused, _) => return true,
            };
        }
        false
    }

    /// The results, in the order of the call's tensors; `None` if the ranks' calls differed.
    pub(super) fn into_results(self) -> Option<Vec<Contents>> {
        if self.stage != Stage::Done {
            return None;
        }
        let mut results = Vec::new();
        for Transfer {
            bucket,
            rows,
            own_row,
            ..
        } in self.transfers
        {
            let unpacked = match self.call.collective {
                Collective::ReduceScatter => bucket.unpack_shares(own_row, self.call.group.rank),
                _ => bucket.unpack_wholes(rows),
            };
            results.extend(bucket.tensors.into_iter().zip(unpacked));
        }
        results.sort_by_key(|&(tensor, _)| tensor);
        Some(results.into_iter().map(|(_, contents)| contents).collect())
    }

    fn start_comparing(&mut self, comm: ffi::MPI_Comm) -> Stage {
        let [own, largest] = &mut *self.digests;
        // SAFETY: both arrays hold two values, and are on the heap for as long as the flight lives.
        unsafe {
            self.requests.add(|request| {
                let own = own.as_ptr().cast();
                let largest = largest.as_mut_ptr().cast();
                ffi::MPI_Iallreduce(
                    own,
                    largest,
                    2,
                    ffi::RSMPI_UINT64_T,
                    ffi::RSMPI_MAX,
                    comm,
                    request,
                )
            });
        }
        Stage::Comparing
    }

    fn start_all_to_all(&mut self, comm: ffi::MPI_Comm) -> Stage {
        for transfer in &mut self.transfers {
            transfer.start_all_to_all(self.call.group.rank, comm, &mut self.requests);
        }
        Stage::Scattering
    }

    fn start_all_gather(&mut self, comm: ffi::MPI_Comm) -> Stage {
        for transfer in &mut self.transfers {
            transfer.start_all_gather(self.call.group.rank, comm, &mut self.requests);
        }
        Stage::Gathering
    }
}

impl Transfer {
    fn new(call: &Call, bucket: Bucket, given: Vec<Contents>) -> Self {
        let element = bucket.element;
        let none = || Contents::zeros(element, 0);
        let mut rows = none();
        let mut own_row = none();
        match call.collective {
            Collective::AllGather(_) => own_row = bucket.pack_shares(given),
            _ => rows = bucket.pack_wholes(given),
        }
        Self {
            bucket,
            rows,
            received: none(),
            own_row,
            sent_spans: Spans::default(),
            received_spans: Spans::default(),
        }
    }

    fn start_all_to_all(&mut self, rank: usize, comm: ffi::MPI_Comm, requests: &mut Requests) {
        let bucket = &self.bucket;
        let row_len = bucket.rows[rank].len();
        // This rank's own version of its row stays where it is.
        self.sent_spans = Spans::of_rows(bucket);
        self.sent_spans.counts[rank] = 0;
        self.received_spans = Spans::default();
        let mut received_len = 0;
        for peer in 0..bucket.rows.len() {
            let count = if peer == rank { 0 } else { row_len };
            self.received_spans.push(received_len, count);
            received_len += count;
        }
        self.received = Contents::zeros(bucket.element, received_len);

        assert_eq!(self.rows.len(), bucket.len());
        // SAFETY: each list of spans has one for each rank, within its buffer. All ranks have the same
        // buckets, so counts match. The flight keeps buffers and spans untouched until this completes.
        unsafe {
            let datatype = datatype_of(bucket.element);
            requests.add(|request| {
                ffi::MPI_Ialltoallv(
                    self.rows.bytes().as_ptr().cast(),
                    self.sent_spans.counts.as_ptr(),
                    self.sent_spans.starts.as_ptr(),
                    datatype,
                    self.received.bytes_mut().as_mut_ptr().cast(),
                    self.received_spans.counts.as_ptr(),
                    self.received_spans.starts.as_ptr(),
                    datatype,
                    comm,
                    request,
                )
            });
        }
    }

    /// Adds every rank's version of this rank's row, in rank order.
    fn add_rows(&mut self, rank: usize) {
        let element = self.bucket.element;
        let own_range = self.bucket.rows[rank].clone();
        let row_len = own_range.len();
        let received = mem::replace(&mut self.received, Contents::zeros(element, 0));

        let others = self.bucket.rows.len() - 1;
        let mut versions: Vec<_> = (0..others)
            .map(|at| received.bytes_of(at * row_len..(at + 1) * row_len))
            .collect();
        versions.insert(rank, self.rows.bytes_of(own_range));
        self.own_row = Contents::sum(element, &versions);
    }

    fn start_all_gather(&mut self, rank: usize, comm: ffi::MPI_Comm, requests: &mut Requests) {
        let bucket = &self.bucket;
        // An all-reduce gathers into its input.
        if self.rows.len() != bucket.len() {
            self.rows = Contents::zeros(bucket.element, bucket.len());
        }
        self.received_spans = Spans::of_rows(bucket);

        assert_eq!(self.own_row.len(), bucket.rows[rank].len());
        // SAFETY: as for the all-to-all. `bytes_mut` gives memory that no tensor shares.
        unsafe {
            let datatype = datatype_of(bucket.element);
            requests.add(|request| {
                ffi::MPI_Iallgatherv(
                    self.own_row.bytes().as_ptr().cast(),
                    self.own_row.len() as c_int,
                    datatype,
                    self.rows.bytes_mut().as_mut_ptr().cast(),
                    self.received_spans.counts.as_ptr(),
                    self.received_spans.starts.as_ptr(),
                    datatype,
                    comm,
                    request,
                )
            });
        }
    }
}

impl Spans {
    fn of_rows(bucket: &Bucket) -> Self {
        let mut spans = Self::default();
        for row in &bucket.rows {
            spans.push(row.start, row.len());
        }
        spans
    }

    fn push(&mut self, start: usize, count: usize) {
        self.starts.push(start as c_int);
        self.counts.push(count as c_int);
    }
}

/// MPI only moves the values, so integers of the right size will do.
fn datatype_of(element: Element) -> ffi::MPI_Datatype {
    // SAFETY: these are constants of the library.
    unsafe {
        match element {
            Element::F32 => ffi::RSMPI_UINT32_T,
            Element::Bf16 => ffi::RSMPI_UINT16_T,
        }
    }
}
