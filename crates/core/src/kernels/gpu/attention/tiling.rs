//! The sizes of attention's tiles, chosen from what a device offers and never by timing.

use burn::backend::cubecl::dtype_to_elem_type;
use burn::cubecl::features::MmaConfig;
use burn::tensor::DType;

use crate::kernels::gpu::buffer::Gpu;

/// Leaves room for a second cube on a multiprocessor that has much shared memory.
const MOST_SHARED_BYTES: usize = 96 << 10;

/// A device's tensor cores, for one type of operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorCores {
    /// The side of the square fragments that they multiply.
    pub fragment: usize,
    /// The units that work on a fragment together.
    pub plane: usize,
}

impl TensorCores {
    /// `None` if the device has none that multiply `dtype` into `f32`, or if the size of its planes varies.
    pub(crate) fn of(gpu: &Gpu, dtype: DType) -> Option<Self> {
        let properties = gpu.client.properties();
        let plane = properties.hardware.plane_size_max as usize;
        if dtype == DType::F32 || properties.hardware.plane_size_min as usize != plane {
            return None;
        }
        let multiplies = |side: usize| {
            let operand = dtype_to_elem_type(dtype);
            let cd_type = dtype_to_elem_type(DType::F32);
            let [m, n, k] = [side as u32; 3];
            properties.features.matmul.cmma.contains(&MmaConfig {
                a_type: operand,
                b_type: operand,
                cd_type,
                m,
                n,
                k,
            })
        };
        // The units of a plane share a fragment's rows, and each needs at least a quad of values of its row.
        let fits_plane = |side: usize| plane.is_multiple_of(side) && plane / side <= side / 4;
        let fragment = [16, 8]
            .into_iter()
            .find(|&side| multiplies(side) && fits_plane(side))?;
        Some(Self { fragment, plane })
    }
}

/// How a cube divides its work. It owns `rows` tokens of one head, and meets `columns` other tokens at a time.
///
/// Values are handled in quads, which are vectors of four. Each row belongs to `lanes` neighbouring units, which take its
/// quads in turn. On tensor cores a plane owns `fragment` rows, so most barriers are within a plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub rows: usize,
    pub columns: usize,
    pub lanes: usize,
    /// The quads in a head.
    pub head_quads: usize,
    /// The same, with the zeros that a tile adds to divide evenly.
    pub padded_quads: usize,
    pub uses_tensor_cores: bool,
    /// The side of a fragment; 4 without tensor cores.
    pub fragment: usize,
    /// Whether loops are unrolled. Only software drivers have fragments of 8, and they would compile that for minutes.
    pub unrolls: bool,
}

impl Tiling {
    /// The largest tiles that fit in shared memory, for heads of `head_quads` quads.
    pub(super) fn choose(gpu: &Gpu, head_quads: usize, cores: Option<TensorCores>) -> Option<Self> {
        let on_cores = |TensorCores { fragment, plane }, rows: usize, columns: usize| Self {
            rows: rows * fragment,
            columns: columns * fragment,
            lanes: plane / fragment,
            head_quads,
            padded_quads: head_quads.next_multiple_of(fragment / 4),
            uses_tensor_cores: true,
            fragment,
            unrolls: fragment == 16,
        };
        let plain = |rows, columns, lanes| Self {
            rows,
            columns,
            lanes,
            head_quads,
            padded_quads: head_quads.next_multiple_of(lanes),
            uses_tensor_cores: false,
            fragment: 4,
            unrolls: false,
        };
        let candidates = match cores {
            Some(cores) => [(4, 4), (4, 2), (2, 2), (2, 1), (1, 1)]
                .map(|(rows, columns)| on_cores(cores, rows, columns)),
            None => [
                plain(32, 32, 8),
                plain(16, 16, 4),
                plain(8, 16, 4),
                plain(8, 8, 2),
                plain(2, 4, 1),
            ],
        };
        let available = gpu
            .client
            .properties()
            .hardware
            .max_shared_memory_size
            .min(MOST_SHARED_BYTES);
        candidates
            .into_iter()
            .find(|tiling| tiling.shared_bytes() <= available)
    }

    pub(super) fn units(self) -> usize {
        self.rows * self.lanes
    }

    /// The quads added to each row of a tile of operands, so that its rows start in different banks of shared memory.
    /// Tensor cores need rows of 16-bit values to start at multiples of 16 bytes.
    fn padding(self) -> usize {
        if self.uses_tensor_cores { 2 } else { 1 }
    }

    /// Quads from one token to the next, in a tile of queries, keys or values.
    pub(super) fn token_stride(self) -> usize {
        self.padded_quads + self.padding()
    }

    /// Quads from one row to the next, in a tile of probabilities.
    pub(super) fn probs_stride(self) -> usize {
        self.columns / 4 + self.padding()
    }

    /// Quads from one row to the next, in a tile of scores.
    pub(super) fn scores_stride(self) -> usize {
        self.columns / 4 + 1
    }

    /// Quads from one row to the next, where fragments are unpacked.
    pub(super) fn unpacked_stride(self) -> usize {
        self.fragment / 4 + 1
    }

    /// The quads of a row of scores that one unit has.
    pub(super) fn score_slots(self) -> usize {
        self.columns / 4 / self.lanes
    }

    /// What the kernel for the keys' and values' gradients needs, which is the most of the three.
    fn shared_bytes(self) -> usize {
        let operand_bytes = if self.uses_tensor_cores { 2 } else { 4 };
        let operand_quads = 2 * (self.rows + self.columns) * self.token_stride()
            + 2 * self.rows * self.probs_stride();
        let float_quads =
            2 * self.rows * (self.scores_stride() + self.unpacked_stride()) + self.columns;
        // The last term allows for aligning each array.
        4 * operand_bytes * operand_quads + 16 * float_quads + 512
    }
}
