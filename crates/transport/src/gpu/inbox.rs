//! The memory that one peer writes to, on either side of handing it over.

use crate::process::{Descriptor, PerProcess, lock};
use crate::{Error, Mapping, Result};
use ferrule_base::ErrorKind;
use ferrule_cuda::{Buffer, Context, Export, Pinned, Stream};
use serde::{Deserialize, Serialize};
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

/// The arenas of this process's ranks. Legacy IPC handles cannot be opened where they were made.
static ARENAS: PerProcess<Mutex<Vec<Weak<Buffer>>>> = PerProcess::new();

/// How a peer finds its inbox.
#[derive(Serialize, Deserialize)]
pub(super) enum Offer {
    /// In the arena that this process has at this address.
    Local { arena: u64, offset: usize },
    /// In an arena of this length, behind the letter's descriptor or else this legacy handle.
    Exported { bytes: usize, offset: usize, legacy: Vec<u8> },
    /// In host memory behind the letter's descriptor.
    Host,
}

/// Holding one keeps its memory alive, so a peer that leaves first takes nothing from under a kernel.
/// CUDA does not promise that of legacy handles, which is one reason why they come second.
pub(super) enum Inbox {
    Device {
        arena: Arc<Buffer>,
        offset: usize,
        way: &'static str,
    },
    /// In this order, so that it is unlocked before it is unmapped.
    Host(Pinned, #[expect(dead_code, reason = "held for its drop")] Mapping),
}

/// Zeroed device memory for all of a rank's P2P inboxes.
pub(super) fn arena(
    context: &Context,
    bytes: usize,
    mappable: bool,
    stream: &Stream,
) -> Result<Arc<Buffer>> {
    // Containers and virtual GPUs may refuse mappable memory that the driver says it has.
    let mapped = mappable.then(|| Buffer::mappable(context, bytes).ok()).flatten();
    let arena = Arc::new(mapped.map_or_else(|| Buffer::new(context, bytes), Ok)?);
    arena.fill(0, bytes, 0, stream)?;
    stream.synchronize()?;
    let mut arenas = lock(ARENAS.get());
    arenas.retain(|arena| arena.strong_count() > 0);
    arenas.push(Arc::downgrade(&arena));
    Ok(arena)
}

impl Inbox {
    /// The part of `arena` at `offset`, offered to a peer in this process or another.
    pub(super) fn in_arena(
        arena: &Arc<Buffer>,
        offset: usize,
        same_process: bool,
    ) -> Result<(Self, Offer, Vec<Descriptor>)> {
        let exported = |legacy| Offer::Exported { bytes: arena.bytes(), offset, legacy };
        let (offer, descriptors) = match same_process {
            true => (Offer::Local { arena: arena.address(), offset }, Vec::new()),
            false => match arena.export()? {
                Export::Descriptor(file) => (exported(Vec::new()), vec![Descriptor::adopt(file)]),
                Export::Legacy(handle) => (exported(handle.into()), Vec::new()),
            },
        };
        Ok((Self::Device { arena: arena.clone(), offset, way: "P2P" }, offer, descriptors))
    }

    /// New pinned host memory, offered to a peer.
    pub(super) fn on_host(
        context: &Context,
        bytes: usize,
    ) -> Result<(Self, Offer, Vec<Descriptor>)> {
        let (mapping, file) = Mapping::create(whole_pages(bytes))?;
        Ok((Self::pin(context, mapping)?, Offer::Host, vec![file]))
    }

    /// Maps the inbox of `bytes` that a peer has offered.
    pub(super) fn accept(
        context: &Context,
        offer: Offer,
        descriptors: &[Descriptor],
        bytes: usize,
    ) -> Result<Self> {
        let missing = |what| Error::new(ErrorKind::System, format_args!("the peer's {what}"));
        let file = || descriptors.first().ok_or_else(|| missing("descriptor did not arrive"));
        match offer {
            Offer::Host => Self::pin(context, Mapping::open(file()?, whole_pages(bytes))?),
            Offer::Local { arena, offset } => {
                let arenas: Vec<_> = lock(ARENAS.get()).iter().filter_map(Weak::upgrade).collect();
                let found = arenas.into_iter().find(|found| found.address() == arena);
                let arena = found.ok_or_else(|| missing("memory is gone"))?;
                arena.grant(context)?;
                Ok(Self::Device { arena, offset, way: "P2P/direct pointer" })
            }
            Offer::Exported { bytes, offset, legacy } => {
                let (export, way) = match legacy.try_into() {
                    Ok(handle) => (Export::Legacy(handle), "P2P/IPC"),
                    Err(_) => {
                        let copy = file()?.as_fd().try_clone_to_owned();
                        let copy = copy.map_err(|cause| Error::system("map GPU memory", cause))?;
                        (Export::Descriptor(copy), "P2P/CUMEM")
                    }
                };
                let arena = Arc::new(Buffer::import(context, &export, bytes)?);
                Ok(Self::Device { arena, offset, way })
            }
        }
    }

    fn pin(context: &Context, mapping: Mapping) -> Result<Self> {
        let start = NonNull::new(mapping.as_ptr()).expect("a mapping is not at address 0");
        // SAFETY: the mapping is dropped after the registration.
        Ok(Self::Host(unsafe { Pinned::register(context, start, mapping.size()) }?, mapping))
    }

    /// Where kernels find it.
    pub(super) fn address(&self) -> u64 {
        match self {
            Self::Device { arena, offset, .. } => arena.address() + *offset as u64,
            Self::Host(pinned, _) => pinned.address(),
        }
    }

    /// How it is reached, in NCCL's words.
    pub(super) fn way(&self) -> &'static str {
        match self {
            Self::Device { way, .. } => way,
            Self::Host(..) => "SHM",
        }
    }

    /// Whether it lies in `context`'s own memory.
    pub(super) fn belongs_to(&self, context: &Context) -> bool {
        matches!(self, Self::Device { arena, way: "P2P/direct pointer", .. } if arena.context() == context)
    }

    /// Its first bytes, which the peer has finished writing.
    pub(super) fn read(&self, start: &mut [u8], stream: &Stream) -> Result<()> {
        match self {
            Self::Device { arena, offset, .. } => arena.read(*offset, start, stream)?,
            // SAFETY: an inbox is longer than its proof, and nothing writes there any more.
            Self::Host(pinned, _) => unsafe {
                pinned.pointer().as_ptr().copy_to_nonoverlapping(start.as_mut_ptr(), start.len());
            },
        }
        Ok(())
    }
}

/// Rounded to the largest page that Linux uses by default.
fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(64 << 10)
}
