//! Asking about a communicator, pausing it and ending it.

use crate::boundary::{Code, Out, Outcome, bad_argument, exports, guard, report};
use crate::config::{CommProperties, Versioned};
use crate::handles::Comm;
use ferrule::Result;
use ferrule::raw::{Handle, Properties};
use std::ffi::c_int;

/// `NCCL_SUSPEND_MEM`.
const SUSPEND_MEMORY: c_int = 1;

fn query<T>(
    comm: Comm,
    name: &str,
    out: Out<T>,
    pick: impl FnOnce(Properties) -> Result<T>,
) -> Result<()> {
    comm.with(|handle| {
        let place = out.check(name)?;
        pick(handle.properties()?).map(|value| place.set(value))
    })
}

fn device(properties: Properties) -> c_int {
    properties.device.map_or(-1, u32::cast_signed)
}

exports! {
    fn ncclCommCount(comm: Comm, count: Out<c_int>) {
        query(comm, "count", count, |properties| Ok(properties.size as c_int))
    }

    fn ncclCommUserRank(comm: Comm, rank: Out<c_int>) {
        query(comm, "rank", rank, |properties| Ok(properties.rank as c_int))
    }

    fn ncclCommCuDevice(comm: Comm, out: Out<c_int>) {
        query(comm, "device", out, |properties| Ok(device(properties)))
    }

    fn ncclCommMemStats(comm: Comm, stat: c_int, value: Out<u64>) {
        query(comm, "value", value, |properties| match stat {
            // Suspending frees no GPU memory, so it all counts as persistent.
            0 => Ok(0),
            1 => Ok(properties.is_suspended.into()),
            2 | 3 => Ok(properties.gpu_bytes),
            _ => Err(bad_argument(format_args!("stat {stat} is unknown: they go from 0 to 3"))),
        })
    }

    fn ncclCommQueryProperties(comm: Comm, out: *mut CommProperties) {
        let known = comm.with(Handle::properties)?;
        let fill = |out: &mut CommProperties| {
            let (rank, size, device) = (known.rank as c_int, known.size as c_int, device(known));
            *out = CommProperties { preamble: out.preamble, rank, size, cuda_device: device, nvml_device: device, hash: known.id, ..Default::default() };
            Ok(())
        };
        // SAFETY: the header's promises.
        unsafe { CommProperties::update("props", out, fill) }
    }

    fn ncclCommGetAsyncError(comm: Comm, error: Out<Code>) {
        comm.with(|handle| {
            error.check("asyncError")?.set(handle.status().map_or_else(report, Outcome::code));
            Ok(())
        })
    }

    fn ncclCommSuspend(comm: Comm, flags: c_int) {
        comm.with(|handle| match flags {
            0 => Ok(()),
            SUSPEND_MEMORY => handle.suspend(),
            _ => Err(bad_argument(format_args!("flags {flags:#x} is unknown"))),
        })
    }

    fn ncclCommResume(comm: Comm) {
        comm.with(Handle::resume)
    }

    fn ncclCommFinalize(comm: Comm) {
        if comm == Comm::NULL { Ok(ferrule::raw::Status::Done) } else { comm.with(Handle::finalize) }
    }

    fn ncclCommRevoke(comm: Comm, flags: c_int) {
        match flags {
            0 if comm == Comm::NULL => Ok(()),
            0 => comm.with(Handle::revoke),
            _ => Err(bad_argument(format_args!("revokeFlags is {flags:#x}, but must be NCCL_REVOKE_DEFAULT"))),
        }
    }

    fn ncclCommDestroy(comm: Comm) {
        comm.close(Handle::destroy)
    }

    fn ncclCommAbort(comm: Comm) {
        comm.close(Handle::abort)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferruleCommDump(comm: Comm) -> Code {
    guard(|| comm.with(Handle::dump))
}

#[unsafe(no_mangle)]
extern "C" fn ferruleCommIsHost(comm: Comm, is_host: Out<c_int>) -> Code {
    guard(|| query(comm, "isHost", is_host, |properties| Ok(properties.is_host.into())))
}
