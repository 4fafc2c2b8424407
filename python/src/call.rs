//! A call as Python gives it: a tuple, with Ferrule's own names for kinds, types and operators.

use ferrule::DataType;
use ferrule::raw::{Collective, Kind, OpKind, Operator, Request, Scalar};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

pub(crate) struct Call(pub Request);

// SAFETY: a request only names its buffers, and any thread may run it.
unsafe impl Send for Call {}

impl FromPyObject<'_, '_> for Call {
    type Error = PyErr;

    /// From `(kind, input, output, count, peer, (type, operator, the scalar's bits))`.
    fn extract(tuple: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (kind, input, output, count, peer, (data, operator, scalar)) = tuple.extract()?;
        let kind = match kind {
            "Send" => Kind::Send,
            "Recv" => Kind::Receive,
            name => Kind::Collective(named(name, Collective::from_name)?),
        };
        let (input, output) = (with_exposed_provenance(input), with_exposed_provenance_mut(output));
        let mut request =
            Request::new(kind, input, output, count, named(data, DataType::from_name)?);
        request.peer = peer;
        request.operator =
            Operator { kind: named(operator, OpKind::from_name)?, scalar: Scalar::Bits(scalar) };
        Ok(Self(request))
    }
}

fn named<T>(name: &str, look_up: fn(&str) -> Option<T>) -> PyResult<T> {
    look_up(name).ok_or_else(|| PyValueError::new_err(format!("Ferrule knows no {name:?}")))
}
