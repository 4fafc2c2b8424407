//! A Rust back end as a C plugin: its tables, devices and connection set-up.
//!
//! Most entries take no context, so the library holds one started back end. Every entry trusts the
//! host to keep NCCL's rules for its pointers.

use std::ffi::{CString, c_int, c_ulong};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::export_comm::{self as comm, End};
use super::properties::RawProperties;
use super::table::*;
use crate::export::contain;
use crate::{
    Connector, Error, ErrorKind, Handle, Host, Level, Listener, Net, Plugin, Properties, Result,
};

/// `NCCL_INIT | NCCL_NET`.
const SUBSYSTEMS: c_ulong = 0x11;

/// The table that a library exports for `P` as `ncclNetPlugin_v<V>`.
pub const fn table<P: Plugin, const V: u32>() -> Table {
    Table {
        name: P::NAME.as_ptr(),
        init: match V {
            ..=9 => Init { v6: Some(init::<P>) },
            10 => Init { v10: Some(init_v10::<P>) },
            _ => Init { v11: Some(init_v11::<P>) },
        },
        devices: Some(devices),
        get_properties: Some(get_properties::<V>),
        listen: match V {
            ..=10 => Listen { v6: Some(listen) },
            _ => Listen { v11: Some(listen_v11) },
        },
        connect: match V {
            ..=6 => Connect { v6: Some(connect) },
            7..=9 => Connect { v7: Some(connect_v7) },
            10 => Connect { v10: Some(connect_v10) },
            _ => Connect { v11: Some(connect_v11) },
        },
        accept: match V {
            ..=6 => Accept { v6: Some(accept) },
            _ => Accept { v7: Some(accept_v7) },
        },
        reg_mr: match V {
            ..=7 => RegMr { v6: Some(comm::reg_mr::<c_int>) },
            _ => RegMr { v8: Some(comm::reg_mr::<usize>) },
        },
        reg_mr_dmabuf: Some(comm::reg_mr_dmabuf),
        dereg_mr: Some(comm::dereg_mr),
        isend: match V {
            ..=8 => Isend { v6: Some(comm::isend::<c_int>) },
            9 => Isend { v9: Some(comm::isend::<usize>) },
            _ => Isend { v10: Some(comm::isend_v10) },
        },
        irecv: match V {
            ..=8 => Irecv { v6: Some(comm::irecv::<c_int>) },
            9 => Irecv { v9: Some(comm::irecv::<usize>) },
            _ => Irecv { v10: Some(comm::irecv_v10) },
        },
        iflush: Some(comm::iflush),
        test: Some(comm::test),
        close_send: Some(comm::close),
        close_recv: Some(comm::close),
        close_listen: Some(close_listen),
        get_device_mr: None,
        irecv_consumed: None,
        make_v_device: None,
        finalize: Some(finalize),
        set_net_attr: None,
    }
}

struct Started {
    net: Box<dyn Net>,
    host: Host,
    process: u32,
    devices: Described,
    /// `connect` has only the handle to tell one attempt from another, and all its bytes are taken.
    connecting: Mutex<Vec<(Handle, Box<dyn Connector>)>>,
}

/// Devices, each with its name and PCI path as the C strings that the host keeps pointers to.
pub(super) struct Described(Vec<(Properties, CString, Option<CString>)>);

impl Described {
    pub(super) fn new(devices: &[Properties]) -> Self {
        let describe = |device: &Properties| {
            let path = device.pci_path.as_ref().map(|path| c_string(path.as_os_str().as_bytes()));
            (device.clone(), c_string(device.name.as_bytes()), path)
        };
        Self(devices.iter().map(describe).collect())
    }

    pub(super) fn index(&self, device: c_int) -> Result<usize> {
        let index = usize::try_from(device).ok().filter(|&index| index < self.0.len());
        index.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, format!("no device {device}")))
    }

    /// # Safety
    /// `out` has room for the properties of that version.
    pub(super) unsafe fn write(&self, device: c_int, out: Ptr, version: u32) -> Result<()> {
        let (properties, name, path) = &self.0[self.index(device)?];
        // SAFETY: the caller's promise.
        unsafe {
            RawProperties::new(device, properties, name, path.as_deref()).write(out, version)
        };
        Ok(())
    }
}

/// Null or leaked.
static STARTED: AtomicPtr<Started> = AtomicPtr::new(null_mut());

fn started() -> Result<&'static Started> {
    // SAFETY: it is null or lives forever.
    let started = unsafe { STARTED.load(Ordering::Acquire).as_ref() };
    started.ok_or_else(|| Error::new(ErrorKind::InvalidUsage, "init has not succeeded"))
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs an entry's body. The ABI returns only a code, so an error's words go to the log.
#[inline]
pub(super) fn answer(body: impl FnOnce() -> Result<()>) -> Code {
    contain(body).map_or_else(|error| report(started().ok().map(|s| &s.host), &error), |()| SUCCESS)
}

#[cold]
pub(super) fn report(host: Option<&Host>, error: &Error) -> Code {
    host.inspect(|host| host.warn(error));
    code_for(error.kind())
}

fn c_string(bytes: &[u8]) -> CString {
    CString::new(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

/// NCCL exports its configuration files to the environment, so that is where settings are.
pub(super) fn host_for(logger: Option<Logger>) -> Host {
    let log = move |level, line: &str| {
        let level = match level {
            Level::Warn => LOG_WARN,
            Level::Info => LOG_INFO,
            Level::Trace => LOG_TRACE,
        };
        let (file, line) = (c"ferrule-net".as_ptr(), c_string(line.as_bytes()));
        if let Some(logger) = logger {
            // SAFETY: the format takes one C string.
            unsafe { logger(level, SUBSYSTEMS, file, 0, c"NET/%s".as_ptr(), line.as_ptr()) };
        }
    };
    Host::new(log, |name| std::env::var_os(name).map(|value| value.to_string_lossy().into()))
}

unsafe extern "C" fn init<P: Plugin>(logger: Option<Logger>) -> Code {
    static STARTING: Mutex<()> = Mutex::new(());
    let (host, process) = (host_for(logger), std::process::id());
    let outcome = contain(|| {
        let _alone = lock(&STARTING);
        if started().is_ok_and(|started| started.process == process) {
            return Ok(());
        }
        let net = Box::new(P::init(host.clone())?);
        let (devices, host) = (Described::new(net.devices()), host.clone());
        let started =
            Box::new(Started { net, host, process, devices, connecting: Mutex::default() });
        STARTED.store(Box::into_raw(started), Ordering::Release);
        Ok(())
    });
    outcome.map_or_else(|error| report(Some(&host), &error), |()| SUCCESS)
}

unsafe extern "C" fn init_v10<P: Plugin>(logger: Option<Logger>, _: Option<Profiler>) -> Code {
    // SAFETY: the same arguments.
    unsafe { init::<P>(logger) }
}

unsafe extern "C" fn init_v11<P: Plugin>(
    context: Out,
    _: u64,
    _: *mut Config,
    logger: Option<Logger>,
    _: Option<Profiler>,
) -> Code {
    // SAFETY: the same arguments, and a place for the context, which all communicators share.
    unsafe {
        let code = init::<P>(logger);
        *context = STARTED.load(Ordering::Acquire).cast();
        code
    }
}

unsafe extern "C" fn finalize(_: Ptr) -> Code {
    SUCCESS
}

unsafe extern "C" fn devices(count: *mut c_int) -> Code {
    // SAFETY: the host gives a place for the result.
    answer(|| started().map(|started| unsafe { *count = started.devices.0.len() as c_int }))
}

fn checked(device: c_int) -> Result<(&'static Started, usize)> {
    let started = started()?;
    Ok((started, started.devices.index(device)?))
}

unsafe extern "C" fn get_properties<const V: u32>(device: c_int, out: Ptr) -> Code {
    // SAFETY: the host gives the properties of the version that it chose.
    answer(|| unsafe { started()?.devices.write(device, out, V) })
}

unsafe extern "C" fn listen(device: c_int, handle: Ptr, out: Out) -> Code {
    answer(|| {
        let (started, index) = checked(device)?;
        let (Handle(bytes), listener) = started.net.listen(index)?;
        // SAFETY: the host gives a whole handle and a place for the result.
        unsafe {
            handle.cast::<[u8; Handle::SIZE]>().write(bytes);
            *out = Box::into_raw(Box::new(listener)).cast();
        }
        Ok(())
    })
}

unsafe extern "C" fn listen_v11(_: Ptr, device: c_int, handle: Ptr, out: Out) -> Code {
    // SAFETY: the same arguments.
    unsafe { listen(device, handle, out) }
}

unsafe extern "C" fn connect(device: c_int, handle: Ptr, out: Out) -> Code {
    // SAFETY: the host gives a whole handle and a place for the result.
    let (handle, out) = unsafe { (Handle(handle.cast::<[u8; Handle::SIZE]>().read()), &mut *out) };
    *out = null_mut();
    answer(|| {
        let (started, index) = checked(device)?;
        let begun = {
            let mut connecting = lock(&started.connecting);
            let position = connecting.iter().position(|(theirs, _)| *theirs == handle);
            position.map(|position| connecting.swap_remove(position).1)
        };
        let mut connector = begun.map_or_else(|| started.net.connect(index, &handle), Ok)?;
        match connector.poll()? {
            Some(sender) => *out = End::Sender(sender).give(),
            None => lock(&started.connecting).push((handle, connector)),
        }
        Ok(())
    })
}

unsafe extern "C" fn connect_v7(device: c_int, handle: Ptr, out: Out, _: Out) -> Code {
    // SAFETY: the same arguments.
    unsafe { connect(device, handle, out) }
}

unsafe extern "C" fn connect_v10(
    dev: c_int,
    _: *mut Config,
    handle: Ptr,
    out: Out,
    _: Out,
) -> Code {
    // SAFETY: the same arguments.
    unsafe { connect(dev, handle, out) }
}

unsafe extern "C" fn connect_v11(_: Ptr, device: c_int, handle: Ptr, out: Out, _: Out) -> Code {
    // SAFETY: the same arguments.
    unsafe { connect(device, handle, out) }
}

unsafe extern "C" fn accept(listener: Ptr, out: Out) -> Code {
    // SAFETY: the host gives what `listen` made, and a place for the result.
    let (listener, out) = unsafe { (&mut *listener.cast::<Box<dyn Listener>>(), &mut *out) };
    *out = null_mut();
    answer(|| {
        *out = listener.accept()?.map_or(null_mut(), |receiver| End::Receiver(receiver).give());
        Ok(())
    })
}

unsafe extern "C" fn accept_v7(listener: Ptr, out: Out, _: Out) -> Code {
    // SAFETY: the same arguments.
    unsafe { accept(listener, out) }
}

unsafe extern "C" fn close_listen(listener: Ptr) -> Code {
    // SAFETY: the host gives what `listen` made.
    unsafe { release::<Box<dyn Listener>>(listener) }
}

/// # Safety
/// `object` is null or a boxed `T`, and this is its last use.
pub(crate) unsafe fn release<T>(object: Ptr) -> Code {
    answer(|| {
        if !object.is_null() {
            // SAFETY: the caller's promise.
            drop(unsafe { Box::from_raw(object.cast::<T>()) });
        }
        Ok(())
    })
}
