//! Non-blocking sends and receives between two processes, which own their buffers.
//!
//! A *parcel* is a frame of a few bytes, followed by any number of tensors whose sizes it states.
//! Ranks are MPI's own here.
#![expect(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::mem::MaybeUninit;

use mpi::ffi;

use super::contents::Contents;
use super::frame::Frame;
use super::requests::Requests;

const FRAME_TAG: c_int = 1;
const CONTENTS_TAG: c_int = 2;
/// MPI counts in `int`, so a larger tensor goes in pieces.
const PIECE_BYTES: usize = 1 << 30;

pub(super) struct Parcel {
    pub from: usize,
    /// `None` if it is not a frame, which only another program could have sent.
    pub frame: Option<Frame>,
    pub contents: Vec<Contents>,
}

struct Outgoing {
    requests: Requests,
    _frame: Vec<u8>,
    _contents: Vec<Contents>,
}

struct Incoming {
    requests: Requests,
    parcel: Parcel,
}

/// There is one for the process, which is never dropped, so buffers outlive their requests.
#[derive(Default)]
pub(super) struct Wire {
    outgoing: Vec<Outgoing>,
    /// By sender, in the order sent.
    incoming: BTreeMap<usize, VecDeque<Incoming>>,
}

impl Wire {
    pub(super) fn send(&mut self, to: usize, frame: &Frame, contents: Vec<Contents>) {
        let frame = serde_json::to_vec(frame).unwrap_or_default();
        let mut requests = Requests::default();
        // SAFETY: the buffers are on the heap, and are kept until the requests are complete. Tensors
        // that are shared are never written.
        unsafe {
            start_sending(&frame, to, FRAME_TAG, &mut requests);
            for tensor in &contents {
                start_sending(tensor.bytes(), to, CONTENTS_TAG, &mut requests);
            }
        }
        self.outgoing.push(Outgoing {
            requests,
            _frame: frame,
            _contents: contents,
        });
    }

    /// Moves transfers on, and returns each parcel that is now whole.
    pub(super) fn poll(&mut self) -> Vec<Parcel> {
        while let Some((from, bytes)) = receive_frame() {
            let incoming = Incoming::start(from, serde_json::from_slice(&bytes).ok());
            self.incoming.entry(from).or_default().push_back(incoming);
        }
        self.outgoing
            .retain_mut(|outgoing| !outgoing.requests.are_complete());

        let mut arrived = Vec::new();
        for queue in self.incoming.values_mut() {
            while let Some(incoming) =
                queue.pop_front_if(|incoming| incoming.requests.are_complete())
            {
                arrived.push(incoming.parcel);
            }
        }
        self.incoming.retain(|_, queue| !queue.is_empty());
        arrived
    }

    pub(super) fn is_idle(&self) -> bool {
        self.outgoing.is_empty() && self.incoming.is_empty()
    }

    pub(super) fn is_receiving_from(&self, from: usize) -> bool {
        self.incoming.contains_key(&from)
    }
}

impl Incoming {
    /// Starts to receive the tensors that `frame` announces.
    fn start(from: usize, frame: Option<Frame>) -> Self {
        let mut requests = Requests::default();
        let mut contents = Vec::new();
        if let Some(Frame::Envelope(envelope)) = &frame {
            for &(element, len) in &envelope.tensors {
                let mut tensor = Contents::zeros(element, len);
                // SAFETY: the buffer is on the heap, and is kept untouched until the requests are
                // complete. Messages of one sender and tag match in order, so these are the ones
                // that follow this frame.
                unsafe { start_receiving(tensor.bytes_mut(), from, &mut requests) };
                contents.push(tensor);
            }
        }
        Self {
            requests,
            parcel: Parcel {
                from,
                frame,
                contents,
            },
        }
    }
}

/// # Safety
/// The bytes must stay in place and unchanged until the requests are complete.
unsafe fn start_sending(bytes: &[u8], to: usize, tag: c_int, requests: &mut Requests) {
    for piece in bytes.chunks(PIECE_BYTES) {
        let count = piece.len() as c_int;
        // SAFETY: by the caller's promise.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            requests.add(|request| {
                ffi::MPI_Isend(
                    piece.as_ptr().cast(),
                    count,
                    ffi::RSMPI_UINT8_T,
                    to as c_int,
                    tag,
                    world,
                    request,
                )
            });
        }
    }
}

/// # Safety
/// The bytes must stay in place and unused until the requests are complete.
unsafe fn start_receiving(bytes: &mut [u8], from: usize, requests: &mut Requests) {
    for piece in bytes.chunks_mut(PIECE_BYTES) {
        let count = piece.len() as c_int;
        // SAFETY: by the caller's promise.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            requests.add(|request| {
                ffi::MPI_Irecv(
                    piece.as_mut_ptr().cast(),
                    count,
                    ffi::RSMPI_UINT8_T,
                    from as c_int,
                    CONTENTS_TAG,
                    world,
                    request,
                )
            });
        }
    }
}

/// The sender and the bytes of a frame that has arrived, if one has.
fn receive_frame() -> Option<(usize, Vec<u8>)> {
    let mut found = 0;
    let mut count = 0;
    let mut status = MaybeUninit::uninit();
    // SAFETY: a probe that finds a message writes its status. No other thread is in MPI, so the
    // receive takes that same message, into a buffer of its size.
    unsafe {
        let world = ffi::RSMPI_COMM_WORLD;
        ffi::MPI_Iprobe(
            ffi::RSMPI_ANY_SOURCE,
            FRAME_TAG,
            world,
            &mut found,
            status.as_mut_ptr(),
        );
        if found == 0 {
            return None;
        }
        let status: ffi::MPI_Status = status.assume_init();
        ffi::MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut count);

        // This blocks, but a frame is small enough to have come with its header, or soon after.
        let mut bytes = vec![0u8; count as usize];
        let from = status.MPI_SOURCE;
        ffi::MPI_Recv(
            bytes.as_mut_ptr().cast(),
            count,
            ffi::RSMPI_UINT8_T,
            from,
            FRAME_TAG,
            world,
            ffi::RSMPI_STATUS_IGNORE,
        );
        Some((from as usize, bytes))
    }
}
