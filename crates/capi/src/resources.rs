//! Memory, registrations, windows and operators.

use crate::boundary::{Out, bad_argument, exports};
use crate::collectives::data_type;
use crate::handles::Comm;
use ferrule::raw::{self, Scalar};
use ferrule::{Config, Result};
use std::ffi::c_int;

fn register(comm: Comm, buffer: *const u8, size: usize, name: &str, out: Out<u64>) -> Result<()> {
    comm.with(|handle| {
        let place = out.check(name)?;
        place.set(0);
        match (buffer.is_null(), size) {
            (_, 0) => Ok(()),
            (true, _) => Err(bad_argument("buff is NULL")),
            (false, _) => {
                handle.register(buffer.expose_provenance(), size).map(|number| place.set(number))
            }
        }
    })
}

fn deregister(comm: Comm, number: u64) -> Result<()> {
    comm.with(|handle| if number == 0 { Ok(()) } else { handle.deregister(number) })
}

exports! {
    fn ncclMemAlloc(pointer: Out<*mut u8>, size: usize) {
        let place = pointer.check("ptr")?;
        raw::allocate(size, &Config::default()).map(|memory| place.set(memory))
    }

    fn ncclMemFree(pointer: *mut u8) {
        // SAFETY: the header's promises.
        unsafe { raw::free(pointer) }
    }

    fn ncclCommRegister(comm: Comm, buffer: *const u8, size: usize, handle: Out<u64>) {
        register(comm, buffer, size, "handle", handle)
    }

    fn ncclCommDeregister(comm: Comm, handle: u64) {
        deregister(comm, handle)
    }

    fn ncclCommWindowRegister(comm: Comm, buffer: *const u8, size: usize, window: Out<u64>, _flags: c_int) {
        register(comm, buffer, size, "win", window)
    }

    fn ncclCommWindowDeregister(comm: Comm, window: u64) {
        deregister(comm, window)
    }

    fn ncclWinGetUserPtr(comm: Comm, window: u64, pointer: Out<usize>) {
        comm.with(|handle| {
            let place = pointer.check("outUserPtr")?;
            handle.registered(window).map(|address| place.set(address))
        })
    }

    fn ncclRedOpCreatePreMulSum(op: Out<c_int>, scalar: *const u8, datatype: c_int, residence: c_int, comm: Comm) {
        comm.with(|handle| {
            let (place, data) = (op.check("op")?, data_type(datatype)?);
            let scalar = match residence {
                _ if scalar.is_null() => return Err(bad_argument("scalar is NULL")),
                0 => Scalar::At(scalar.expose_provenance()),
                // SAFETY: the header's promises.
                1 => Scalar::Bits(unsafe { Scalar::read(scalar, data) }),
                _ => return Err(bad_argument(format_args!("residence {residence} is unknown: it is 0 or 1"))),
            };
            handle.create_operator(data, scalar).map(|number| place.set(number))
        })
    }

    fn ncclRedOpDestroy(op: c_int, comm: Comm) {
        comm.with(|handle| handle.destroy_operator(op))
    }
}
