//! The plugin's side: the module's functions, written over the traits.
//!
//! Each trusts the host to pass a live object of the right kind that this module gave out, and to
//! use it from one thread at a time unless it is the `CollNet`.

use std::sync::Arc;

use abi_stable::library::{CheckTypeLayout, LibHeader, RootModuleResult};
use abi_stable::prefix_type::PrefixTypeTrait;
use abi_stable::std_types::{ROption, RResult, RSlice};

use super::{CollModule, CollModuleRef};
use crate::abi::plugin::{answer, borrow, wrong_object};
use crate::abi::v1::{self, Object};
use crate::collnet::{Applicant, CollNet, Group, Plugin, reduction};
use crate::export::contain;
use crate::{Handle, Region, Request, Result};

/// The header that a library exports for `P`.
pub const fn header<P: Plugin>() -> LibHeader {
    // SAFETY: `construct` returns a `CollModuleRef`, the type named here.
    unsafe { LibHeader::from_constructor::<CollModuleRef>(construct::<P>, CheckTypeLayout::Yes) }
}

extern "C" fn construct<P: Plugin>() -> RootModuleResult {
    abi_stable::library::__call_root_module_loader(|| {
        let module = CollModule {
            name: P::NAME.to_str().unwrap_or("unnamed").into(),
            init: init::<P>,
            supports,
            listen,
            join,
            speed_mbps,
            register,
            deregister,
            iallreduce,
            test,
            close,
        };
        module.leak_into_prefix()
    })
}

/// What an [`Object`] points to: the network, or one of its members.
struct Owned {
    applicant: Option<Box<dyn Applicant>>,
    group: Option<Box<dyn Group>>,
    /// Last, so that it is closed after all that it gave out.
    net: Arc<dyn CollNet>,
}

fn give(net: Arc<dyn CollNet>, applicant: Option<Box<dyn Applicant>>) -> Object {
    Object(Box::into_raw(Box::new(Owned { applicant, group: None, net })).cast())
}

fn net<'a>(object: Object) -> &'a Arc<dyn CollNet> {
    // SAFETY: see the top of this file.
    unsafe { &(*object.0.cast::<Owned>()).net }
}

fn member<'a>(object: Object) -> &'a mut Owned {
    // SAFETY: see the top of this file.
    unsafe { &mut *object.0.cast::<Owned>() }
}

fn group<'a>(object: Object) -> Result<&'a mut Box<dyn Group>> {
    member(object).group.as_mut().ok_or_else(wrong_object)
}

unsafe extern "C" fn init<P: Plugin>(host: v1::Host) -> RResult<v1::Started, v1::Error> {
    answer(|| {
        let net = P::init(borrow(host))?;
        let devices = net.devices().iter().map(v1::Properties::from).collect();
        Ok(v1::Started { devices, net: give(Arc::new(net), None) })
    })
}

unsafe extern "C" fn supports(object: Object, data: i32, op: i32) -> bool {
    contain(|| Ok(net(object).supports(reduction(data, op)?))).unwrap_or(false)
}

unsafe extern "C" fn listen(
    object: Object,
    device: usize,
    handle: &mut [u8; 128],
) -> RResult<Object, v1::Error> {
    answer(|| {
        let applicant;
        (Handle(*handle), applicant) = net(object).listen(device)?;
        Ok(give(net(object).clone(), Some(applicant)))
    })
}

unsafe extern "C" fn join(
    object: Object,
    handles: RSlice<'_, [u8; 128]>,
    number: usize,
) -> RResult<(), v1::Error> {
    answer(|| {
        let (member, handles) =
            (member(object), Vec::from_iter(handles.iter().copied().map(Handle)));
        let applicant = member.applicant.take().ok_or_else(wrong_object)?;
        member.group = Some(applicant.join(&handles, number)?);
        Ok(())
    })
}

unsafe extern "C" fn speed_mbps(object: Object) -> ROption<u32> {
    contain(|| Ok(group(object)?.speed_mbps())).unwrap_or_default().into()
}

unsafe extern "C" fn register(object: Object, memory: v1::Memory) -> RResult<u64, v1::Error> {
    // SAFETY: the host makes the promise that `register` asks for.
    answer(|| Ok(unsafe { group(object)?.register(memory.try_into()?) }?.0))
}

unsafe extern "C" fn deregister(object: Object, region: u64) -> RResult<(), v1::Error> {
    answer(|| group(object)?.deregister(Region(region)))
}

unsafe extern "C" fn iallreduce(
    object: Object,
    send: v1::Buffer,
    receive: v1::Buffer,
    data: i32,
    op: i32,
) -> RResult<ROption<u64>, v1::Error> {
    answer(|| {
        let (group, reduction) = (group(object)?, reduction(data, op)?);
        // SAFETY: the host makes the promise that `iallreduce` asks for.
        let request = unsafe { group.iallreduce(send.into(), receive.into(), reduction) }?;
        Ok(request.map(|request| request.0).into())
    })
}

unsafe extern "C" fn test(object: Object, request: u64) -> RResult<ROption<usize>, v1::Error> {
    answer(|| Ok(group(object)?.test(Request(request))?.into()))
}

unsafe extern "C" fn close(object: Object) {
    // SAFETY: the object came from `give`, and this is its last use.
    unsafe { crate::nccl::export::release::<Owned>(object.0.cast()) };
}
