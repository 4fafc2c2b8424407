//! Networks that reduce. Each member of a [`Group`] sends its data once, and gets the reduction of
//! all members' back.
//!
//! A vendor implements [`Plugin`] and exports it with [`export_collnet!`](crate::export_collnet).
//! A host gets a [`CollNet`] from [`select`] or [`load`].

mod select;

pub use ferrule_base::{DataType, OpKind};
pub use select::{Abi, load, select};

use crate::{Buffer, Connection, Handle, Host, Properties, Request, Result};

/// An operator on a type. The operator is a sum, a product, a maximum or a minimum.
pub type Reduction = (DataType, OpKind);

/// A back end that can be started by a host.
pub trait Plugin: CollNet + Sized + 'static {
    /// Its name in logs. [`CollNet::name`] returns the same.
    const NAME: &'static std::ffi::CStr;

    /// Finds the devices. It may be called again in the same process, and in a forked child.
    fn init(host: Host) -> Result<Self>;
}

/// A started back end. What its methods return may outlive it.
pub trait CollNet: Send + Sync {
    /// Its name in logs.
    fn name(&self) -> &str;

    /// The devices. An index into this list is a `device` below.
    fn devices(&self) -> &[Properties];

    /// Whether its groups can do `reduction`.
    fn supports(&self, reduction: Reduction) -> bool;

    /// Prepares to be a member of one group. The host ships the handle to all the others.
    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Applicant>)>;
}

/// A member of a group that has not been formed yet.
pub trait Applicant: Send {
    /// Joins as number `member` of the group whose members have `handles`, which are in the same
    /// order for all. This alone may block, until the others call it too; so a host calls it on a
    /// thread apart, and joins its groups in the same order everywhere.
    fn join(self: Box<Self>, handles: &[Handle], member: usize) -> Result<Box<dyn Group>>;
}

/// One member's end of a group. All members post the same requests in the same order.
pub trait Group: Connection {
    /// Posts a reduction of all members' `send` into each one's `receive`, which is as long and
    /// not empty. All get the same bits. `None` means "not now": test older requests and try again.
    ///
    /// Members that are in the same call give `send` the same [`tag`](Buffer::tag). A
    /// [server](Self::speed_mbps) must compare the tags, and fail with
    /// [`InvalidUsage`](crate::ErrorKind::InvalidUsage) if they differ. A switch need not: the host
    /// has it add up the members' calls.
    ///
    /// # Safety
    /// Both buffers lie within their regions. Until the request is done or the group is dropped,
    /// `send` stays unchanged, and `receive` writable and otherwise unused.
    unsafe fn iallreduce(
        &mut self,
        send: Buffer,
        receive: Buffer,
        reduction: Reduction,
    ) -> Result<Option<Request>>;

    /// The Mb/s that the network can reduce for each member, over all its groups, if it is a
    /// server with a limit of its own. A switch has none besides the device's speed.
    fn speed_mbps(&self) -> Option<u32> {
        None
    }
}

/// The reduction with NCCL's numbers for its type and operator, which both ABIs use.
pub(crate) fn reduction(data: i32, op: i32) -> Result<Reduction> {
    let known = DataType::from_number(data as usize).zip(OpKind::from_number(op as usize));
    known.filter(|(_, op)| op.combining() == *op).ok_or_else(|| {
        let message = format!("a CollNet has no operator {op} on type {data}");
        crate::Error::new(crate::ErrorKind::InvalidArgument, message)
    })
}

/// Exports a [`collnet::Plugin`](Plugin) from a `cdylib`, under Ferrule's ABI and as NCCL's
/// `ncclCollNetPlugin_v6` to `_v12`. NVIDIA's NCCL looks for those only in a library that also has
/// a network, from [`export_plugin!`](crate::export_plugin).
#[macro_export]
macro_rules! export_collnet {
    (@nccl $plugin:ty, $gathers:literal: $($version:literal)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("ncclCollNetPlugin_v", $version))]
            static TABLE: $crate::__export::CollTable<$gathers> =
                $crate::__export::coll_table::<$plugin, $version, $gathers>();
        };
    )*};
    ($plugin:ty) => {
        const _: () = {
            #[unsafe(export_name = "ferruleCollNetPlugin_v1")]
            static MODULE: $crate::__export::LibHeader = $crate::__export::coll_header::<$plugin>();
        };
        $crate::export_collnet!(@nccl $plugin, 0: 6 7);
        $crate::export_collnet!(@nccl $plugin, 2: 8 9 10 11 12);
    };
}
