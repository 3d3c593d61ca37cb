//! The most that a device can compute, of which MFU is a share.

use ashloom_parallel::{Engine, Precision};

use crate::error::Result;

/// Dense TFLOP/s in bf16 and in `f32` from NVIDIA's data sheets, by words that a device's name has.
/// The first match counts.
const DATA_SHEETS: [(&str, f64, f64); 6] = [
    ("H100 PCIe", 756.0, 51.0),
    ("H100 NVL", 835.0, 60.0),
    ("H200 NVL", 835.0, 60.0),
    ("H100", 989.0, 67.0),
    ("H200", 989.0, 67.0),
    ("A100", 312.0, 19.5),
];

/// One rank's floating-point operations a second, and where that figure is from.
pub(super) struct Peak {
    pub flops: f64,
    pub source: &'static str,
}

impl Peak {
    /// All ranks must call this, since those that share a device share its speed too.
    pub(super) fn of(engine: &Engine, precision: Precision, given: Option<f64>) -> Result<Self> {
        if let Some(flops) = given {
            return Ok(Self {
                flops,
                source: "as given",
            });
        }
        for (name, bf16_tflops, f32_tflops) in DATA_SHEETS {
            if engine.device_name().contains(&format!("NVIDIA {name}")) {
                let tflops = if precision == Precision::Bf16 {
                    bf16_tflops
                } else {
                    f32_tflops
                };
                return Ok(Self {
                    flops: 1e12 * tflops,
                    source: "from the data sheet",
                });
            }
        }
        Ok(Self {
            flops: engine.product_speed()?,
            source: "measured on a large matrix product",
        })
    }
}
