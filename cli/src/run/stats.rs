//! The file of `--stats`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use nsgx_attestation::Hex;

use super::launch::{Launch, Machine};
use super::overhead::Overhead;
use super::tell;

/// Also tells the user of an enclave where its overhead goes.
pub fn write(launch: &Launch, mut file: File, driver: &BTreeMap<String, u64>) -> Result<()> {
    let (platform, digest, counters) = match &launch.machine {
        Machine::Emulator(launch) => match launch.outcome() {
            Ok(outcome) => ("emulator", outcome.launch_digest, outcome.counters),
            Err(_) => ("emulator", None, BTreeMap::new()),
        },
        Machine::Snp(launch, _) => ("snp", launch.launch_digest, BTreeMap::new()),
    };
    let overhead = Overhead::of(driver, &launch.vm);
    overhead.iter().flat_map(Overhead::sentences).for_each(|sentence| tell(&sentence));
    let stats = serde_json::json!({
        "version": 1,
        "platform": platform,
        "launch_digest": digest.map(Hex),
        "emulator": counters,
        "driver": driver,
        "overhead": overhead.as_ref().map(Overhead::json),
    });
    writeln!(file, "{stats:#}").context("cannot write the --stats file")
}
