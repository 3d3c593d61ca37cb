//! Measurements of an engine's device, for `ashloom bench`.

use std::time::{Duration, Instant};

use ashloom_core::host;
use ashloom_core::kernels::{Destination, Matrix};
use ashloom_core::{Key, Result as ModelResult};
use serde::Serialize;

use crate::{Engine, Result};

/// The products that are timed grow until one round of them takes this long, or until they have this many rows.
const LONG_ENOUGH: Duration = Duration::from_millis(100);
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

impl Engine {
    /// Runs `work`, and on a GPU counts and times each kernel that it launches. One rank of a process may do so at a time.
    #[doc(hidden)]
    pub fn profile<R>(
        &mut self,
        work: impl FnOnce(&mut Self) -> R,
    ) -> Result<(R, Option<DeviceProfile>)> {
        #[cfg(feature = "gpu")]
        if !host::is_cpu(&self.device()) {
            use ashloom_core::kernels::gpu::{Gpu, profile};

            let (result, recorded) = profile::record(&Gpu::new(&self.device())?, || work(self));
            let kernel_time = |(name, launches): (String, profile::Launches)| KernelTime {
                name,
                launches: launches.count,
                seconds: launches.time.as_secs_f64(),
            };
            let mut kernels: Vec<_> = recorded.kernels.into_iter().map(kernel_time).collect();
            kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
            let profile::Profile {
                peak_bytes,
                reserved_bytes,
                ..
            } = recorded;
            return Ok((
                result,
                Some(DeviceProfile {
                    kernels,
                    peak_bytes,
                    reserved_bytes,
                }),
            ));
        }
        Ok((work(self), None))
    }

    /// The floating-point operations a second of this rank's fastest square matrix product.
    #[doc(hidden)]
    pub fn product_speed(&self) -> Result<f64> {
        let dtype = self.kernels.compute_dtype();
        let mut fastest = 0.0f64;
        for rows in (8..=MOST_ROWS.ilog2()).map(|power| 1usize << power) {
            let values = host::flat(
                (0..(rows * rows) as u64)
                    .map(|at| Key::new(at).uniform() as f32 - 0.5)
                    .collect(),
            );
            let values = host::cast(host::send_to(values, self.device()), dtype);
            let matrix = Matrix {
                values,
                row_len: rows,
                transposed: false,
            };
            let round = |products| -> ModelResult<Duration> {
                let started = Instant::now();
                let product = || {
                    self.kernels
                        .matmul(matrix.clone(), matrix.clone(), Destination::New(dtype))
                };
                let mut last = product()?;
                for _ in 1..products {
                    last = product()?;
                }
                host::try_fetch(host::window(&last, 0..1))?;
                Ok(started.elapsed())
            };
            // The first product compiles its kernel.
            round(1)?;
            let time = round(PRODUCTS_IN_A_ROUND)?;
            fastest =
                fastest.max((2 * PRODUCTS_IN_A_ROUND * rows.pow(3)) as f64 / time.as_secs_f64());
            if time > LONG_ENOUGH {
                break;
            }
        }
        Ok(fastest)
    }
}
