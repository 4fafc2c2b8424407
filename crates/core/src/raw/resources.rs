//! What callers create on a communicator and name by a number: operators and registrations.

use super::{Handle, Operator, Scalar};
use crate::{Error, Result};
use ferrule_base::{DataType, OpKind};
use ferrule_transport::gpu::{Loans, Registration};
use ferrule_transport::process::lock;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, Weak};

/// Numbers are never used again, on any communicator, so that a stale one is an error. They start
/// past those of the built-in operators.
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(256);

#[derive(Default)]
pub(crate) struct Resources {
    operators: Mutex<BTreeMap<i32, (DataType, Scalar)>>,
    /// The address of each registered buffer, and on a GPU, its loan to the peers.
    registrations: Mutex<BTreeMap<u64, (usize, Option<Registration>)>>,
    /// Set at init, on a GPU rank that has peers to lend to.
    pub loans: OnceLock<Weak<Loans>>,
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
    /// Any memory is accepted. On the host, peers read it in place if they can map it, which depends
    /// on where it came from, not on this call. On a GPU they start to map it now.
    pub fn register(&self, address: usize, bytes: usize) -> Result<u64> {
        self.0.membership()?;
        let Resources { registrations, loans, .. } = &self.0.resources;
        let range = address as u64..address.saturating_add(bytes) as u64;
        let loans = loans.get().and_then(Weak::upgrade).filter(|_| !range.is_empty());
        let loan = loans.map(|loans| loans.register(range));
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        lock(registrations).insert(number, (address, loan));
        Ok(number)
    }

    /// The address that was registered.
    pub fn registered(&self, number: u64) -> Result<usize> {
        self.registration(number, |address, _| address)
    }

    /// How many peers have mapped a registered GPU buffer so far. Those that share this rank's
    /// context need not.
    pub fn readers(&self, number: u64) -> Result<usize> {
        self.0.membership()?;
        self.registration(number, |_, loan| loan.map_or(0, Registration::readers))
    }

    fn registration<T>(
        &self,
        number: u64,
        read: impl FnOnce(usize, Option<&Registration>) -> T,
    ) -> Result<T> {
        let registrations = lock(&self.0.resources.registrations);
        let found = registrations.get(&number).ok_or_else(|| unknown_registration(number));
        found.map(|(address, loan)| read(*address, loan.as_ref()))
    }

    /// Ends a registration.
    pub fn deregister(&self, number: u64) -> Result<()> {
        let removed = lock(&self.0.resources.registrations).remove(&number);
        removed.map(drop).ok_or_else(|| unknown_registration(number))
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
