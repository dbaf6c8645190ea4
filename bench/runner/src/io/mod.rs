//! Times files, streams and ports under `nsgx run` and on a plain QEMU. `bench/io` is the guest's end.
//!
//! Both VMs stay up, and take each piece of work in turns, so that they meet the same load.

mod vm;
mod work;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};

use self::vm::Vm;
pub use self::vm::stock_virtiofsd;
use self::work::Cost;
pub use self::work::WORKS;

const ROUNDS: usize = 7;
pub const NO_VIRTIOFSD: &str =
    "it needs Debian's package virtiofsd, or root for the one in Debian 12's QEMU";

/// Lines of results.
pub fn compare(qemu: &Path, quick: bool) -> Result<String> {
    let virtiofsd = stock_virtiofsd().context(NO_VIRTIOFSD)?;
    let mut ours = Vm::ours(qemu).context("cannot start nsgx's VM")?;
    let mut plain = Vm::plain(qemu, virtiofsd).context("cannot start the plain VM")?;
    let mut lines = String::new();
    for work in WORKS {
        let work = if quick { work.tiny() } else { work };
        let (name, rounds) = (format!("io.{}", work.name), if quick { 1 } else { ROUNDS });
        let on = |vm: &mut Vm| work.run(vm).with_context(|| format!("{name} on {}", vm.name));
        // QEMU translates the code in the first round.
        on(&mut ours)?;
        on(&mut plain)?;
        let (mut our_costs, mut plain_costs) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            our_costs.push(on(&mut ours)?);
            plain_costs.push(on(&mut plain)?);
        }
        let [our, plains] = [our_costs, plain_costs].map(Cost::least);
        let each = 1e6 / f64::from(work.count);
        for (side, cost) in [("nsgx", our), ("plain", plains)] {
            writeln!(lines, "{name}.{side}.microseconds {:.1}", cost.seconds * each)?;
            writeln!(lines, "{name}.{side}.cpu_microseconds {:.1}", cost.cpu_seconds * each)?;
        }
        writeln!(lines, "{name}.ratio {:.3}", our.seconds / plains.seconds)?;
        writeln!(lines, "{name}.cpu_ratio {:.3}", our.cpu_seconds / plains.cpu_seconds)?;

        for (counter, count) in events(&mut ours, |vm| on(vm).map(drop))? {
            writeln!(lines, "{name}.count.{counter} {:.2}", count as f64 / f64::from(work.count))?;
        }
    }
    Ok(lines)
}

/// What the emulator counts during `work`, less what it counts for being asked.
fn events(vm: &mut Vm, work: impl Fn(&mut Vm) -> Result<()>) -> Result<BTreeMap<String, u64>> {
    let (first, before) = (vm.counters()?, vm.counters()?);
    work(vm)?;
    let mut counts = vm.counters()?;
    for (name, count) in &mut counts {
        *count = (*count + first[name]).saturating_sub(2 * before[name]);
    }
    counts.retain(|_, count| *count > 0);
    Ok(counts)
}
