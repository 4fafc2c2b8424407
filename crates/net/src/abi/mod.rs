//! Ferrule's own plugin ABI: the traits, flattened into an `abi_stable` module.
//!
//! `v1` declares the layout; `plugin` fills it in from a back end; `host` turns it back into the
//! traits.

pub(crate) mod collnet;
mod convert;
pub(crate) mod host;
pub(crate) mod plugin;
mod v1;
