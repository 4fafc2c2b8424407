//! The plugin's side: the module's functions, written over the traits.
//!
//! Each trusts the host to pass a live object that this module gave out, and to use it from one
//! thread at a time unless it is the `Net`.

use abi_stable::library::{CheckTypeLayout, LibHeader, RootModuleResult};
use abi_stable::prefix_type::PrefixTypeTrait;
use abi_stable::std_types::{ROption, RResult, RSlice, RSliceMut};

use super::convert::{group, level_number};
use super::v1::{self, Object};
use crate::export::contain;
use crate::{
    Buffer, Connection, Connector, Error, ErrorKind, Handle, Host, Level, Listener, Net, Plugin,
    Receiver, Region, Request, Result, Sender,
};

/// The header that a library exports for `P`.
pub const fn header<P: Plugin>() -> LibHeader {
    // SAFETY: `construct` returns a `ModuleRef`, the type named here.
    unsafe { LibHeader::from_constructor::<v1::ModuleRef>(construct::<P>, CheckTypeLayout::Yes) }
}

extern "C" fn construct<P: Plugin>() -> RootModuleResult {
    abi_stable::library::__call_root_module_loader(|| {
        let module = v1::Module {
            name: P::NAME.to_str().unwrap_or("unnamed").into(),
            init: init::<P>,
            listen,
            connect,
            accept,
            poll,
            register,
            deregister,
            isend,
            irecv,
            iflush,
            test,
            close,
        };
        module.leak_into_prefix()
    })
}

/// What an [`Object`] points to.
enum Owned {
    Net(Box<dyn Net>),
    Listener(Box<dyn Listener>),
    Connector(Box<dyn Connector>),
    Sender(Box<dyn Sender>),
    Receiver(Box<dyn Receiver>),
}

impl Owned {
    fn give(self) -> Object {
        Object(Box::into_raw(Box::new(self)).cast())
    }

    fn connection(&mut self) -> Result<&mut dyn Connection> {
        match self {
            Self::Sender(sender) => Ok(&mut **sender),
            Self::Receiver(receiver) => Ok(&mut **receiver),
            _ => Err(wrong_object()),
        }
    }
}

pub(super) fn wrong_object() -> Error {
    Error::new(ErrorKind::InvalidArgument, "the host passed the wrong kind of object")
}

#[inline]
pub(super) fn answer<T>(call: impl FnOnce() -> Result<T>) -> RResult<T, v1::Error> {
    contain(call).map_err(v1::Error::from).into()
}

impl Object {
    /// Runs `call` on an object that only this thread is using.
    #[inline]
    fn with<T>(self, call: impl FnOnce(&mut Owned) -> Result<T>) -> RResult<T, v1::Error> {
        // SAFETY: see the top of this file.
        answer(|| call(unsafe { &mut *self.0.cast::<Owned>() }))
    }

    fn with_net<T>(self, call: impl FnOnce(&dyn Net) -> Result<T>) -> RResult<T, v1::Error> {
        // SAFETY: see the top of this file.
        answer(|| match unsafe { &*self.0.cast::<Owned>() } {
            Owned::Net(net) => call(&**net),
            _ => Err(wrong_object()),
        })
    }
}

/// The host's services, given back when the last clone of the [`Host`] is dropped.
struct Lent(v1::Host);

// SAFETY: the context is a `Host`, which is `Send`.
unsafe impl Send for Lent {}
// SAFETY: the context is a `Host`, which is `Sync`.
unsafe impl Sync for Lent {}

impl Lent {
    fn log(&self, level: Level, line: &str) {
        // SAFETY: the context lives until `release`.
        unsafe { (self.0.log)(self.0.context, level_number(level), line.into()) }
    }

    fn setting(&self, name: &str) -> Option<String> {
        // SAFETY: the context lives until `release`.
        let value = unsafe { (self.0.setting)(self.0.context, name.into()) };
        value.into_option().map(String::from)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: this is the context's last use.
        unsafe { (self.0.release)(self.0.context) }
    }
}

pub(super) fn borrow(host: v1::Host) -> Host {
    let logger = std::sync::Arc::new(Lent(host));
    let settings = logger.clone();
    Host::new(move |level, line| logger.log(level, line), move |name| settings.setting(name))
}

unsafe extern "C" fn init<P: Plugin>(host: v1::Host) -> RResult<v1::Started, v1::Error> {
    answer(|| {
        let net = P::init(borrow(host))?;
        let devices = net.devices().iter().map(v1::Properties::from).collect();
        Ok(v1::Started { net: Owned::Net(Box::new(net)).give(), devices })
    })
}

unsafe extern "C" fn listen(
    net: Object,
    device: usize,
    handle: &mut [u8; 128],
) -> RResult<Object, v1::Error> {
    net.with_net(|net| {
        let (Handle(bytes), listener) = net.listen(device)?;
        *handle = bytes;
        Ok(Owned::Listener(listener).give())
    })
}

unsafe extern "C" fn connect(
    net: Object,
    device: usize,
    handle: &[u8; 128],
) -> RResult<Object, v1::Error> {
    net.with_net(|net| Ok(Owned::Connector(net.connect(device, &Handle(*handle))?).give()))
}

unsafe extern "C" fn accept(listener: Object) -> RResult<ROption<Object>, v1::Error> {
    listener.with(|owned| {
        let Owned::Listener(listener) = owned else { return Err(wrong_object()) };
        Ok(listener.accept()?.map(|receiver| Owned::Receiver(receiver).give()).into())
    })
}

unsafe extern "C" fn poll(connector: Object) -> RResult<ROption<Object>, v1::Error> {
    connector.with(|owned| {
        let Owned::Connector(connector) = owned else { return Err(wrong_object()) };
        Ok(connector.poll()?.map(|sender| Owned::Sender(sender).give()).into())
    })
}

unsafe extern "C" fn register(end: Object, memory: v1::Memory) -> RResult<u64, v1::Error> {
    // SAFETY: the host makes the promise that `register` asks for.
    end.with(|owned| Ok(unsafe { owned.connection()?.register(memory.try_into()?) }?.0))
}

unsafe extern "C" fn deregister(end: Object, region: u64) -> RResult<(), v1::Error> {
    end.with(|owned| owned.connection()?.deregister(Region(region)))
}

fn posted(request: Option<Request>) -> ROption<u64> {
    request.map(|request| request.0).into()
}

unsafe extern "C" fn isend(end: Object, buffer: &v1::Buffer) -> RResult<ROption<u64>, v1::Error> {
    end.with(|owned| {
        let Owned::Sender(sender) = owned else { return Err(wrong_object()) };
        // SAFETY: the host makes the promise that `isend` asks for.
        unsafe { sender.isend((*buffer).into()) }.map(posted)
    })
}

unsafe extern "C" fn irecv(
    end: Object,
    buffers: RSlice<'_, v1::Buffer>,
) -> RResult<ROption<u64>, v1::Error> {
    end.with(|owned| {
        let Owned::Receiver(receiver) = owned else { return Err(wrong_object()) };
        let request = match *buffers.as_slice() {
            // SAFETY: the host makes the promise that `irecv` asks for.
            [buffer] => unsafe { receiver.irecv(buffer.into()) },
            // SAFETY: likewise.
            _ => unsafe { receiver.irecv_group(&group::<_, Buffer>(&buffers)?[..buffers.len()]) },
        };
        request.map(posted)
    })
}

unsafe extern "C" fn iflush(end: Object, buffer: &v1::Buffer) -> RResult<ROption<u64>, v1::Error> {
    end.with(|owned| {
        let Owned::Receiver(receiver) = owned else { return Err(wrong_object()) };
        // SAFETY: the host makes the promise that `iflush` asks for.
        unsafe { receiver.iflush((*buffer).into()) }.map(posted)
    })
}

unsafe extern "C" fn test(
    end: Object,
    request: u64,
    sizes: RSliceMut<'_, usize>,
) -> RResult<bool, v1::Error> {
    end.with(|owned| match (owned, sizes.into_mut_slice()) {
        (owned, [size]) => {
            Ok(owned.connection()?.test(Request(request))?.map(|bytes| *size = bytes).is_some())
        }
        (Owned::Receiver(receiver), sizes) => receiver.test_group(Request(request), sizes),
        _ => Err(wrong_object()),
    })
}

unsafe extern "C" fn close(object: Object) {
    // The panic hook has reported a panic here, and closing has no way to fail.
    let _ = contain(|| {
        // SAFETY: the object came from `give`, and this is its last use.
        drop(unsafe { Box::from_raw(object.0.cast::<Owned>()) });
        Ok(())
    });
}
