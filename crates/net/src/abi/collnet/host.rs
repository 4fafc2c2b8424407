//! The host's side: a CollNet's module, turned back into the traits.

use abi_stable::library::AbiHeaderRef;

use super::CollModuleRef;
use crate::abi::host::{checked, lend, take};
use crate::abi::v1::Object;
use crate::collnet::{Applicant, CollNet, Group, Reduction};
use crate::{Buffer, Connection, Handle, Host, Memory, Properties, Region, Request, Result};

pub(crate) fn init(header: AbiHeaderRef, host: &Host) -> Result<Box<dyn CollNet>> {
    let module: CollModuleRef = checked(header)?;
    // SAFETY: `lend` makes what `init` takes.
    let started = take(unsafe { module.init()(lend(host)) })?;
    let devices = started.devices.iter().map(Properties::from).collect();
    Ok(Box::new(Loaded { net: Remote { module, object: started.net }, devices }))
}

/// An object in the plugin. It is handed out only as the trait that matches its kind, and it is
/// live until dropped, which is all that the module's functions ask beyond the traits' own terms.
struct Remote {
    module: CollModuleRef,
    object: Object,
}

// SAFETY: every kind of object is `Send` by its trait.
unsafe impl Send for Remote {}

impl Drop for Remote {
    fn drop(&mut self) {
        // SAFETY: this is the object's last use.
        unsafe { self.module.close()(self.object) }
    }
}

struct Loaded {
    net: Remote,
    devices: Vec<Properties>,
}

// SAFETY: its object is a `CollNet`, which is `Sync`.
unsafe impl Sync for Loaded {}

impl CollNet for Loaded {
    fn name(&self) -> &str {
        self.net.module.name().as_str()
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn supports(&self, (data, op): Reduction) -> bool {
        // SAFETY: see `Remote`.
        unsafe { self.net.module.supports()(self.net.object, data as i32, op as i32) }
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Applicant>)> {
        let (module, mut handle) = (self.net.module, Handle::default());
        // SAFETY: see `Remote`.
        let object = take(unsafe { module.listen()(self.net.object, device, &mut handle.0) })?;
        Ok((handle, Box::new(Remote { module, object })))
    }
}

impl Applicant for Remote {
    fn join(self: Box<Self>, handles: &[Handle], member: usize) -> Result<Box<dyn Group>> {
        let handles: Vec<_> = handles.iter().map(|handle| handle.0).collect();
        // SAFETY: see `Remote`.
        take(unsafe { self.module.join()(self.object, handles[..].into(), member) })?;
        Ok(self)
    }
}

impl Connection for Remote {
    unsafe fn register(&mut self, memory: Memory) -> Result<Region> {
        // SAFETY: see `Remote`.
        take(unsafe { self.module.register()(self.object, memory.into()) }).map(Region)
    }

    fn deregister(&mut self, Region(region): Region) -> Result<()> {
        // SAFETY: see `Remote`.
        take(unsafe { self.module.deregister()(self.object, region) })
    }

    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        // SAFETY: see `Remote`.
        take(unsafe { self.module.test()(self.object, request.0) }).map(Into::into)
    }
}

impl Group for Remote {
    unsafe fn iallreduce(
        &mut self,
        send: Buffer,
        receive: Buffer,
        (data, op): Reduction,
    ) -> Result<Option<Request>> {
        let (post, data, op) = (self.module.iallreduce(), data as i32, op as i32);
        // SAFETY: see `Remote`.
        let request = take(unsafe { post(self.object, send.into(), receive.into(), data, op) })?;
        Ok(request.into_option().map(Request))
    }

    fn speed_mbps(&self) -> Option<u32> {
        // SAFETY: see `Remote`.
        unsafe { self.module.speed_mbps()(self.object) }.into()
    }
}
