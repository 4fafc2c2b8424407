//! Collectives, sends, receives and groups.

use crate::boundary::{bad_argument, exports};
use crate::config::{CallConfig, SimInfo, Versioned};
use crate::handles::Comm;
use ferrule::raw::Collective::*;
use ferrule::raw::{self, Kind, Request, Status};
use ferrule::{DataType, Result};
use std::ffi::c_int;
use std::ptr::{null, null_mut};

/// The arguments of any call. Those that it does not take are 0 or NULL.
struct Arguments {
    sendbuff: *const u8,
    recvbuff: *mut u8,
    count: usize,
    datatype: c_int,
    op: c_int,
    peer: c_int,
    stream: usize,
    config: *const CallConfig,
}

const NONE: Arguments = Arguments {
    sendbuff: null(),
    recvbuff: null_mut(),
    count: 0,
    datatype: 0,
    op: 0,
    peer: 0,
    stream: 0,
    config: null(),
};

#[inline]
pub(crate) fn data_type(number: c_int) -> Result<DataType> {
    DataType::from_number(number as usize).ok_or_else(|| {
        bad_argument(format_args!("datatype {number} is unknown: they go from 0 to 11"))
    })
}

/// # Safety
/// The arguments are as `nccl.h` asks.
#[inline(always)] // Each export then has only the checks that its kind of call needs.
unsafe fn submit(kind: Kind, comm: Comm, given: &Arguments) -> Result<Status> {
    let submitted = comm.with(
        #[inline(always)]
        |handle| {
            let data = data_type(given.datatype)?;
            let mut request = Request::new(kind, given.sendbuff, given.recvbuff, given.count, data);
            request.operator = handle.operator(given.op, data)?;
            request.peer = given.peer.into();
            request.stream.handle = given.stream;
            if !given.config.is_null() {
                // SAFETY: the caller's promise.
                unsafe { CallConfig::apply(given.config, &mut request)? };
            }
            // SAFETY: the caller's promise.
            unsafe { handle.submit(&request) }
        },
    );
    submitted.inspect_err(raw::fail_group)
}

/// Exports each collective, with the arguments between its type and its communicator, in its plain
/// and its `Config` form.
macro_rules! collectives {
    ($($plain:ident, $configured:ident: $collective:ident($($more:ident),*);)*) => {$(
        exports! {
            fn $plain(sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, $($more: c_int,)* comm: Comm, stream: usize) {
                let given = Arguments { sendbuff, recvbuff, count, datatype, $($more,)* stream, ..NONE };
                // SAFETY: the header's promises.
                unsafe { submit(Kind::Collective($collective), comm, &given) }
            }

            fn $configured(sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, $($more: c_int,)* comm: Comm, stream: usize, config: *const CallConfig) {
                #[allow(clippy::needless_update, reason = "a reduce takes every argument")]
                let given = Arguments { sendbuff, recvbuff, count, datatype, $($more,)* stream, config, ..NONE };
                // SAFETY: the header's promises.
                unsafe { submit(Kind::Collective($collective), comm, &given) }
            }
        }
    )*};
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig: AllReduce(op);
    ncclBroadcast, ncclBroadcastConfig: Broadcast(peer);
    ncclReduce, ncclReduceConfig: Reduce(op, peer);
    ncclAllGather, ncclAllGatherConfig: AllGather();
    ncclReduceScatter, ncclReduceScatterConfig: ReduceScatter(op);
    ncclAlltoAll, ncclAlltoAllConfig: AllToAll();
    ncclGather, ncclGatherConfig: Gather(peer);
    ncclScatter, ncclScatterConfig: Scatter(peer);
}

exports! {
    fn ncclBcast(buff: *mut u8, count: usize, datatype: c_int, peer: c_int, comm: Comm, stream: usize) {
        let given = Arguments { sendbuff: buff, recvbuff: buff, count, datatype, peer, stream, ..NONE };
        // SAFETY: the header's promises.
        unsafe { submit(Kind::Collective(Broadcast), comm, &given) }
    }

    fn ncclSend(sendbuff: *const u8, count: usize, datatype: c_int, peer: c_int, comm: Comm, stream: usize) {
        // SAFETY: the header's promises.
        unsafe { submit(Kind::Send, comm, &Arguments { sendbuff, count, datatype, peer, stream, ..NONE }) }
    }

    fn ncclRecv(recvbuff: *mut u8, count: usize, datatype: c_int, peer: c_int, comm: Comm, stream: usize) {
        // SAFETY: the header's promises.
        unsafe { submit(Kind::Receive, comm, &Arguments { recvbuff, count, datatype, peer, stream, ..NONE }) }
    }

    fn ncclGroupStart() {
        raw::group_start();
        Ok(())
    }

    fn ncclGroupEnd() {
        raw::group_end()
    }

    fn ncclGroupSimulateEnd(info: *mut SimInfo) {
        let microseconds = raw::group_simulate_end()?;
        let fill = |info: &mut SimInfo| {
            info.microseconds = microseconds;
            Ok(())
        };
        // SAFETY: the header's promises.
        unsafe { SimInfo::update("simInfo", info, fill) }
    }
}
