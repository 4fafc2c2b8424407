//! The host's side: a plugin's module, checked and turned back into the traits.

use std::sync::Arc;

use abi_stable::abi_stability::abi_checking::{
    AbiInstability, AbiInstabilityErrors, check_layout_compatibility,
};
use abi_stable::library::{AbiHeaderRef, RootModule};
use abi_stable::std_types::{ROption, RResult, RStr, RString};
use abi_stable::type_layout::TLFieldOrFunction;

use super::convert::{group, level_from};
use super::v1::{self, ModuleRef, Object};
use crate::export::contain;
use crate::{
    Buffer, Connection, Connector, Error, ErrorKind, Handle, Host, Listener, Memory, Net,
    Properties, Receiver, Region, Request, Result, Sender,
};

/// A module whose version and layout are ours.
#[derive(Clone, Copy)]
pub(crate) struct Module(ModuleRef);

impl Module {
    pub(crate) fn check(header: AbiHeaderRef) -> Result<Self> {
        checked(header).map(Self)
    }

    pub(crate) fn name(self) -> &'static str {
        self.0.name().as_str()
    }

    pub(crate) fn init(self, host: &Host) -> Result<Box<dyn Net>> {
        // SAFETY: `lend` makes what `init` takes.
        let started = take(unsafe { self.0.init()(lend(host)) })?;
        Ok(Box::new(Loaded {
            net: Arc::new(Remote { module: self.0, object: started.net, _net: None }),
            devices: started.devices.iter().map(Properties::from).collect(),
        }))
    }
}

/// The module behind `header`, if its version and layout are ours.
pub(super) fn checked<M: RootModule>(header: AbiHeaderRef) -> Result<M> {
    let refuse = |why: String| {
        let remedy = "rebuild it against a release of ferrule-net that has ABI version 1";
        Error::new(ErrorKind::InvalidUsage, format!("{why}; {remedy}"))
    };
    let header = header.upgrade().map_err(|_| {
        refuse("its module was not made by abi_stable 0.11 for this platform".into())
    })?;
    let (theirs, ours) = (header.version_strings(), M::VERSION_STRINGS);
    if theirs.version.split('.').next() != ours.version.split('.').next() {
        return Err(refuse(format!("it has ABI version {theirs}, and this host has {ours}")));
    }
    let layout = header.layout().ok_or_else(|| refuse("it records no type layout".into()))?;
    check_layout_compatibility(M::LAYOUT, layout).map_err(|errors| {
        refuse(format!("its layout differs from this host's: {}", first_difference(&errors)))
    })?;
    // SAFETY: the layout was checked just above.
    let module = unsafe { header.unchecked_layout() };
    module.map_err(|error| refuse(format!("its module failed to load: {error}")))
}

/// `host` as a module's `init` takes it.
pub(super) fn lend(host: &Host) -> v1::Host {
    let context = Object(Box::into_raw(Box::new(host.clone())).cast());
    v1::Host { context, log, setting, release }
}

/// Where two layouts part. abi_stable's own report runs to many pages.
fn first_difference(errors: &AbiInstabilityErrors) -> String {
    let Some(error) = errors.errors.iter().max_by_key(|error| error.stack_trace.len()) else {
        return "no detail is known".into();
    };
    let fields = error.stack_trace.iter().filter_map(|step| match &step.expected {
        TLFieldOrFunction::Field(field) => Some(field),
        TLFieldOrFunction::Function(_) => None,
    });
    let what = match (error.errs.first(), fields.clone().next_back()) {
        (Some(AbiInstability::UnexpectedField(field)), _) => {
            format!("`{}` stands for `{}`", field.found.name(), field.expected.name())
        }
        (_, Some(field)) => format!("the type `{}` differs", field.layout().name()),
        (_, None) => "the module differs".into(),
    };
    // The first field is the pointer to the module, and the second one of its functions.
    match fields.clone().nth(1) {
        Some(function) => format!("{what} in `{}`", function.name()),
        None => what,
    }
}

unsafe extern "C" fn log(context: Object, level: u32, line: RStr<'_>) {
    // SAFETY: `lend` made the context from a `Host`, and it has not been released.
    let host = unsafe { &*context.0.cast::<Host>() };
    let _ = contain(|| {
        host.log(level_from(level), line);
        Ok(())
    });
}

unsafe extern "C" fn setting(context: Object, name: RStr<'_>) -> ROption<RString> {
    // SAFETY: as in `log`.
    let host = unsafe { &*context.0.cast::<Host>() };
    contain(|| Ok(host.setting(&name))).unwrap_or_default().map(RString::from).into()
}

unsafe extern "C" fn release(context: Object) {
    // SAFETY: `lend` made the context from a box, and this is its last use.
    drop(unsafe { Box::from_raw(context.0.cast::<Host>()) });
}

#[inline]
pub(super) fn take<T>(result: RResult<T, v1::Error>) -> Result<T> {
    result.into_result().map_err(Error::from)
}

#[inline]
fn posted(result: RResult<ROption<u64>, v1::Error>) -> Result<Option<Request>> {
    Ok(take(result)?.into_option().map(Request))
}

/// An object in the plugin. It is handed out only as the trait that matches its kind, and it is
/// live until dropped, which is all that the module's functions ask beyond the traits' own terms.
struct Remote {
    module: ModuleRef,
    object: Object,
    /// The `Net` is closed last.
    _net: Option<Arc<Remote>>,
}

// SAFETY: every kind of object is `Send` by its trait.
unsafe impl Send for Remote {}
// SAFETY: only a `Net`, which is `Sync`, is called through a shared reference.
unsafe impl Sync for Remote {}

impl Remote {
    fn sibling(&self, object: Object) -> Box<Self> {
        Box::new(Self { module: self.module, object, _net: self._net.clone() })
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // SAFETY: this is the object's last use.
        unsafe { self.module.close()(self.object) }
    }
}

struct Loaded {
    net: Arc<Remote>,
    devices: Vec<Properties>,
}

impl Loaded {
    fn child(&self, object: Object) -> Box<Remote> {
        Box::new(Remote { module: self.net.module, object, _net: Some(self.net.clone()) })
    }
}

impl Net for Loaded {
    fn name(&self) -> &str {
        Module(self.net.module).name()
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)> {
        let mut handle = Handle::default();
        // SAFETY: see `Remote`.
        let listener = unsafe { self.net.module.listen()(self.net.object, device, &mut handle.0) };
        Ok((handle, self.child(take(listener)?)))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>> {
        // SAFETY: see `Remote`.
        let connector = unsafe { self.net.module.connect()(self.net.object, device, &handle.0) };
        Ok(self.child(take(connector)?))
    }
}

impl Listener for Remote {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        // SAFETY: see `Remote`.
        let receiver = take(unsafe { self.module.accept()(self.object) })?;
        Ok(receiver.into_option().map(|object| self.sibling(object) as _))
    }
}

impl Connector for Remote {
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>> {
        // SAFETY: see `Remote`.
        let sender = take(unsafe { self.module.poll()(self.object) })?;
        Ok(sender.into_option().map(|object| self.sibling(object) as _))
    }
}

impl Connection for Remote {
    unsafe fn register(&mut self, memory: Memory) -> Result<Region> {
        // SAFETY: see `Remote`.
        take(unsafe { self.module.register()(self.object, memory.into()) }).map(Region)
    }

    fn deregister(&mut self, region: Region) -> Result<()> {
        // SAFETY: see `Remote`.
        take(unsafe { self.module.deregister()(self.object, region.0) })
    }

    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        let mut size = [0];
        Ok(self.test_group(request, &mut size)?.then_some(size[0]))
    }
}

impl Sender for Remote {
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        // SAFETY: see `Remote`.
        posted(unsafe { self.module.isend()(self.object, &buffer.into()) })
    }
}

impl Receiver for Remote {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        // SAFETY: see `Remote`.
        posted(unsafe { self.module.irecv()(self.object, [buffer.into()][..].into()) })
    }

    unsafe fn iflush(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        // SAFETY: see `Remote`.
        posted(unsafe { self.module.iflush()(self.object, &buffer.into()) })
    }

    unsafe fn irecv_group(&mut self, buffers: &[Buffer]) -> Result<Option<Request>> {
        let converted = group::<_, v1::Buffer>(buffers)?;
        // SAFETY: see `Remote`.
        posted(unsafe { self.module.irecv()(self.object, converted[..buffers.len()].into()) })
    }

    #[inline]
    fn test_group(&mut self, request: Request, sizes: &mut [usize]) -> Result<bool> {
        // SAFETY: see `Remote`.
        take(unsafe { self.module.test()(self.object, request.0, sizes.into()) })
    }
}
