//! What callers create on a communicator and name by a number: operators and registrations.

use super::{Handle, Operator, Scalar};
use crate::{Error, Result};
use ferrule_base::{DataType, OpKind};
use ferrule_transport::process::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

/// Numbers are never used again, on any communicator, so that a stale one is an error. They start
/// past those of the built-in operators.
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(256);

#[derive(Default)]
pub(crate) struct Resources {
    operators: Mutex<BTreeMap<i32, (DataType, Scalar)>>,
    /// The address of each registered buffer.
    registrations: Mutex<BTreeMap<u64, usize>>,
}

impl Handle {
    /// `ncclRedOpCreatePreMulSum`: the number of a new operator.
    pub fn create_operator(&self, data: DataType, scalar: Scalar) -> Result<i32> {
        self.0.membership()?;
        // An `ncclRedOp_t` has only 31 bits, which a long job can outlast.
        let number = (NEXT_NUMBER.fetch_add(1, Ordering::Relaxed) % (1 << 30)) as i32 + 256;
        lock(&self.0.resources.operators).insert(number, (data, scalar));
        Ok(number)
    }

    /// `ncclRedOpDestroy`.
    pub fn destroy_operator(&self, number: i32) -> Result<()> {
        if (0..OpKind::PreMulSum as i32).contains(&number) {
            return Err(Error::argument(format_args!(
                "operator {number} is built in, so cannot be destroyed"
            )));
        }
        lock(&self.0.resources.operators)
            .remove(&number)
            .map(drop)
            .ok_or_else(|| unknown_operator(number))
    }

    /// The operator that an `ncclRedOp_t` stands for, in a call on `data`.
    #[inline]
    pub fn operator(&self, number: i32, data: DataType) -> Result<Operator> {
        match OpKind::from_number(number as usize) {
            Some(kind) if kind != OpKind::PreMulSum => Ok(kind.into()),
            _ => self.created_operator(number, data),
        }
    }

    fn created_operator(&self, number: i32, data: DataType) -> Result<Operator> {
        match lock(&self.0.resources.operators).get(&number) {
            Some(&(made_for, scalar)) if made_for == data => {
                Ok(Operator { kind: OpKind::PreMulSum, scalar })
            }
            Some((made_for, _)) => Err(Error::argument(format_args!(
                "operator {number} was created for {made_for}, but the datatype is {data}"
            ))),
            None => Err(unknown_operator(number)),
        }
    }

    /// `ncclCommRegister` and `ncclCommWindowRegister`: the number of a new registration.
    ///
    /// Any memory is accepted. Peers read it in place if they can map it, which depends on where it
    /// came from, not on this call.
    pub fn register(&self, address: usize) -> Result<u64> {
        self.0.membership()?;
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        lock(&self.0.resources.registrations).insert(number, address);
        Ok(number)
    }

    /// The address that was registered.
    pub fn registered(&self, number: u64) -> Result<usize> {
        lock(&self.0.resources.registrations)
            .get(&number)
            .copied()
            .ok_or_else(|| unknown_registration(number))
    }

    /// Ends a registration.
    pub fn deregister(&self, number: u64) -> Result<()> {
        lock(&self.0.resources.registrations)
            .remove(&number)
            .map(drop)
            .ok_or_else(|| unknown_registration(number))
    }
}

#[cold]
fn unknown_operator(number: i32) -> Error {
    Error::argument(format_args!(
        "operator {number} is unknown: it is not built in, and was destroyed or never created on this communicator"
    ))
}

fn unknown_registration(number: u64) -> Error {
    Error::argument(format_args!(
        "the handle or window {number:#x} is not registered on this communicator"
    ))
}
