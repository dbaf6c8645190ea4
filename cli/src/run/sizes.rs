//! Turns `--cpus`, `--memory`, `--epc` and `--epc-max` into a VM that can boot, or says why not.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::image::Sizes;
use crate::run::args::DEFAULT_MEMORY;

const MIB: u64 = 1 << 20;
/// Linux takes about half of each vCPU's share as it boots.
const RAM_FOR_LINUX: u64 = 128 * MIB;
const RAM_FOR_A_CPU: u64 = 2 * MIB;
/// OVMF validates, and so touches, all RAM below 4 GiB.
const LOW_RAM: u64 = 2048 * MIB;
/// Of the rest, Linux fills a 64th with its `struct page`s, and a 16th with bounce buffers up to this.
const MOST_BOUNCE_BUFFERS: u64 = 1024 * MIB;
const LEAST_BOUNCE_BUFFERS: u64 = 64 * MIB;
const QEMU_ITSELF: u64 = 128 * MIB;

pub fn choose(cpus: u32, memory: Option<u64>, epc: u64, epc_max: Option<u64>) -> Result<Sizes> {
    let epc_max = epc_max.unwrap_or(epc);
    ensure!(
        epc_max >= epc,
        "--epc-max is {}M, which is below --epc ({}M); raise it or lower --epc",
        epc_max / MIB,
        epc / MIB
    );
    let least = least_memory(cpus);
    let usual = DEFAULT_MEMORY.max(least + DEFAULT_MEMORY / 2);
    let memory = memory.unwrap_or(usual.saturating_add(epc_max - epc));
    ensure!(
        memory >= least,
        "--memory is {}M, and Linux needs at least {}M for {cpus} vCPUs; raise it or lower --cpus",
        memory / MIB,
        least / MIB
    );
    let asked = Sizes { cpus, memory, epc, epc_max };
    asked.monitor_bytes()?;
    // There is no more to borrow, and the driver's tables for more could fill the RAM.
    Ok(Sizes { epc_max: epc_max.min(epc + memory), ..asked })
}

fn least_memory(cpus: u32) -> u64 {
    RAM_FOR_LINUX + u64::from(cpus) * RAM_FOR_A_CPU
}

/// Words for Linux's command line, where RAM is tight. Linux needs seven threads for each vCPU, and
/// hangs at boot if the RAM that its bounce buffers leave does not allow as many. So it gets half the
/// buffers, and once it has booted, threads by all its RAM, to leave some for the program.
pub fn kernel_args(cpus: u32, memory: u64) -> Vec<String> {
    const BOUNCE_SLOT: u64 = 2 << 10;
    const RAM_FOR_A_THREAD: u64 = 128 << 10;
    if memory >= least_memory(cpus) + LEAST_BOUNCE_BUFFERS {
        return Vec::new();
    }
    vec![
        format!("swiotlb={}", LEAST_BOUNCE_BUFFERS / 2 / BOUNCE_SLOT),
        format!("sysctl.kernel.threads-max={}", memory / RAM_FOR_A_THREAD),
    ]
}

/// Or the host's kernel would kill QEMU, or some other process, in the middle of the boot.
pub fn ensure_fit(sizes: &Sizes, host_bytes: Option<u64>) -> Result<()> {
    let high = sizes.memory.saturating_sub(LOW_RAM);
    let ram = sizes.memory - high + high / 64 + (high / 16).min(MOST_BOUNCE_BUFFERS);
    let (monitor, host) = (sizes.monitor_bytes()?, host_bytes.unwrap_or(u64::MAX));
    let needed = QEMU_ITSELF + ram + monitor;
    let cure = match sizes.epc > ram {
        true => "lower --epc, which is all filled at boot; --epc-max takes memory only when used",
        false => "lower --memory or --epc-max",
    };
    ensure!(
        needed <= host,
        "this VM fills at least {}M of memory as it boots, and the host allows {}M; {cure}",
        needed.div_ceil(MIB),
        host / MIB
    );
    Ok(())
}

/// The most memory and swap that a process can have here, even if nothing else runs.
pub fn host_bytes() -> Option<u64> {
    host_bytes_under(Path::new("/"))
}

fn host_bytes_under(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).ok();
    let meminfo = read("proc/meminfo".as_ref())?;
    let total = |name| {
        let rest = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        Some(rest.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    let groups = read("proc/self/cgroup".as_ref()).unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let limited = |total: u64, file| {
        let files = Path::new(group).ancestors().map(|up| Path::new("sys/fs/cgroup").join(up));
        let limits = files.filter_map(|folder| read(&folder.join(file))?.trim().parse().ok());
        limits.fold(total, u64::min)
    };
    Some(
        limited(total("MemTotal:")?, "memory.max")
            + limited(total("SwapTotal:")?, "memory.swap.max"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn refusal<T>(result: Result<T>) -> String {
        result.err().expect("it was accepted").to_string()
    }

    #[test]
    fn the_epc_may_grow_only_by_the_ram_that_there_is() {
        let most = |memory| choose(1, memory, 64 * MIB, Some(64 * GIB)).unwrap().epc_max;
        assert_eq!([Some(256 * MIB), None].map(most), [320 * MIB, 64 * GIB]);
        assert!(refusal(choose(1, Some(GIB), MIB, Some(65 * GIB))).contains("at most 64 GiB"));
        assert!(refusal(choose(1, None, MIB, Some(u64::MAX))).contains("at most 64 GiB"));
    }

    #[test]
    fn many_vcpus_need_more_ram_and_get_it_by_default() {
        let memory = |cpus, given| choose(cpus, given, MIB, None).map(|sizes| sizes.memory / MIB);
        assert_eq!(memory(64, Some(256 * MIB)).unwrap(), 256);
        assert!(refusal(memory(65, Some(256 * MIB))).contains("at least 258M for 65 vCPUs"));
        assert_eq!([1, 64, 511].map(|cpus| memory(cpus, None).unwrap()), [512, 512, 1406]);
    }

    #[test]
    fn only_what_the_boot_fills_must_fit_the_host() {
        let fit = |memory, epc| ensure_fit(&choose(1, Some(memory), epc, None)?, Some(8 * GIB));
        assert!(fit(256 * GIB, 64 * MIB).is_ok() && fit(GIB, 6 * GIB).is_ok());
        assert!(refusal(fit(GIB, 7 * GIB)).contains("allows 8192M; lower --epc,"));
        assert!(refusal(fit(400 * GIB, 64 * MIB)).contains("lower --memory"));
    }

    #[test]
    fn the_tightest_cgroup_limits_the_hosts_memory() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            host_bytes_under(root.path())
        };
        assert_eq!(write("proc/self/cgroup", "0::/a/b\n"), None);
        assert_eq!(write("proc/meminfo", "MemTotal:  8 kB\nSwapTotal:  2 kB\n"), Some(10_240));
        assert_eq!(write("sys/fs/cgroup/a/b/memory.max", "max\n"), Some(10_240));
        assert_eq!(write("sys/fs/cgroup/a/memory.max", "4096\n"), Some(6144));
        assert_eq!(write("sys/fs/cgroup/memory.swap.max", "0\n"), Some(4096));
    }
}
