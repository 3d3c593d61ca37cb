//! Non-blocking sends and receives, which own their buffers. All calls into MPI for data are here.
//!
//! A parcel is a few bytes, followed by any number of tensors whose sizes those bytes state.
#![expect(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ashloom_core::host::{self, Values};
use burn::Tensor;
use burn::tensor::{DType, Device, TensorData, bf16};
use mpi::ffi;

const FRONT: c_int = 1;
const CONTENTS: c_int = 2;
/// MPI counts in `int`, so a larger tensor goes in pieces.
const PIECE_BYTES: usize = 1 << 30;

/// A tensor's length, and whether it is bf16.
pub(super) type Shape = (usize, bool);

pub(super) enum Contents {
    F32(Values),
    Bf16(Vec<bf16>),
}

impl Contents {
    pub(super) fn of(tensor: Tensor<1>) -> Self {
        if tensor.dtype() == DType::BF16 {
            Self::Bf16(tensor.into_data().iter().collect())
        } else {
            Self::F32(Values::of(tensor))
        }
    }

    pub(super) fn shape(&self) -> Shape {
        match self {
            Self::F32(values) => (values.len(), false),
            Self::Bf16(values) => (values.len(), true),
        }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::Bf16(values) => bytemuck::cast_slice(values),
        }
    }
}

/// Room for a tensor that is on its way. It is not cleared first.
enum Room {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
}

/// Requests, and the heap buffers that they use. It must not be dropped before they have completed.
struct Transfer<T> {
    requests: Vec<ffi::MPI_Request>,
    buffers: T,
}

type Incoming = Transfer<(Vec<u8>, Vec<(Room, usize)>)>;

/// There is one for the process, which is never dropped, and `&mut` serializes the calls as MPI was promised.
#[derive(Default)]
pub(super) struct Wire {
    outgoing: Vec<Transfer<(Vec<u8>, Vec<Contents>)>>,
    /// By sender, in the order sent.
    incoming: BTreeMap<usize, VecDeque<Incoming>>,
}

// SAFETY: requests are handles that any thread may use, one at a time, under `MPI_THREAD_SERIALIZED`.
unsafe impl Send for Wire {}

impl<T> Transfer<T> {
    fn is_complete(&mut self) -> bool {
        let mut flag = 0;
        // SAFETY: the requests are active or null, and the count is their number.
        unsafe {
            ffi::MPI_Testall(
                self.requests.len() as c_int,
                self.requests.as_mut_ptr(),
                &mut flag,
                ffi::RSMPI_STATUSES_IGNORE,
            )
        };
        flag != 0
    }
}

/// Starts a send or a receive of each piece of `len` bytes at `start`.
///
/// # Safety
/// The bytes must stay in place until the requests complete, and for a receive must be writable and otherwise unused.
unsafe fn start(
    is_send: bool,
    start: *const u8,
    len: usize,
    peer: usize,
    tag: c_int,
) -> Vec<ffi::MPI_Request> {
    let piece = |offset: usize| {
        let (count, mut request) = (
            (len - offset).min(PIECE_BYTES) as c_int,
            MaybeUninit::uninit(),
        );
        // SAFETY: the piece lies within the caller's bytes. MPI's default error handler aborts, so a call that returns
        // has written the request.
        unsafe {
            let (at, bytes, world) = (
                start.add(offset).cast::<c_void>(),
                ffi::RSMPI_UINT8_T,
                ffi::RSMPI_COMM_WORLD,
            );
            match is_send {
                true => ffi::MPI_Isend(
                    at,
                    count,
                    bytes,
                    peer as c_int,
                    tag,
                    world,
                    request.as_mut_ptr(),
                ),
                false => ffi::MPI_Irecv(
                    at.cast_mut(),
                    count,
                    bytes,
                    peer as c_int,
                    tag,
                    world,
                    request.as_mut_ptr(),
                ),
            };
            request.assume_init()
        }
    };
    (0..len).step_by(PIECE_BYTES).map(piece).collect()
}

impl Wire {
    /// `front` must not be empty, and must be less than a piece.
    pub(super) fn send(&mut self, to: usize, front: Vec<u8>, contents: Vec<Contents>) {
        let parts = [(&front[..], FRONT)]
            .into_iter()
            .chain(contents.iter().map(|contents| (contents.bytes(), CONTENTS)));
        // SAFETY: the transfer keeps the heap buffers until it is complete. Tensors that are shared are never written.
        let requests = parts
            .flat_map(|(bytes, tag)| unsafe { start(true, bytes.as_ptr(), bytes.len(), to, tag) })
            .collect();
        self.outgoing.push(Transfer {
            requests,
            buffers: (front, contents),
        });
    }

    /// Moves transfers on, and returns each parcel that is now whole, with its sender. `shapes` reads a parcel's front.
    pub(super) fn poll(
        &mut self,
        shapes: impl Fn(&[u8]) -> Vec<Shape>,
    ) -> Vec<(usize, Vec<u8>, Vec<Tensor<1>>)> {
        while let Some((from, front)) = next_front() {
            let (mut requests, mut rooms) = (Vec::new(), Vec::new());
            for (len, is_bf16) in shapes(&front) {
                let mut room = if is_bf16 {
                    Room::Bf16(Vec::with_capacity(len))
                } else {
                    Room::F32(Vec::with_capacity(len))
                };
                let (at, bytes) = match &mut room {
                    Room::F32(values) => (values.as_mut_ptr().cast::<u8>(), 4 * len),
                    Room::Bf16(values) => (values.as_mut_ptr().cast(), 2 * len),
                };
                // SAFETY: that is the vector's spare capacity, which the transfer keeps untouched until it is complete.
                // Messages of one sender and tag match in order, so these are the ones that follow this front.
                requests.extend(unsafe { start(false, at, bytes, from, CONTENTS) });
                rooms.push((room, len));
            }
            self.incoming.entry(from).or_default().push_back(Transfer {
                requests,
                buffers: (front, rooms),
            });
        }
        self.outgoing.retain_mut(|transfer| !transfer.is_complete());
        let mut arrived = Vec::new();
        self.incoming.retain(|&from, queue| {
            while let Some(Transfer {
                buffers: (front, rooms),
                ..
            }) = queue.pop_front_if(Transfer::is_complete)
            {
                // SAFETY: the receives are complete, and the sender sent as many values as the front states.
                arrived.push((
                    from,
                    front,
                    rooms
                        .into_iter()
                        .map(|(room, len)| unsafe { room.filled(len) })
                        .collect(),
                ));
            }
            !queue.is_empty()
        });
        arrived
    }

    pub(super) fn is_idle(&self) -> bool {
        self.outgoing.is_empty() && self.incoming.is_empty()
    }

    pub(super) fn is_receiving_from(&self, from: usize) -> bool {
        self.incoming.contains_key(&from)
    }
}

impl Room {
    /// # Safety
    /// The first `len` values must have been written.
    unsafe fn filled(self, len: usize) -> Tensor<1> {
        match self {
            Self::F32(mut values) => {
                // SAFETY: by the caller's promise.
                unsafe { values.set_len(len) };
                host::flat(values)
            }
            Self::Bf16(mut values) => {
                // SAFETY: by the caller's promise.
                unsafe { values.set_len(len) };
                Tensor::from_data(
                    TensorData::new(values, [len]),
                    (&Device::flex(), DType::BF16),
                )
            }
        }
    }
}

fn next_front() -> Option<(usize, Vec<u8>)> {
    let (mut found, mut count, mut status) = (0, 0, MaybeUninit::uninit());
    // SAFETY: a probe that finds a message writes its status. No other thread is in MPI, so the receive takes that same
    // message, into a buffer of its size. A front is small enough to have come with its header, or soon after.
    unsafe {
        let (bytes, world) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD);
        ffi::MPI_Iprobe(
            ffi::RSMPI_ANY_SOURCE,
            FRONT,
            world,
            &mut found,
            status.as_mut_ptr(),
        );
        let status: ffi::MPI_Status = (found != 0).then(|| status.assume_init())?;
        ffi::MPI_Get_count(&status, bytes, &mut count);
        let mut front = vec![0u8; count as usize];
        ffi::MPI_Recv(
            front.as_mut_ptr().cast(),
            count,
            bytes,
            status.MPI_SOURCE,
            FRONT,
            world,
            ffi::RSMPI_STATUS_IGNORE,
        );
        Some((status.MPI_SOURCE as usize, front))
    }
}
