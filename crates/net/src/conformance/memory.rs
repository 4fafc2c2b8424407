//! The memory that the checks send from and receive into.

use std::borrow::Cow;
use std::fmt::Debug;

use crate::{Memory, Result};

/// A source of memory other than the host's, such as a GPU's.
pub trait Allocator: Debug + Send + Sync {
    /// A block that holds a copy of `bytes`, which are not empty.
    fn allocate(&self, bytes: &[u8]) -> Result<Box<dyn Block>>;
}

/// Memory that stays in place until it is dropped.
pub trait Block {
    /// What to register.
    fn memory(&mut self) -> Memory;

    /// Sets every byte, and waits for that.
    fn fill(&mut self, byte: u8) -> Result<()>;

    /// What it holds now.
    fn read(&self) -> Result<Cow<'_, [u8]>>;
}

impl Block for Vec<u8> {
    fn memory(&mut self) -> Memory {
        Memory::host(self.as_mut_ptr(), self.len())
    }

    fn fill(&mut self, byte: u8) -> Result<()> {
        self.as_mut_slice().fill(byte);
        Ok(())
    }

    fn read(&self) -> Result<Cow<'_, [u8]>> {
        Ok(self.into())
    }
}
