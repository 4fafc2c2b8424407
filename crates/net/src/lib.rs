//! The contract between Ferrule and its network back ends.
//!
//! A vendor implements [`Plugin`] and the traits that it hands out, and exports it with
//! [`export_plugin!`]. A host gets a [`Net`] from [`select`] or [`load`] and uses the same traits.
//! A network that reduces has traits of its own, in [`collnet`]. This crate knows nothing of
//! algorithms, ranks or any particular network.
//!
//! ```
//! use ferrule_net::{Buffer, Net, Region, Result};
//!
//! /// Sends a greeting to ourselves, over any back end whose registration pins nothing.
//! fn greet(net: &dyn Net) -> Result<Vec<u8>> {
//!     let (handle, mut listener) = net.listen(0)?;
//!     let mut connector = net.connect(0, &handle)?;
//!     let (mut sender, mut receiver) = (None, None);
//!     while sender.is_none() || receiver.is_none() {
//!         if sender.is_none() { sender = connector.poll()? }
//!         if receiver.is_none() { receiver = listener.accept()? }
//!     }
//!     let mut inbox = vec![0; 64];
//!     let (mut sender, mut receiver) = (sender.unwrap(), receiver.unwrap());
//!
//!     // SAFETY: both buffers outlive the connections, and are left alone until done.
//!     let (mut send, mut receive) = (None, None);
//!     while send.is_none() || receive.is_none() {
//!         let from = Buffer::new(b"hello".as_ptr(), 5, Region::NONE);
//!         let into = Buffer::new(inbox.as_mut_ptr(), 64, Region::NONE);
//!         if receive.is_none() { receive = unsafe { receiver.irecv(into)? } }
//!         if send.is_none() { send = unsafe { sender.isend(from)? } }
//!     }
//!     let (mut sent, mut received) = (None, None);
//!     while sent.is_none() || received.is_none() {
//!         if sent.is_none() { sent = sender.test(send.unwrap())? }
//!         if received.is_none() { received = receiver.test(receive.unwrap())? }
//!     }
//!     Ok(inbox[..received.unwrap()].to_vec())
//! }
//! ```

mod abi;
pub mod collnet;
pub mod conformance;
mod contract;
mod error;
mod export;
mod host;
mod loader;
mod nccl;
mod select;
#[cfg(test)]
mod tests;
mod types;

pub use contract::{Connection, Connector, Listener, Net, Plugin, Receiver, Sender};
pub use error::{Error, ErrorKind, Result};
pub use host::{Host, Level};
pub use loader::{Abi, exported, load, load_through};
pub use nccl::tuner;
pub use select::{Selected, select};
pub use types::{Buffer, Handle, Memory, MemoryKind, Properties, Region, Request, Token};

/// What [`export_plugin!`] expands to. Not part of the API.
#[doc(hidden)]
pub mod __export {
    pub use crate::abi::collnet::plugin::header as coll_header;
    pub use crate::abi::plugin::header;
    pub use crate::nccl::collnet::{Table as CollTable, export::table as coll_table};
    pub use crate::nccl::{export::table, table::Table};
    pub use abi_stable::library::LibHeader;
}
