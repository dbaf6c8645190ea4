//! The pieces of work, and the host's part in each.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::vm::Vm;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// As in `bench/io/main.c`.
const BLOCK: usize = 64 * KIB;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Files,
    Streams,
    /// One connection for all.
    Port,
    /// A connection for each.
    Connections,
}

/// As the guest sees it.
#[derive(Clone, Copy, PartialEq)]
enum Deed {
    In,
    Out,
    Echo,
}

/// `count` times a deed with `size` bytes.
#[derive(Clone, Copy)]
pub struct Work {
    pub name: &'static str,
    place: Place,
    deed: Deed,
    pub count: u32,
    size: usize,
}

const fn work(name: &'static str, place: Place, deed: Deed, count: u32, size: usize) -> Work {
    Work { name, place, deed, count, size }
}

pub const WORKS: [Work; 11] = [
    work("files.small.read", Place::Files, Deed::In, 100, 4 * KIB),
    work("files.small.write", Place::Files, Deed::Out, 100, 4 * KIB),
    work("files.large.read", Place::Files, Deed::In, 1, 32 * MIB),
    work("files.large.write", Place::Files, Deed::Out, 1, 32 * MIB),
    work("streams.small.echo", Place::Streams, Deed::Echo, 300, 64),
    work("streams.large.read", Place::Streams, Deed::In, 1, 16 * MIB),
    work("streams.large.write", Place::Streams, Deed::Out, 1, 16 * MIB),
    work("ports.small.echo", Place::Port, Deed::Echo, 300, 64),
    work("ports.small.connect", Place::Connections, Deed::Echo, 50, 64),
    work("ports.large.read", Place::Port, Deed::In, 1, 16 * MIB),
    work("ports.large.write", Place::Port, Deed::Out, 1, 16 * MIB),
];

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// Those of QEMU, and of nsgx or virtiofsd.
    pub cpu_seconds: f64,
}

impl Cost {
    /// Other load only ever adds.
    pub fn least(costs: Vec<Self>) -> Self {
        let least = |of: fn(&Self) -> f64| costs.iter().map(of).fold(f64::INFINITY, f64::min);
        Self { seconds: least(|cost| cost.seconds), cpu_seconds: least(|cost| cost.cpu_seconds) }
    }
}

impl Work {
    pub fn tiny(self) -> Self {
        Self { count: self.count.min(3), size: self.size.min(MIB / 4), ..self }
    }

    pub fn run(&self, vm: &mut Vm) -> Result<Cost> {
        let block: Vec<u8> = (1..=251).cycle().take(BLOCK.min(self.size)).collect();
        let data = block.repeat(self.size / block.len());
        // A new folder each time, so that the guest has none of it in its cache.
        let (name, folder) = vm.new_folder()?;
        let count = if self.place == Place::Files { self.count } else { 0 };
        let files: Vec<_> = (0..count).map(|number| folder.join(number.to_string())).collect();
        if self.deed == Deed::In {
            files.iter().try_for_each(|file| fs::write(file, &data))?;
        }
        let mut buffer = vec![1; self.size];

        let (cpu_start, start) = (vm.cpu_time()?, Instant::now());
        self.take_part(vm, &name, &data, &mut buffer)?;
        let seconds = start.elapsed().as_secs_f64();
        let cpu_seconds = vm.cpu_time()?.saturating_sub(cpu_start).as_secs_f64();

        for file in files {
            ensure!(fs::read(&file)? == data, "{file:?} has the wrong bytes");
        }
        fs::remove_dir_all(folder)?;
        Ok(Cost { seconds, cpu_seconds })
    }

    fn take_part(&self, vm: &mut Vm, folder: &str, data: &[u8], buffer: &mut [u8]) -> Result<()> {
        let place = match self.place {
            Place::Files => folder,
            Place::Streams => "streams",
            Place::Port => "port",
            Place::Connections => "connections",
        };
        let deed = match self.deed {
            Deed::In => "in",
            Deed::Out => "out",
            Deed::Echo => "echo",
        };
        vm.order(&format!("{place} {deed} {} {}", self.count, self.size))?;
        let mut exchange = |from: &mut dyn Read, to: &mut dyn Write, count| -> Result<()> {
            for _ in 0..count {
                if self.deed != Deed::Out {
                    to.write_all(data)?;
                }
                if self.deed != Deed::In {
                    from.read_exact(buffer)?;
                    ensure!(buffer == data, "the guest sent the wrong bytes");
                }
            }
            Ok(())
        };
        let mut connect = |count| -> Result<()> {
            let stream: TcpStream = vm.connect()?;
            exchange(&mut &stream, &mut &stream, count)?;
            ensure!((&stream).read(&mut [0])? == 0, "the guest sent too much");
            Ok(())
        };
        match self.place {
            Place::Files => {}
            Place::Port => connect(self.count)?,
            Place::Connections => (0..self.count).try_for_each(|_| connect(1))?,
            Place::Streams => exchange(&mut vm.stdout, &mut vm.stdin, self.count)?,
        }
        vm.answer().map(drop)
    }
}
