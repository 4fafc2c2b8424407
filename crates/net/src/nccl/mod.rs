//! NCCL's plugin ABI: the C tables `ncclNetPlugin_v6` to `_v12`.
//!
//! `table` and `properties` declare the layouts. `import` and its helpers turn a C plugin into the
//! traits; `export` turns the traits into a C plugin.

mod accept;
pub(crate) mod collnet;
mod comm;
pub(crate) mod export;
mod export_comm;
pub(crate) mod import;
mod log;
mod properties;
pub(crate) mod table;
pub mod tuner;

/// The versions that we load and export.
pub(crate) const VERSIONS: std::ops::RangeInclusive<u32> = 6..=12;
