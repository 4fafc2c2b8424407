//! Exporting a back end from a shared library.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind, Result};

/// Exports a [`Plugin`](crate::Plugin) from a `cdylib`, under Ferrule's ABI and as NCCL's
/// `ncclNetPlugin_v6` to `_v12`. Invoke it once, in a crate that nothing else links: the symbols
/// would otherwise be exported from there too.
///
/// A panic in the back end does not leave the library: the call fails with
/// [`ErrorKind::Internal`](crate::ErrorKind::Internal).
#[macro_export]
macro_rules! export_plugin {
    (@nccl $plugin:ty: $($version:literal)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("ncclNetPlugin_v", $version))]
            static TABLE: $crate::__export::Table = $crate::__export::table::<$plugin, $version>();
        };
    )*};
    ($plugin:ty) => {
        const _: () = {
            #[unsafe(export_name = "ferruleNetPlugin_v1")]
            static MODULE: $crate::__export::LibHeader = $crate::__export::header::<$plugin>();
        };
        $crate::export_plugin!(@nccl $plugin: 6 7 8 9 10 11 12);
    };
}

/// Runs a back end's code, turning a panic into an error.
#[inline]
pub(crate) fn contain<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::new(ErrorKind::Internal, format!("the network plugin panicked: {text}")))
    })
}
