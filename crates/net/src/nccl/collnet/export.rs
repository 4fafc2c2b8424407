//! A Rust CollNet as a C plugin.
//!
//! Most entries take no context, so the library holds one started back end. Every entry trusts the
//! host to keep NCCL's rules for its pointers.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::{AllReduce, Init, Table};
use crate::collnet::{Applicant, CollNet, Group, Plugin, reduction};
use crate::export::contain;
use crate::nccl::export::{Described, host_for, lock, release, report};
use crate::nccl::table::{Code, Listen, Logger, Out, PTR_HOST, Ptr, RegMr, SUCCESS};
use crate::{Buffer, Error, ErrorKind, Handle, Host, Memory, MemoryKind, Region, Request, Result};

/// The table that a library exports for `P` as `ncclCollNetPlugin_v<V>`.
pub const fn table<P: Plugin, const V: u32, const GATHERS: usize>() -> Table<GATHERS> {
    Table {
        name: P::NAME.as_ptr(),
        init: match V {
            ..=10 => Init { v6: Some(init::<P>) },
            _ => Init { v11: Some(init_v11::<P>) },
        },
        devices: Some(devices),
        get_properties: Some(get_properties::<V>),
        listen: match V {
            ..=10 => Listen { v6: Some(listen) },
            _ => Listen { v11: Some(listen_v11) },
        },
        connect: Some(connect),
        reduce_support: Some(reduce_support),
        reg_mr: match V {
            ..=7 => RegMr { v6: Some(reg_mr::<c_int>) },
            _ => RegMr { v8: Some(reg_mr::<usize>) },
        },
        reg_mr_dmabuf: None,
        dereg_mr: Some(dereg_mr),
        iallreduce: match V {
            ..=8 => AllReduce { v6: Some(iallreduce::<c_int>) },
            _ => AllReduce { v9: Some(iallreduce::<usize>) },
        },
        gathers: [None; GATHERS],
        iflush: Some(iflush),
        test: Some(test),
        close_coll: Some(close::<Comm>),
        close_listen: Some(close::<Listening>),
        make_v_device: None,
        finalize: Some(finalize),
    }
}

struct Started {
    net: Box<dyn CollNet>,
    devices: Described,
    host: Host,
    process: u32,
}

/// Null or leaked.
static STARTED: AtomicPtr<Started> = AtomicPtr::new(null_mut());

/// `None` once it has joined.
type Listening = Option<Box<dyn Applicant>>;

struct Comm {
    group: Box<dyn Group>,
    /// Oldest first. NCCL tests requests in any order, and a group takes them in this one.
    in_flight: VecDeque<Request>,
    done: u64,
}

/// What a request points to.
struct Ticket {
    comm: *mut Comm,
    number: u64,
    bytes: usize,
}

/// Runs an entry's body. The ABI returns only a code, so an error's words go to the log.
fn answer(body: impl FnOnce(&Started) -> Result<()>) -> Code {
    // SAFETY: it is null or lives forever.
    let Some(started) = (unsafe { STARTED.load(Ordering::Acquire).as_ref() }) else {
        return report(None, &Error::new(ErrorKind::InvalidUsage, "init has not succeeded"));
    };
    contain(|| body(started)).map_or_else(|error| report(Some(&started.host), &error), |()| SUCCESS)
}

fn size(given: impl TryInto<usize>) -> Result<usize> {
    given.try_into().map_err(|_| Error::new(ErrorKind::InvalidArgument, "a size is negative"))
}

unsafe extern "C" fn init<P: Plugin>(logger: Option<Logger>) -> Code {
    static STARTING: Mutex<()> = Mutex::new(());
    let (_alone, host, process) = (lock(&STARTING), host_for(logger), std::process::id());
    // SAFETY: it is null or lives forever.
    if unsafe { STARTED.load(Ordering::Acquire).as_ref() }.is_some_and(|it| it.process == process) {
        return SUCCESS;
    }
    match contain(|| P::init(host.clone())) {
        Ok(net) => {
            let (devices, net) = (Described::new(net.devices()), Box::new(net));
            let started = Box::new(Started { net, devices, host, process });
            STARTED.store(Box::into_raw(started), Ordering::Release);
            SUCCESS
        }
        Err(error) => report(Some(&host), &error),
    }
}

unsafe extern "C" fn init_v11<P: Plugin>(context: Out, _: u64, logger: Option<Logger>) -> Code {
    // SAFETY: the same arguments, and a place for the context, which all communicators share.
    unsafe {
        *context = (&raw const STARTED).cast_mut().cast();
        init::<P>(logger)
    }
}

unsafe extern "C" fn finalize(_: Ptr) -> Code {
    SUCCESS
}

unsafe extern "C" fn devices(count: *mut c_int) -> Code {
    answer(|started| {
        // SAFETY: the host gives a place for the result.
        unsafe { *count = started.net.devices().len() as c_int };
        Ok(())
    })
}

unsafe extern "C" fn get_properties<const V: u32>(device: c_int, out: Ptr) -> Code {
    // SAFETY: the host gives the properties of the version that it chose.
    answer(|started| unsafe { started.devices.write(device, out, V) })
}

unsafe extern "C" fn listen(device: c_int, handle: Ptr, out: Out) -> Code {
    answer(|started| {
        let (bytes, applicant) = started.net.listen(started.devices.index(device)?)?;
        // SAFETY: the host gives a whole handle and a place for the result.
        unsafe {
            handle.cast::<[u8; Handle::SIZE]>().write(bytes.0);
            *out = Box::into_raw(Box::<Listening>::new(Some(applicant))).cast();
        }
        Ok(())
    })
}

unsafe extern "C" fn listen_v11(_: Ptr, device: c_int, handle: Ptr, out: Out) -> Code {
    // SAFETY: the same arguments.
    unsafe { listen(device, handle, out) }
}

unsafe extern "C" fn connect(
    handles: *mut Ptr,
    members: c_int,
    member: c_int,
    listening: Ptr,
    out: Out,
) -> Code {
    answer(|_| {
        // SAFETY: the host gives that many whole handles.
        let handle =
            |index| Handle(unsafe { handles.add(index).read().cast::<[u8; 128]>().read() });
        let handles: Vec<_> = (0..size(members)?).map(handle).collect();
        // SAFETY: the host gives what `listen` made.
        let applicant = unsafe { &mut *listening.cast::<Listening>() }.take();
        let used = || Error::new(ErrorKind::InvalidArgument, "a listenComm connects only once");
        let group = applicant.ok_or_else(used)?.join(&handles, size(member)?)?;
        let comm = Box::new(Comm { group, in_flight: VecDeque::new(), done: 0 });
        // SAFETY: the host gives a place for the result.
        unsafe { *out = Box::into_raw(comm).cast() };
        Ok(())
    })
}

unsafe extern "C" fn reduce_support(data: c_int, op: c_int, out: *mut c_int) -> Code {
    answer(|started| {
        let supported = reduction(data, op).is_ok_and(|known| started.net.supports(known));
        // SAFETY: the host gives a place for the result.
        unsafe { *out = supported.into() };
        Ok(())
    })
}

unsafe extern "C" fn reg_mr<Size: TryInto<usize>>(
    comm: Ptr,
    data: Ptr,
    len: Size,
    place: c_int,
    out: Out,
) -> Code {
    answer(|_| {
        let kind = if place == PTR_HOST { MemoryKind::Host } else { MemoryKind::Gpu };
        let memory = Memory { ptr: data.cast(), len: size(len)?, kind };
        // SAFETY: the host gives what `connect` made, memory that stays, and a place for the result.
        unsafe {
            *out =
                without_provenance_mut((*comm.cast::<Comm>()).group.register(memory)?.0 as usize);
        }
        Ok(())
    })
}

unsafe extern "C" fn dereg_mr(comm: Ptr, handle: Ptr) -> Code {
    // SAFETY: the host gives what `connect` made.
    answer(|_| unsafe { &mut *comm.cast::<Comm>() }.group.deregister(Region(handle.addr() as u64)))
}

unsafe extern "C" fn iallreduce<Size: TryInto<usize>>(
    comm: Ptr,
    from: Ptr,
    to: Ptr,
    count: Size,
    data: c_int,
    op: c_int,
    from_handle: Ptr,
    to_handle: Ptr,
    out: Out,
) -> Code {
    answer(|_| {
        let (comm, reduction) = (comm.cast::<Comm>(), reduction(data, op)?);
        let bytes = size(count)?.saturating_mul(reduction.0.size());
        let [send, receive] = [(from, from_handle), (to, to_handle)]
            .map(|(data, handle)| Buffer::new(data.cast(), bytes, Region(handle.addr() as u64)));
        // SAFETY: the host gives what `connect` made and a place for the result, and makes the
        // promise that `iallreduce` asks for.
        unsafe {
            let Comm { group, in_flight, done } = &mut *comm;
            *out = null_mut();
            if bytes > 0 {
                let Some(request) = group.iallreduce(send, receive, reduction)? else {
                    return Ok(());
                };
                in_flight.push_back(request);
            }
            let number = *done + in_flight.len() as u64;
            *out = Box::into_raw(Box::new(Ticket { comm, number, bytes })).cast();
        }
        Ok(())
    })
}

/// A Rust CollNet that writes to GPU memory has made it visible when its request is done.
unsafe extern "C" fn iflush(_: Ptr, _: Ptr, _: c_int, _: Ptr, out: Out) -> Code {
    // SAFETY: the host gives a place for the result.
    unsafe { *out = null_mut() };
    SUCCESS
}

unsafe extern "C" fn test(request: Ptr, is_done: *mut c_int, size: *mut c_int) -> Code {
    // SAFETY: the host gives a ticket that is not done, of a comm that is open, and places for the
    // results, of which the size's may be null.
    answer(|_| unsafe {
        let Ticket { comm, number, bytes } = *request.cast::<Ticket>();
        let Comm { group, in_flight, done } = &mut *comm;
        while *done < number && group.test(in_flight[0])?.is_some() {
            in_flight.pop_front();
            *done += 1;
        }
        *is_done = (*done >= number).into();
        if *done >= number {
            drop(Box::from_raw(request.cast::<Ticket>()));
            if let Some(size) = size.as_mut() {
                *size = bytes.try_into().unwrap_or(c_int::MAX);
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn close<T>(object: Ptr) -> Code {
    // SAFETY: the host gives what `listen` or `connect` made, for the last time.
    unsafe { release::<T>(object) }
}
