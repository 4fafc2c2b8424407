//! The peers' buffers that a rank has mapped.
//!
//! A mapping stays when its lender dies or aborts, until this rank ends too: a kernel may yet come
//! upon a slice that points into it.

use super::fence::{Fence, Moment};
use super::{Memory, Partner};
use crate::process::Descriptor;
use crate::{Error, Result};
use ferrule_base::{ErrorKind, Rank};
use ferrule_cuda::{Buffer, Context, Export};
use std::collections::HashMap;
use std::os::fd::AsFd;

/// In this order, so that it is unmapped before its lease ends.
type View = (Buffer, Option<Descriptor>);

#[derive(Default)]
pub(super) struct Borrower {
    views: HashMap<(Rank, u64), View>,
    retired: Vec<(Moment, View)>,
}

impl Borrower {
    /// Maps what `lender` offers, and gives its address here, unless that is the lender's own.
    pub(super) fn map(
        &mut self,
        context: &Context,
        lender: &Partner,
        id: u64,
        memory: Memory,
        mut descriptors: Vec<Descriptor>,
    ) -> Result<Option<u64>> {
        let lost = || Error::new(ErrorKind::System, "what it is mapped by did not arrive");
        let view = match memory {
            Memory::Here => {
                context.enable_access(&lender.context.ok_or_else(lost)?)?;
                return Ok(None);
            }
            Memory::Parts(lengths) if lengths.len() != descriptors.len() => return Err(lost()),
            Memory::Parts(lengths) => {
                let parts: Vec<_> = descriptors.iter().map(AsFd::as_fd).zip(lengths).collect();
                (Buffer::import_parts(context, &parts)?, None)
            }
            Memory::Legacy { handle, bytes } => {
                let lease = descriptors.pop().ok_or_else(lost)?;
                let export = Export::Legacy(handle.try_into().map_err(|_| lost())?);
                (Buffer::import(context, &export, bytes)?, Some(lease))
            }
        };
        let address = view.0.address();
        self.views.insert((lender.rank, id), view);
        Ok(Some(address))
    }

    /// A lender that has aborted may withdraw a buffer that a kernel here is still reading.
    pub(super) fn retire(&mut self, lender: Rank, id: u64, fence: &Fence) {
        self.retired.extend(self.views.remove(&(lender, id)).map(|view| (fence.now(), view)));
    }

    pub(super) fn sweep(&mut self, fence: &Fence) {
        self.retired.retain(|(moment, _)| !fence.has_passed(*moment));
    }
}
