//! The library, through its public interface.

use nsgx_attestation_support as support;

mod advisories;
mod c_libraries;
mod chains;
mod everywhere;
mod evidence;
mod forms;
mod key_server;
mod measurements;
mod older_cpu_svn;
mod other_tools;
mod policies;
mod ra_tls_forms;
mod real_reports;
mod revocation;
mod tls;
