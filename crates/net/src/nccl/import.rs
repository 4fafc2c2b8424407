//! A C plugin as a [`Net`].

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use super::accept::Accepting;
use super::comm::Comm;
use super::log;
use super::properties::{RawProperties, text};
use super::table::{self, Code, Config, Out, Ptr, SUCCESS, Table};
use crate::{
    Connector, Error, ErrorKind, Handle, Host, Listener, Net, Properties, Result, Sender, Token,
};

/// A started plugin, kept alive by everything that it gave out.
pub(super) struct Library {
    pub(super) table: Table,
    pub(super) version: u32,
    pub(super) name: String,
    context: Ptr,
    /// Plugins may keep the pointer to it that they are given.
    config: Box<Config>,
    process: u32,
    /// What is known of whether `accept` blocks.
    pub(super) accept_habit: AtomicU8,
}

// SAFETY: NCCL calls a plugin from many threads, so long as each comm has one at a time.
unsafe impl Send for Library {}
// SAFETY: likewise.
unsafe impl Sync for Library {}

/// Calls an entry of the table and checks its result. Arguments are the caller's concern, so this
/// is used within `unsafe`.
macro_rules! call {
    ($library:expr, $name:literal, $($entry:ident).+ ($($argument:expr),*)) => {
        $library.check($name, $library.table.$($entry).+.map(|entry| entry($($argument),*)))
    };
}
pub(super) use call;

impl Library {
    /// The outcome of calling `entry`: its result, or `None` if it is null.
    #[inline]
    pub(super) fn check(&self, entry: &str, code: Option<Code>) -> Result<()> {
        if code == Some(SUCCESS) { Ok(()) } else { Err(failure(&self.name, entry, code)) }
    }

    /// In a forked child, closing the parent's objects could tear down what the parent still uses.
    pub(super) fn may_close(&self) -> bool {
        self.process == std::process::id()
    }

    /// One attempt at connecting: the comm, or null for "call again".
    pub(super) fn connect(&self, device: c_int, handle: &mut RawHandle) -> Result<Ptr> {
        let (mut comm, mut offload) = (null_mut(), null_mut());
        let (handle, config) = (handle.as_ptr(), (&raw const *self.config).cast_mut());
        let (comm_out, offload): (Out, Out) = (&mut comm, &mut offload);
        // SAFETY: each version gets its own signature, a whole handle, and places for the results.
        unsafe {
            match self.version {
                6 => call!(self, "connect", connect.v6(device, handle, comm_out)),
                7..=9 => call!(self, "connect", connect.v7(device, handle, comm_out, offload)),
                10 => {
                    call!(self, "connect", connect.v10(device, config, handle, comm_out, offload))
                }
                _ => call!(
                    self,
                    "connect",
                    connect.v11(self.context, device, handle, comm_out, offload)
                ),
            }
        }?;
        Ok(comm)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if self.may_close() {
            // SAFETY: everything made in this context has been closed.
            let _ = unsafe { call!(self, "finalize", finalize(self.context)) };
        }
    }
}

#[cold]
pub(super) fn failure(plugin: &str, entry: &str, code: Option<Code>) -> Error {
    let Some(code) = code else {
        return Error::new(ErrorKind::Internal, format!("{plugin} has no {entry} in its table"));
    };
    let (kind, result) = table::describe(code);
    let cause = log::take_warning().map_or(String::new(), |warning| format!(": {warning}"));
    Error::new(kind, format!("{plugin}'s {entry} returned {result} ({code}){cause}"))
}

/// A handle as plugins want it: aligned for the struct that they cast it to, and staying in place,
/// because some keep a connection's state in it between calls.
#[derive(Clone)]
#[repr(C, align(16))]
pub(super) struct RawHandle(pub(super) Handle);

impl RawHandle {
    pub(super) fn as_ptr(&mut self) -> Ptr {
        (&raw mut *self).cast()
    }
}

unsafe extern "C" fn no_profiler(_: Out, _: c_int, _: Ptr, _: i64, _: Ptr) -> Code {
    SUCCESS
}

/// Starts the plugin.
///
/// # Safety
/// `exported` points to a table of that version, in a library that stays loaded.
pub(crate) unsafe fn init(
    exported: *const Table,
    version: u32,
    host: &Host,
) -> Result<Box<dyn Net>> {
    // SAFETY: the caller's promise.
    let read = || unsafe { Table::read(exported, version) };
    // SAFETY: a table's name is a C string.
    let name = |table: &Table| unsafe { text(table.name) }.unwrap_or(c"unnamed").to_string_lossy();

    let (table, logger, profiler) = (read(), Some(log::logger(host)), Some(no_profiler as _));
    let (mut context, mut config) = (null_mut(), Box::new(Config { traffic_class: -1 }));
    let id = u128::from_le_bytes(Token::random()?.0) as u64;
    log::take_warning();
    // SAFETY: each version gets its own signature.
    let code = unsafe {
        match version {
            ..=9 => table.init.v6.map(|init| init(logger)),
            10 => table.init.v10.map(|init| init(logger, profiler)),
            _ => table.init.v11.map(|init| init(&mut context, id, &mut *config, logger, profiler)),
        }
    };
    if code != Some(SUCCESS) {
        return Err(failure(&name(&table), "init", code));
    }

    // Some plugins fill in their table, and their name, during `init`.
    let table = read();
    let library = Arc::new(Library {
        name: name(&table).into(),
        table,
        version,
        context,
        config,
        process: std::process::id(),
        accept_habit: AtomicU8::default(),
    });
    let mut count = 0;
    // SAFETY: `count` is a place for the result.
    unsafe { call!(library, "devices", devices(&mut count)) }?;
    let devices = (0..count).map(|index| device(&library, index)).collect::<Result<_>>()?;
    Ok(Box::new(Imported { library, devices }))
}

fn device(library: &Library, index: c_int) -> Result<Properties> {
    let mut room = [0_u64; 64];
    let room: Ptr = room.as_mut_ptr().cast();
    // SAFETY: `room` is larger than any version's properties, whose strings the plugin keeps alive.
    let (raw, mut device) = unsafe {
        call!(library, "getProperties", get_properties(index, room))?;
        let raw = RawProperties::read(room, library.version);
        (raw, raw.interpret(index, library.version))
    };
    if raw.net_device_type != 0 {
        let message = format!(
            "{} needs device offload (netDeviceType {} on {}), which Ferrule does not support",
            library.name, raw.net_device_type, device.name
        );
        return Err(Error::new(ErrorKind::InvalidUsage, message));
    }
    device.dmabuf &= library.table.reg_mr_dmabuf.is_some();
    Ok(device)
}

struct Imported {
    library: Arc<Library>,
    devices: Vec<Properties>,
}

/// One device of a plugin, and the limits that its connections keep to.
#[derive(Clone)]
pub(super) struct Device {
    pub(super) library: Arc<Library>,
    pub(super) index: c_int,
    pub(super) max_requests: usize,
    pub(super) max_group: usize,
    pub(super) max_message: usize,
}

impl Imported {
    fn device(&self, index: usize) -> Result<Device> {
        let Some(&Properties { max_requests, max_group, max_message, .. }) =
            self.devices.get(index)
        else {
            let message = format!("no device {index}: {} has {}", self.name(), self.devices.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        };
        let (library, index) = (self.library.clone(), index as c_int);
        Ok(Device { library, index, max_requests, max_group, max_message })
    }
}

impl Net for Imported {
    fn name(&self) -> &str {
        &self.library.name
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)> {
        let (device, library) = (self.device(device)?, &*self.library);
        let (mut handle, mut comm) = (Box::new(RawHandle(Handle::default())), null_mut());
        let (index, raw) = (device.index, handle.as_ptr());
        // SAFETY: each version gets its own signature, a whole handle, and a place for the result.
        unsafe {
            match library.version {
                ..=10 => call!(library, "listen", listen.v6(index, raw, &mut comm)),
                _ => call!(library, "listen", listen.v11(library.context, index, raw, &mut comm)),
            }
        }?;
        Ok((handle.0, Box::new(Accepting::new(device, comm, handle))))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>> {
        Ok(Box::new(Connecting { device: self.device(device)?, handle: RawHandle(*handle) }))
    }
}

struct Connecting {
    device: Device,
    handle: RawHandle,
}

impl Connector for Connecting {
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>> {
        let comm = self.device.library.connect(self.device.index, &mut self.handle)?;
        Ok(Comm::sender(&self.device, comm).map(|comm| Box::new(comm) as _))
    }
}
