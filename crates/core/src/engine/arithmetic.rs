use super::Cpu;

/// How operations are computed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    /// The fused kernels, or `None` for the portable definitions.
    pub kernels: Option<Cpu>,
}
