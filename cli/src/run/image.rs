//! The image that a run boots.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::args::Args;
use crate::assets;
use crate::image::{self, Sizes};
use crate::state::State;

/// The user's or else the installed monitor's, with this run's unmeasured parameters.
pub fn choose(args: &Args, state: &State, is_hardware: bool, sizes: &Sizes) -> Result<Vec<u8>> {
    let read = |path: PathBuf| fs::read(&path).with_context(|| format!("cannot read {path:?}"));
    let image = match &args.image {
        Some(path) => read(path.clone())?,
        None => image::build(&image::Recipe {
            monitor: &read(assets::path("monitor.elf")?)?,
            firmware: &read(assets::path("OVMF.fd")?)?,
            // Whoever holds the ID key can unseal, and this one lies on the host.
            id_key: (!is_hardware).then(|| state.id_key()).transpose()?.as_ref(),
            svn: 0,
            guest_policy: image::DEFAULT_GUEST_POLICY,
            allow_no_timer: false,
            debug_swap: false,
            show_avx512: false,
        })?,
    };
    image::with_parameters(&image, sizes, args.cpusvn)
}
