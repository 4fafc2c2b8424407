//! The memory that one peer writes to, on either side of handing it over.

use super::slabs::Block;
use crate::process::{Descriptor, PerProcess, lock};
use crate::{Error, Mapping, Result};
use ferrule_base::ErrorKind;
use ferrule_cuda::{Buffer, Context, Export, Pinned, Stream};
use serde::{Deserialize, Serialize};
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

/// The blocks that this process's ranks have offered. Legacy IPC handles cannot be opened where
/// they were made.
static OFFERED: PerProcess<Mutex<Vec<Weak<Block>>>> = PerProcess::new();

/// How a peer finds its inbox.
#[derive(Serialize, Deserialize)]
pub(super) enum Offer {
    /// In the block that this process has at this address.
    Local { block: u64, offset: usize },
    /// In a slab of this length, behind this legacy handle or else the letter's second descriptor.
    /// The first is the lease.
    Exported { bytes: usize, offset: usize, legacy: Vec<u8> },
    /// In host memory behind the letter's descriptor.
    Host,
}

/// Holding one keeps its memory alive, and out of other communicators' hands, so a peer that leaves
/// first takes nothing from under a kernel. Offsets count from the start of the slab.
pub(super) enum Inbox {
    /// Device memory of this process.
    Local { block: Arc<Block>, offset: usize },
    /// Of another. In this order, so that it is unmapped before its owner is told so.
    Imported { slab: Buffer, offset: usize, lease: Option<Descriptor> },
    /// In this order, so that it is unlocked before it is unmapped.
    Host(Pinned, #[expect(dead_code, reason = "held for its drop")] Mapping),
}

impl Inbox {
    /// The part of `block` at `offset`, offered to a peer in this process or another.
    pub(super) fn in_block(
        block: &Arc<Block>,
        offset: usize,
        same_process: bool,
    ) -> Result<(Self, Offer, Vec<Descriptor>)> {
        let offset = block.range.start + offset;
        let exported = |legacy| Offer::Exported { bytes: block.buffer.bytes(), offset, legacy };
        let (offer, descriptors) = if same_process {
            let mut offered = lock(OFFERED.get());
            offered
                .retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(block));
            offered.push(Arc::downgrade(block));
            (Offer::Local { block: block.address(), offset }, Vec::new())
        } else {
            match block.buffer.export()? {
                Export::Descriptor(file) => {
                    (exported(Vec::new()), vec![block.lease()?, Descriptor::adopt(file)])
                }
                Export::Legacy(handle) => (exported(handle.into()), vec![block.lease()?]),
            }
        };
        Ok((Self::Local { block: block.clone(), offset }, offer, descriptors))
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
        descriptors: Vec<Descriptor>,
        bytes: usize,
    ) -> Result<Self> {
        let missing = |what| Error::new(ErrorKind::System, format_args!("the peer's {what}"));
        let absent = || missing("descriptor did not arrive");
        let mut descriptors = descriptors.into_iter();
        match offer {
            Offer::Host => {
                let file = descriptors.next().ok_or_else(absent)?;
                Self::pin(context, Mapping::open(&file, whole_pages(bytes))?)
            }
            Offer::Local { block, offset } => {
                let all: Vec<_> = lock(OFFERED.get()).iter().filter_map(Weak::upgrade).collect();
                let found = all.into_iter().find(|found| found.address() == block);
                let block = found.ok_or_else(|| missing("memory is gone"))?;
                block.buffer.grant(context)?;
                Ok(Self::Local { block, offset })
            }
            Offer::Exported { bytes, offset, legacy } => {
                let lease = descriptors.next();
                let slab = match legacy.try_into() {
                    Ok(handle) => Buffer::import(context, &Export::Legacy(handle), bytes)?,
                    Err(_) => {
                        let file = descriptors.next().ok_or_else(absent)?;
                        Buffer::import_parts(context, &[(file.as_fd(), bytes)])?
                    }
                };
                Ok(Self::Imported { slab, offset, lease })
            }
        }
    }

    fn pin(context: &Context, mapping: Mapping) -> Result<Self> {
        let start = NonNull::new(mapping.as_ptr()).expect("a mapping is not at address 0");
        // SAFETY: the mapping is dropped after the registration.
        Ok(Self::Host(unsafe { Pinned::register(context, start, mapping.size()) }?, mapping))
    }

    /// The slab that it lies in, if it is device memory.
    pub(super) fn slab(&self) -> Option<&Buffer> {
        match self {
            Self::Local { block, .. } => Some(&block.buffer),
            Self::Imported { slab, .. } => Some(slab),
            Self::Host(..) => None,
        }
    }

    /// Where kernels find it.
    pub(super) fn address(&self) -> u64 {
        match self {
            Self::Local { block, offset } => block.buffer.address() + *offset as u64,
            Self::Imported { slab, offset, .. } => slab.address() + *offset as u64,
            Self::Host(pinned, _) => pinned.address(),
        }
    }

    /// How it is reached, in NCCL's words.
    pub(super) fn way(&self) -> &'static str {
        match self {
            Self::Local { .. } => "P2P/direct pointer",
            Self::Imported { slab, .. } if slab.is_mappable() => "P2P/CUMEM",
            Self::Imported { .. } => "P2P/IPC",
            Self::Host(..) => "SHM",
        }
    }

    /// The context whose memory it is, if that is one of this process.
    pub(super) fn owner(&self) -> Option<Context> {
        match self {
            Self::Local { block, .. } => Some(*block.buffer.context()),
            _ => None,
        }
    }

    /// Whether it was opened by a handle that came with no lease, as where descriptors cannot pass.
    pub(super) fn is_unleased(&self) -> bool {
        matches!(self, Self::Imported { lease: None, .. })
    }

    /// Its first bytes, which the peer has finished writing.
    pub(super) fn read(&self, start: &mut [u8], stream: &Stream) -> Result<()> {
        match self {
            Self::Local { block, offset } => block.buffer.read(*offset, start, stream)?,
            Self::Imported { slab, offset, .. } => slab.read(*offset, start, stream)?,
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
