//! Measurements of an engine's device, for `ashloom bench`.

use std::time::{Duration, Instant};

use ashloom_core::kernels::{Destination, Matrix};
use ashloom_core::{Key, host};
use serde::Serialize;

use super::parts::Engine;
use crate::error::Result;

/// The products that are timed grow until one round of them takes this long.
const LONG_ENOUGH: Duration = Duration::from_millis(100);
const FEWEST_ROWS: usize = 256;
const MOST_ROWS: usize = 8192;
const PRODUCTS_IN_A_ROUND: usize = 4;

/// All launches of one kernel.
#[derive(Clone, Debug, Serialize)]
pub struct KernelTime {
    /// The kernel, or the vendor's library.
    pub name: String,
    /// How often it was launched.
    pub launches: u64,
    /// Its time on the device.
    pub seconds: f64,
}

/// What some work put on a GPU.
#[derive(Clone, Debug, Default)]
pub struct DeviceProfile {
    /// The longest first.
    pub kernels: Vec<KernelTime>,
    /// The most bytes that tensors took.
    pub peak_bytes: u64,
    /// The most bytes that the allocator held for them.
    pub reserved_bytes: u64,
}

#[cfg(feature = "gpu")]
impl DeviceProfile {
    fn of(recorded: ashloom_core::kernels::gpu::profile::Profile) -> Self {
        let mut kernels = Vec::new();
        for (name, launches) in recorded.kernels {
            kernels.push(KernelTime {
                name,
                launches: launches.count,
                seconds: launches.time.as_secs_f64(),
            });
        }
        kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Self {
            kernels,
            peak_bytes: recorded.peak_bytes,
            reserved_bytes: recorded.reserved_bytes,
        }
    }
}

impl Engine {
    /// Runs `work`, and on a GPU counts and times each kernel that it launches. One rank of a process
    /// may do so at a time.
    #[doc(hidden)]
    pub fn profile<R>(
        &mut self,
        work: impl FnOnce(&mut Self) -> R,
    ) -> Result<(R, Option<DeviceProfile>)> {
        #[cfg(feature = "gpu")]
        if !host::is_cpu(&self.device()) {
            use ashloom_core::kernels::gpu::{Gpu, profile};

            let gpu = Gpu::new(&self.device())?;
            let (result, recorded) = profile::record(&gpu, || work(self));
            return Ok((result, Some(DeviceProfile::of(recorded))));
        }
        Ok((work(self), None))
    }

    /// The floating-point operations a second of this rank's fastest square matrix product.
    #[doc(hidden)]
    pub fn product_speed(&self) -> Result<f64> {
        let mut fastest = 0.0f64;
        let mut rows = FEWEST_ROWS;
        while rows <= MOST_ROWS {
            let matrix = self.random_square_matrix(rows);
            // The first product compiles its kernel.
            self.time_products(&matrix, 1)?;
            let time = self.time_products(&matrix, PRODUCTS_IN_A_ROUND)?;

            let flops = 2 * PRODUCTS_IN_A_ROUND * rows.pow(3);
            fastest = fastest.max(flops as f64 / time.as_secs_f64());
            if time > LONG_ENOUGH {
                break;
            }
            rows *= 2;
        }
        Ok(fastest)
    }

    fn random_square_matrix(&self, rows: usize) -> Matrix {
        let random = |at: usize| Key::new(at as u64).uniform() as f32 - 0.5;
        let values = host::flat((0..rows * rows).map(random).collect());
        let values = host::send_to(values, self.device());
        let values = host::cast(values, self.compute.kernels.compute_dtype());
        Matrix {
            values,
            row_len: rows,
            transposed: false,
        }
    }

    fn time_products(&self, matrix: &Matrix, count: usize) -> Result<Duration> {
        let kernels = &self.compute.kernels;
        let dtype = kernels.compute_dtype();
        let square = || kernels.matmul(matrix.clone(), matrix.clone(), Destination::New(dtype));

        let started = Instant::now();
        let mut last = square()?;
        for _ in 1..count {
            last = square()?;
        }
        // Reading a value waits for the device.
        host::try_fetch(host::window(&last, 0..1))?;
        Ok(started.elapsed())
    }
}
