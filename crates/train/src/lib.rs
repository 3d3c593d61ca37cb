//! Ashloom's trainer: configuration, data, optimizers, the loop and generation
