//! Calls whose meaning Ferrule cannot give. Each says so, and none reads its arguments, which C's
//! calling convention lets us leave out.

use crate::boundary::{bad_argument, exports, guard, twins};
use crate::config::{Encryption, Versioned};
use ferrule::{Error, ErrorKind, Result};
use std::ffi::c_int;

const DEVICE_API: &str = "NVIDIA's device-side API";
const ONE_SIDED: &str = "one-sided puts and signals";

fn refuse(call: &str, feature: &str) -> Result<()> {
    Err(Error::new(
        ErrorKind::InvalidUsage,
        format_args!("{call}: Ferrule does not support {feature}"),
    ))
}

macro_rules! refused {
    ($feature:ident: $($name:ident)*) => {
        exports! { $(fn $name() { refuse(stringify!($name), $feature) })* }
    };
}

/// For calls with no result code: they log the error, and give an empty value.
macro_rules! empty {
    ($Type:ty: $($name:ident)*) => {
        twins! {$(fn $name() -> $Type {
            guard(|| refuse(stringify!($name), DEVICE_API));
            Default::default()
        })*}
    };
}

/// `ncclTeam_t`.
#[derive(Default)]
#[repr(C)]
struct Team([c_int; 3]);

refused!(ONE_SIDED: ncclPutSignal ncclSignal ncclWaitSignal);
refused!(DEVICE_API:
    ncclDevCommCreate ncclDevCommDestroy
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer
    ncclGetPeerDevicePointer
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
);
empty!(Team: ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail ncclTeamWorld);
empty!(c_int: ncclTeamRankToLsa ncclTeamRankToWorld ncclLLA2ACalcSlots);

exports! {
    fn ncclSetEncryption(config: *const Encryption) {
        // SAFETY: the header's promises.
        match unsafe { Encryption::read("config", config)? }.0.mode {
            0 => Ok(()),
            1 => refuse("ncclSetEncryption", "encryption: peers are authenticated, but traffic is plain"),
            mode => Err(bad_argument(format_args!("config's mode {mode} is unknown: it is 0 or 1"))),
        }
    }
}
