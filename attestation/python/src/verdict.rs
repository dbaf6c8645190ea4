//! How a verification ends, as an object or an exception.

use nsgx_attestation::{self as rust, Claims, to_json};
use pyo3::create_exception;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

create_exception!(
    nsgx,
    Error,
    PyException,
    "Nothing was trusted. `verdict` has the details, as a dictionary."
);
create_exception!(nsgx, RefusedError, Error, "A check failed.");
create_exception!(nsgx, UnreadableError, Error, "A file or a value can't be read.");
create_exception!(
    nsgx,
    UnavailableError,
    Error,
    "A certificate, a list or the peer can't be had now."
);
create_exception!(nsgx, PolicyError, Error, "The policy can't be read, or proves nothing.");

/// What a verification that trusted its input found.
#[pyclass(frozen, module = "nsgx")]
pub struct Verdict(pub rust::Verdict);

#[pymethods]
impl Verdict {
    /// `None` for a bare report.
    #[getter]
    fn mrenclave(&self) -> Option<&[u8]> {
        Some(&self.0.claims.as_ref()?.enclave.as_ref()?.mrenclave.0)
    }

    /// `None` for a bare report.
    #[getter]
    fn mrsigner(&self) -> Option<&[u8]> {
        Some(&self.0.claims.as_ref()?.enclave.as_ref()?.mrsigner.0)
    }

    /// The 64 bytes of the enclave, or of a bare report.
    #[getter]
    fn report_data(&self) -> Option<&[u8]> {
        let Claims { enclave, snp, .. } = self.0.claims.as_ref()?;
        Some(&enclave.as_ref().map_or(&snp.report_data, |enclave| &enclave.report_data).0)
    }

    /// Each check and every claim, as `nsgx verify --json` prints them.
    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        from_json(py, &to_json(&Ok(self.0.clone())))
    }
}

pub fn from_json<'py>(py: Python<'py>, json: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (json,))
}

pub fn raise(error: rust::Error) -> PyErr {
    let new: fn(String) -> PyErr = match error {
        rust::Error::Input(_) => UnreadableError::new_err,
        rust::Error::Policy(_) => PolicyError::new_err,
        rust::Error::Unavailable(_) => UnavailableError::new_err,
        _ => RefusedError::new_err,
    };
    let raised = new(error.to_string());
    let json = to_json(&Err(error));
    let attached = Python::attach(|py| raised.value(py).setattr("verdict", from_json(py, &json)?));
    attached.err().unwrap_or(raised)
}
