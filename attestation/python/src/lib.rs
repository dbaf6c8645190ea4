//! The native half of the Python package. `nsgx/_nsgx.pyi` has its types.

mod stream;
mod verdict;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use nsgx_attestation::{self as rust, Document, Error, KeyServer, ReportData};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};

use verdict::{Verdict, from_json, raise};

/// A file's contents.
#[derive(FromPyObject)]
enum File {
    #[pyo3(annotation = "bytes")]
    Bytes(PyBackedBytes),
    #[pyo3(annotation = "str")]
    Text(PyBackedStr),
}

impl File {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
        }
    }
}

/// What to trust: the contents of a policy file.
#[pyclass(frozen, module = "nsgx")]
struct Policy(rust::Policy);

#[pymethods]
impl Policy {
    #[new]
    fn new(file: File) -> PyResult<Self> {
        rust::Policy::parse(file.bytes()).map(Self).map_err(raise)
    }
}

/// Holds certificates and checks signatures. Keep one, and share it between threads.
///
/// The arguments are the options of `nsgx verify`, with each file's contents in the place of its name.
#[pyclass(frozen, module = "nsgx")]
struct Verifier(Arc<rust::Verifier>);

type Judge = fn(&rust::Verifier, &[u8], &rust::Policy) -> Result<rust::Verdict, Error>;

#[pymethods]
impl Verifier {
    #[new]
    #[pyo3(signature = (
        *, certs = vec![], crls = vec![], trust_roots = vec![], advisories = vec![],
        at = None, fetch = false, kds_url = None, cache = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        certs: Vec<File>,
        crls: Vec<File>,
        trust_roots: Vec<File>,
        advisories: Vec<File>,
        at: Option<SystemTime>,
        fetch: bool,
        kds_url: Option<&str>,
        cache: Option<PathBuf>,
    ) -> PyResult<Self> {
        let make = || {
            let mut verifier = rust::Verifier::new();
            trust_roots.iter().try_for_each(|file| verifier.add_trust_root(file.bytes()))?;
            certs.iter().try_for_each(|file| verifier.add_certificates(file.bytes()))?;
            advisories.iter().try_for_each(|file| verifier.add_advisories(file.bytes()))?;
            crls.iter().try_for_each(|file| verifier.add_crl(file.bytes()))?;
            at.into_iter().for_each(|time| verifier.set_time(time));
            if fetch {
                let server =
                    kds_url.map(KeyServer::mirror).transpose()?.unwrap_or_else(KeyServer::amd);
                let cache = cache.or_else(KeyServer::default_cache);
                verifier.set_key_server(cache.into_iter().fold(server, KeyServer::with_cache));
            }
            Ok(Self(verifier.into()))
        };
        make().map_err(raise)
    }

    /// Does what `nsgx verify` does, or raises. `report_data` replaces the policy's.
    #[pyo3(signature = (evidence, policy, report_data = None))]
    fn verify(
        &self,
        py: Python,
        evidence: File,
        policy: &Policy,
        report_data: Option<&[u8]>,
    ) -> PyResult<Verdict> {
        self.judge(py, rust::Verifier::verify, &evidence, policy, report_data)
    }

    /// Does what `nsgx verify-snp` does, or raises.
    #[pyo3(signature = (report, policy, report_data = None))]
    fn verify_snp(
        &self,
        py: Python,
        report: File,
        policy: &Policy,
        report_data: Option<&[u8]>,
    ) -> PyResult<Verdict> {
        self.judge(py, rust::Verifier::verify_snp, &report, policy, report_data)
    }
}

impl Verifier {
    fn judge(
        &self,
        py: Python,
        judge: Judge,
        file: &File,
        policy: &Policy,
        report_data: Option<&[u8]>,
    ) -> PyResult<Verdict> {
        let result = py.detach(|| {
            let mut policy = policy.0.clone();
            if let Some(data) = report_data {
                (policy.report_data, policy.any_report_data) =
                    (Some(ReportData::new(data)?), false);
            }
            judge(&self.0, file.bytes(), &policy)
        });
        result.map(Verdict).map_err(raise)
    }
}

/// What a file says of itself, unverified, as `nsgx inspect --json` prints it.
#[pyfunction]
fn inspect(py: Python<'_>, file: File) -> PyResult<Bound<'_, PyAny>> {
    let document = py.detach(|| Document::read(file.bytes()));
    from_json(py, &document.map_err(|error| raise(Error::Input(error.to_string())))?.to_json())
}

#[pymodule]
mod _nsgx {
    #[pymodule_export]
    use super::stream::{Stream, connect};
    #[pymodule_export]
    use super::verdict::{
        Error, PolicyError, RefusedError, UnavailableError, UnreadableError, Verdict,
    };
    #[pymodule_export]
    use super::{Policy, Verifier, inspect};
}
