//! A C plugin as a [`CollNet`].

use std::ffi::c_int;
use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};
use std::sync::Arc;

use super::Table;
use crate::collnet::{Applicant, CollNet, Group, Reduction};
use crate::nccl::import::{RawHandle, call, failure};
use crate::nccl::log;
use crate::nccl::properties::{RawProperties, text};
use crate::nccl::table::{Code, PTR_CUDA, PTR_HOST, Ptr, SUCCESS};
use crate::{
    Buffer, Connection, Error, ErrorKind, Handle, Host, Memory, MemoryKind, Properties, Region,
    Request, Result, Token,
};

/// A started plugin, kept alive by everything that it gave out.
struct Library {
    table: Table,
    version: u32,
    name: String,
    context: Ptr,
    process: u32,
}

// SAFETY: NCCL calls a plugin from many threads, so long as each comm has one at a time.
unsafe impl Send for Library {}
// SAFETY: likewise.
unsafe impl Sync for Library {}

impl Library {
    fn check(&self, entry: &str, code: Option<Code>) -> Result<()> {
        if code == Some(SUCCESS) { Ok(()) } else { Err(failure(&self.name, entry, code)) }
    }

    /// Calls a closing entry, unless this is a forked child and the object is its parent's.
    ///
    /// # Safety
    /// This is the last use of an object that `entry` takes.
    unsafe fn close(&self, entry: Option<unsafe extern "C" fn(Ptr) -> Code>, object: Ptr) {
        if let Some(entry) = entry.filter(|_| self.process == std::process::id()) {
            // SAFETY: the caller's promise.
            unsafe { entry(object) };
        }
    }

    fn device(&self, index: c_int) -> Result<Properties> {
        let mut room = [0_u64; 64];
        let room: Ptr = room.as_mut_ptr().cast();
        // SAFETY: `room` is larger than any version's properties, whose strings the plugin keeps.
        unsafe {
            call!(self, "getProperties", get_properties(index, room))?;
            let raw = RawProperties::read(room, self.version);
            Ok(raw.for_collectives().interpret(index, self.version))
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: everything made in this context has been closed.
        unsafe { self.close(self.table.finalize, self.context) }
    }
}

/// Starts the plugin.
///
/// # Safety
/// `exported` points to a table of that version, in a library that stays loaded.
pub(crate) unsafe fn init(
    exported: *const u8,
    version: u32,
    host: &Host,
) -> Result<Box<dyn CollNet>> {
    // SAFETY: the caller's promise.
    let read = || unsafe { Table::read(exported, version) };
    // SAFETY: a table's name is a C string.
    let name = |table: &Table| unsafe { text(table.name) }.unwrap_or(c"unnamed").to_string_lossy();

    let (table, logger, mut context) = (read(), Some(log::logger(host)), null_mut());
    let id = u128::from_le_bytes(Token::random()?.0) as u64;
    // SAFETY: each version gets its own signature.
    let code = unsafe {
        match version {
            ..=10 => table.init.v6.map(|init| init(logger)),
            _ => table.init.v11.map(|init| init(&mut context, id, logger)),
        }
    };
    if code != Some(SUCCESS) {
        return Err(failure(&name(&table), "init", code));
    }
    // A plugin may fill its table in during `init`.
    let (table, process, mut count) = (read(), std::process::id(), 0);
    let library = Arc::new(Library { name: name(&table).into(), table, version, context, process });
    // SAFETY: `count` is a place for the result.
    unsafe { call!(library, "devices", devices(&mut count)) }?;
    let devices = (0..count).map(|index| library.device(index)).collect::<Result<_>>()?;
    Ok(Box::new(Imported { library, devices }))
}

struct Imported {
    library: Arc<Library>,
    devices: Vec<Properties>,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

impl CollNet for Imported {
    fn name(&self) -> &str {
        &self.library.name
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn supports(&self, (data, op): Reduction) -> bool {
        let (library, data, op, mut answer) = (&self.library, data as c_int, op as c_int, 0);
        // SAFETY: `answer` is a place for the result.
        let asked =
            unsafe { call!(library, "reduceSupport", reduce_support(data, op, &mut answer)) };
        asked.is_ok() && answer != 0
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Applicant>)> {
        let Some(&Properties { max_requests, max_message, .. }) = self.devices.get(device) else {
            let (name, count) = (self.name(), self.devices.len());
            return Err(invalid(format!("no device {device}: {name} has {count}")));
        };
        let (library, index) = (self.library.clone(), device as c_int);
        let (mut handle, mut comm) = (Box::new(RawHandle(Handle::default())), null_mut());
        let raw = handle.as_ptr();
        // SAFETY: each version gets its own signature, a whole handle, and a place for the result.
        unsafe {
            match library.version {
                ..=10 => call!(library, "listen", listen.v6(index, raw, &mut comm)),
                _ => call!(library, "listen", listen.v11(library.context, index, raw, &mut comm)),
            }
        }?;
        let bytes = handle.0;
        Ok((
            bytes,
            Box::new(Listening { library, comm, _handle: handle, max_requests, max_message }),
        ))
    }
}

struct Listening {
    library: Arc<Library>,
    comm: Ptr,
    /// Plugins may keep the pointer to it.
    _handle: Box<RawHandle>,
    max_requests: usize,
    max_message: usize,
}

// SAFETY: a comm may move between threads.
unsafe impl Send for Listening {}

impl Drop for Listening {
    fn drop(&mut self) {
        // SAFETY: this is the comm's last use.
        unsafe { self.library.close(self.library.table.close_listen, self.comm) }
    }
}

impl Applicant for Listening {
    fn join(self: Box<Self>, handles: &[Handle], member: usize) -> Result<Box<dyn Group>> {
        let mut handles: Vec<_> = handles.iter().copied().map(RawHandle).collect();
        let mut pointers: Vec<_> = handles.iter_mut().map(RawHandle::as_ptr).collect();
        let (all, count, member) = (pointers.as_mut_ptr(), handles.len() as c_int, member as c_int);
        let (library, mut comm) = (self.library.clone(), null_mut());
        // SAFETY: there are `count` whole handles, and a place for the result.
        unsafe { call!(library, "connect", connect(all, count, member, self.comm, &mut comm)) }?;
        if comm.is_null() {
            let message = format!("{}'s connect succeeded but gave no comm", library.name);
            return Err(Error::new(ErrorKind::Internal, message));
        }
        let (room, max_message) = (self.max_requests, self.max_message);
        Ok(Box::new(Comm { library, comm, room, max_message, _handles: handles }))
    }
}

/// A [`Request`] and a [`Region`] are the plugin's own pointers.
struct Comm {
    library: Arc<Library>,
    comm: Ptr,
    /// Requests that may yet be posted. Some plugins fail rather than refuse one too many.
    room: usize,
    max_message: usize,
    _handles: Vec<RawHandle>,
}

// SAFETY: a comm may move between threads.
unsafe impl Send for Comm {}

impl Drop for Comm {
    fn drop(&mut self) {
        // SAFETY: this is the comm's last use.
        unsafe { self.library.close(self.library.table.close_coll, self.comm) }
    }
}

impl Connection for Comm {
    unsafe fn register(&mut self, Memory { ptr, len, kind }: Memory) -> Result<Region> {
        let (library, comm, data, mut handle) = (&self.library, self.comm, ptr.cast(), null_mut());
        let place = if kind == MemoryKind::Host { PTR_HOST } else { PTR_CUDA };
        // SAFETY: each version gets its own signature, and the caller vouches for the memory.
        unsafe {
            match (library.version, len.try_into()) {
                (8.., _) => call!(library, "regMr", reg_mr.v8(comm, data, len, place, &mut handle)),
                (_, Ok(len)) => {
                    call!(library, "regMr", reg_mr.v6(comm, data, len, place, &mut handle))
                }
                _ => Err(invalid(format!("{} cannot register {len} bytes", library.name))),
            }
        }?;
        Ok(Region(handle.expose_provenance() as u64))
    }

    fn deregister(&mut self, region: Region) -> Result<()> {
        if self.library.process != std::process::id() {
            return Ok(());
        }
        // SAFETY: the region is a handle that this comm gave out.
        unsafe { call!(self.library, "deregMr", dereg_mr(self.comm, pointer(region.0 as usize))) }
    }

    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        let (request, mut done, mut size) = (pointer(request.0 as usize), 0, 0);
        // SAFETY: the request is in flight, and there are places for the results.
        unsafe { call!(self.library, "test", test(request, &mut done, &mut size)) }?;
        self.room += usize::from(done != 0);
        Ok((done != 0).then_some(size.max(0) as usize))
    }
}

impl Group for Comm {
    unsafe fn iallreduce(
        &mut self,
        send: Buffer,
        receive: Buffer,
        (data, op): Reduction,
    ) -> Result<Option<Request>> {
        let (library, comm) = (&self.library, self.comm);
        if send.len > self.max_message {
            let (name, most) = (&library.name, self.max_message);
            return Err(invalid(format!("{name} reduces at most {most} bytes, not {}", send.len)));
        }
        if self.room == 0 {
            return Ok(None);
        }
        let (from, to, n) = (send.ptr.cast(), receive.ptr.cast(), send.len / data.size());
        let [out, back] = [send, receive].map(|buffer| pointer(buffer.region.0 as usize));
        let (data, op, mut request) = (data as c_int, op as c_int, null_mut());
        let place = &raw mut request;
        // SAFETY: each version gets its own signature, and the caller vouches for the memory.
        let code = unsafe {
            let entry = &library.table.iallreduce;
            match library.version {
                ..=8 => entry.v6.map(|f| f(comm, from, to, n as c_int, data, op, out, back, place)),
                _ => entry.v9.map(|f| f(comm, from, to, n, data, op, out, back, place)),
            }
        };
        library.check("iallreduce", code)?;
        self.room -= usize::from(!request.is_null());
        Ok((!request.is_null()).then(|| Request(request.expose_provenance() as u64)))
    }
}
