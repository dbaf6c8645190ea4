//! The machine that the hypervisor really runs on.

pub mod clock;
pub mod control;
pub mod hardware;
pub mod physical;
pub mod space;
pub mod svm;
pub mod vectors;
