//! The calls that the stand-ins record, and the rules that they must keep.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use serde::Deserialize;

/// `CUDA_R_32F`.
pub const F32: u32 = 0;
/// `CUDA_R_16BF`.
pub const BF16: u32 = 14;

/// A column-major matrix as cuBLASLt was told of it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Matrix {
    address: u64,
    pub dtype: u32,
    rows: u64,
    columns: u64,
    pub leading: u64,
    transposed: bool,
}

impl Matrix {
    fn shape(&self) -> [u64; 2] {
        if self.transposed {
            [self.columns, self.rows]
        } else {
            [self.rows, self.columns]
        }
    }

    fn bytes(&self) -> Range<u64> {
        let values = self.leading * (self.columns - 1) + self.rows;
        self.address..self.address + values * if self.dtype == F32 { 4 } else { 2 }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Matmul {
    stream: u64,
    pub a: Matrix,
    pub b: Matrix,
    c: Matrix,
    pub d: Matrix,
    alpha: f32,
    pub beta: f32,
    compute_type: u32,
    reduction_schemes: u32,
    workspace: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    AllReduce,
    ReduceScatter,
    AllGather,
    Send,
    Receive,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Nccl {
    stream: u64,
    pub operation: Operation,
    comm: u64,
    rank: u64,
    ranks: u64,
    peer: u64,
    input: u64,
    output: u64,
    count: u64,
    pub value_bytes: u64,
    /// Tells apart a thread's groups of calls; zero outside any.
    group: u64,
}

/// An address of zero stands for the host.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum Call {
    Allocate {
        device: usize,
        address: u64,
        bytes: u64,
    },
    Free {
        address: u64,
    },
    CreateStream {
        stream: u64,
        device: usize,
    },
    Record {
        stream: u64,
        event: u64,
    },
    StreamWaits {
        stream: u64,
        event: u64,
    },
    HostWaitsForStream {
        stream: u64,
    },
    HostWaitsForEvent {
        event: u64,
    },
    Copy {
        stream: u64,
        from: u64,
        to: u64,
        bytes: u64,
    },
    /// Each pointer comes with whether the kernel may write through it.
    Launch {
        stream: u64,
        kernel: String,
        pointers: Vec<(u64, bool)>,
    },
    Matmul(Box<Matmul>),
    Nccl(Nccl),
    Connect {
        comm: u64,
    },
    Abort {
        comm: u64,
    },
}

/// Device memory that a call uses, and whether it writes to it.
type Access = (Range<u64>, bool);

impl Call {
    /// The stream of work for a device, and the memory that the work uses. Of a kernel's buffers only the start is known.
    fn work(&self) -> Option<(u64, Vec<Access>)> {
        let (stream, mut accesses) = match self {
            &Self::Copy {
                stream,
                from,
                to,
                bytes,
            } => (
                stream,
                vec![(from..from + bytes, false), (to..to + bytes, true)],
            ),
            Self::Launch {
                stream, pointers, ..
            } => (
                *stream,
                pointers
                    .iter()
                    .map(|&(address, writes)| (address..address + 1, writes))
                    .collect(),
            ),
            Self::Matmul(call) => {
                let [workspace, bytes] = call.workspace;
                let operands = [(call.a.bytes(), false), (call.b.bytes(), false)];
                (
                    call.stream,
                    [
                        operands,
                        [(call.d.bytes(), true), (workspace..workspace + bytes, true)],
                    ]
                    .concat(),
                )
            }
            Self::Nccl(call) => {
                let share = call.count * call.value_bytes;
                let input = if call.operation == Operation::ReduceScatter {
                    call.ranks * share
                } else {
                    share
                };
                let output = if call.operation == Operation::AllGather {
                    call.ranks * share
                } else {
                    share
                };
                (
                    call.stream,
                    vec![
                        (call.input..call.input + input, false),
                        (call.output..call.output + output, true),
                    ],
                )
            }
            _ => return None,
        };
        accesses.retain(|(range, _)| range.start != 0);
        Some((stream, accesses))
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn devices_of_streams(calls: &[Call]) -> HashMap<u64, usize> {
    let created = |call: &Call| match *call {
        Call::CreateStream { stream, device } => Some((stream, device)),
        _ => None,
    };
    calls.iter().filter_map(created).collect()
}

/// All memory that a call uses lies within one live allocation on its stream's device.
pub fn check_bounds(calls: &[Call]) -> Result<(), String> {
    let devices = devices_of_streams(calls);
    let mut allocations = BTreeMap::new();
    for call in calls {
        match *call {
            Call::Allocate {
                device,
                address,
                bytes,
            } => drop(allocations.insert(address, (address + bytes, device))),
            Call::Free { address } => drop(allocations.remove(&address)),
            _ => {}
        }
        let Some((stream, accesses)) = call.work() else {
            continue;
        };
        for (range, _) in accesses {
            match allocations.range(..=range.start).next_back() {
                Some((_, &(end, device))) if range.end <= end && device == devices[&stream] => {}
                _ => {
                    return Err(format!(
                        "{range:?} is not memory of the device, in {call:?}"
                    ));
                }
            }
        }
    }
    Ok(())
}

/// Each product's matrices fit together, are aligned as cuBLASLt assumes by default, and are summed in `f32`, repeatably.
pub fn check_layouts(calls: &[Call]) -> Result<(), String> {
    for call in calls {
        let Call::Matmul(call) = call else { continue };
        let Matmul { a, b, c, d, .. } = &**call;
        let [rows, depth] = a.shape();
        let rules = [
            (
                b.shape()[0] == depth && d.shape() == [rows, b.shape()[1]],
                "the shapes do not agree",
            ),
            (
                a.dtype == b.dtype && [a.dtype, F32].contains(&d.dtype),
                "cuBLASLt has no product of these types",
            ),
            (
                [a, b, d].iter().all(|matrix| matrix.leading >= matrix.rows),
                "columns overlap",
            ),
            (
                [a, b, d]
                    .iter()
                    .all(|matrix| matrix.address.is_multiple_of(256)),
                "a matrix is not aligned",
            ),
            (
                !overlap(&d.bytes(), &a.bytes()) && !overlap(&d.bytes(), &b.bytes()),
                "the result overwrites an operand",
            ),
            (
                c == d && call.alpha == 1.0 && [0.0, 1.0].contains(&call.beta),
                "it is neither a product nor a sum in place",
            ),
            // These are CUBLAS_COMPUTE_32F and CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE.
            (
                call.compute_type == 68 && call.reduction_schemes == 2,
                "it may round or reorder its sums",
            ),
        ];
        if let Some((_, broken)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(format!("{broken}, in {call:?}"));
        }
    }
    Ok(())
}

/// A vector clock: for each stream, how much of its work is known to have finished.
type Clock = HashMap<u64, u64>;

fn merge(clock: &mut Clock, other: &Clock) {
    for (&stream, &done) in other {
        let known = clock.entry(stream).or_default();
        *known = done.max(*known);
    }
}

/// Work on a stream, and what is certain to have finished before it starts.
pub struct Scheduled<'a> {
    pub call: &'a Call,
    device: usize,
    stream: u64,
    clock: Clock,
    accesses: Vec<Access>,
}

impl Scheduled<'_> {
    /// Whether nothing makes this wait for `earlier`, which was queued before it on the same device.
    pub fn may_overlap(&self, earlier: &Self) -> bool {
        let waited_for = self.clock.get(&earlier.stream).copied().unwrap_or(0);
        self.device == earlier.device && waited_for < earlier.clock[&earlier.stream]
    }
}

/// All work, in the order in which it was queued.
pub fn schedule(calls: &[Call]) -> Vec<Scheduled<'_>> {
    let devices = devices_of_streams(calls);
    let mut streams = HashMap::<u64, Clock>::new();
    let mut events = HashMap::<u64, (usize, Clock)>::new();
    // What the host has seen each device finish. Work that it queues afterwards comes after that.
    let mut seen_by_host = HashMap::<usize, Clock>::new();
    let mut scheduled = Vec::new();
    for call in calls {
        match *call {
            Call::Record { stream, event } => {
                events.insert(
                    event,
                    (devices[&stream], streams.entry(stream).or_default().clone()),
                );
            }
            Call::StreamWaits { stream, event } => {
                merge(streams.entry(stream).or_default(), &events[&event].1)
            }
            Call::HostWaitsForEvent { event } => merge(
                seen_by_host.entry(events[&event].0).or_default(),
                &events[&event].1,
            ),
            Call::HostWaitsForStream { stream } => {
                merge(
                    seen_by_host.entry(devices[&stream]).or_default(),
                    streams.entry(stream).or_default(),
                );
            }
            _ => {}
        }
        let Some((stream, accesses)) = call.work() else {
            continue;
        };
        let device = devices[&stream];
        let clock = streams.entry(stream).or_default();
        merge(clock, seen_by_host.entry(device).or_default());
        *clock.entry(stream).or_default() += 1;
        scheduled.push(Scheduled {
            call,
            device,
            stream,
            clock: clock.clone(),
            accesses,
        });
    }
    scheduled
}

/// No two pieces of work that may run at once use the same memory, unless both only read it.
pub fn check_streams(calls: &[Call]) -> Result<(), String> {
    let scheduled = schedule(calls);
    let mut by_stream = HashMap::<u64, Vec<&Scheduled>>::new();
    for later in &scheduled {
        let unfinished = by_stream.values().flat_map(|work| {
            work.iter()
                .rev()
                .take_while(|earlier| later.may_overlap(earlier))
        });
        for earlier in unfinished {
            let conflicts = |(range, writes): &Access| {
                earlier.accesses.iter().any(|(other, other_writes)| {
                    (*writes || *other_writes) && overlap(range, other)
                })
            };
            if later.accesses.iter().any(conflicts) {
                return Err(format!("{:?} races with {:?}", later.call, earlier.call));
            }
        }
        by_stream.entry(later.stream).or_default().push(later);
    }
    Ok(())
}

/// The NCCL calls of all devices match up, and would finish even if each blocked its device until its peers made theirs.
/// The sends and receives of one group start together.
pub fn check_order(calls: &[Call]) -> Result<(), String> {
    let devices = devices_of_streams(calls);
    let mut queues = BTreeMap::<usize, VecDeque<&Nccl>>::new();
    for call in calls {
        if let Call::Nccl(call) = call {
            queues
                .entry(devices[&call.stream])
                .or_default()
                .push_back(call);
        }
    }
    // What all parties to a call agree on, and how many they are.
    let meeting = |call: &Nccl| {
        let (operation, pair, parties) = match call.operation {
            Operation::Send => (Operation::Send, Some([call.rank, call.peer]), 2),
            Operation::Receive => (Operation::Send, Some([call.peer, call.rank]), 2),
            collective => (collective, None, call.ranks as usize),
        };
        (
            (call.comm, operation, pair, call.count, call.value_bytes),
            parties,
        )
    };
    loop {
        let mut waiting = HashMap::<_, Vec<(usize, usize)>>::new();
        for (&device, queue) in &queues {
            let Some(first) = queue.front() else { continue };
            let is_with_first = |call: &&&Nccl| call.group != 0 && call.group == first.group;
            let started = queue.iter().take_while(is_with_first).count().max(1);
            for (place, call) in queue.iter().take(started).enumerate() {
                let arrived = waiting.entry(meeting(call)).or_default();
                if arrived.iter().all(|&(other, _)| other != device) {
                    arrived.push((device, place));
                }
            }
        }
        if waiting.is_empty() {
            return Ok(());
        }
        let Some((_, met)) = waiting
            .iter()
            .find(|((_, parties), arrived)| arrived.len() == *parties)
        else {
            return Err(format!(
                "no NCCL call can finish; the devices wait at {waiting:?}"
            ));
        };
        for &(device, place) in met {
            queues.entry(device).or_default().remove(place);
        }
    }
}
