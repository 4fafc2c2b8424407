//! Legacy IPC: a handle names a descriptor of the exporting process.

use super::pointers::Out;
use crate::driver::Call;
use crate::error::{Code, Result, bail, ensure};
use crate::memory::{Kind, Physical};
use std::os::fd::AsRawFd;

const MAGIC: u64 = u64::from_le_bytes(*b"cuda-sim");
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// `CUipcMemHandle`
#[repr(C)]
pub(super) struct IpcHandle([[u8; 8]; 8]);

/// The handle is of the whole allocation, wherever in it the address is.
pub(super) fn export(call: &mut Call, handle: Out<IpcHandle>, address: u64) -> Result {
    call.current()?;
    let Some(Kind::Allocated(memory)) = call.system.memory.find(address).map(|r| &r.kind) else {
        bail!(INVALID_VALUE, "{address:#x} is not from cuMemAlloc");
    };
    let (process, descriptor) = (std::process::id().into(), memory.file.as_raw_fd() as u64);
    let words = [MAGIC, process, descriptor, memory.inode, 0, 0, 0, 0];
    handle.set(IpcHandle(words.map(u64::to_le_bytes)))
}

pub(super) fn open(call: &mut Call, address: Out<u64>, handle: IpcHandle, flags: u32) -> Result {
    let owner = call.current_when_idle()?;
    let [magic, process, descriptor, wanted, ..] = handle.0.map(u64::from_le_bytes);
    ensure!(magic == MAGIC, INVALID_HANDLE, "this is not an IPC handle");
    let is_foreign = process != u64::from(std::process::id());
    ensure!(is_foreign, INVALID_CONTEXT, "a legacy IPC handle works only in another process");
    let memory = Physical::import(&process.to_string(), descriptor as i32).ok();
    let memory = memory.filter(|memory| memory.inode == wanted);
    let gone = || Code::INVALID_HANDLE.because("the memory was freed, or its process has ended");
    let memory = memory.ok_or_else(gone)?;
    if memory.gpu != owner.gpu {
        let is_possible = call.machine.can_access_peer(owner.gpu, memory.gpu);
        ensure!(
            is_possible,
            PEER_ACCESS_UNSUPPORTED,
            "device {} cannot reach the memory",
            owner.device
        );
        let is_asked = flags & LAZY_ENABLE_PEER_ACCESS != 0;
        ensure!(
            is_asked,
            INVALID_VALUE,
            "a peer's memory needs CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS"
        );
    }
    for region in call.system.memory.regions.values_mut() {
        if let Kind::Opened(known, times) = &mut region.kind
            && region.owner == Some(owner)
            && known.inode == wanted
        {
            return address.set(region.start).map(|()| *times += 1);
        }
    }
    memory.mark_open()?;
    address.set(call.system.memory.place(memory.mapping.bytes, Kind::Opened(memory, 1), owner)?)
}

pub(super) fn close(call: &mut Call, address: u64) -> Result {
    if let Some(region) = call.system.memory.regions.get_mut(&address)
        && let Kind::Opened(_, times @ 2..) = &mut region.kind
    {
        *times -= 1;
        return Ok(());
    }
    super::memory::release(call, address, "cuIpcOpenMemHandle", |k| matches!(k, Kind::Opened(..)))
}
