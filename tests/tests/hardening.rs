//! What can be checked without running the monitor: its stack.

use std::collections::HashMap;
use std::process::Command;

use nsgx_tests::{built, output};

fn objdump(options: &[&str]) -> String {
    output(Command::new("objdump").args(options).arg(built("lib/nsgx/monitor.elf")))
        .success()
        .into()
}

#[derive(Default)]
struct Function {
    name: String,
    frame: u64,
    callees: Vec<u64>,
    calls_by_pointer: bool,
}

/// Every function by its address, with all its pushes and stack adjustments added up.
fn functions() -> HashMap<u64, Function> {
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let listing = objdump(&["-dC", "-j", ".text", "--no-show-raw-insn", "-Mintel"]);
    let parse = |text: &str| {
        let (address, name) = text.lines().next()?.split_once(' ')?;
        let mut function = Function { name: name.into(), frame: 8, ..Function::default() };
        for (_, instruction) in text.lines().filter_map(|line| line.split_once('\t')) {
            match instruction.split([' ', ',']).filter(|word| !word.is_empty()).collect::<Vec<_>>()
                [..]
            {
                ["push", ..] => function.frame += 8,
                // R11 marks the end of a loop that probes a large frame.
                ["sub", "rsp" | "r11", size] if size.len() < 8 => {
                    function.frame += hex(size).unwrap_or(0)
                }
                ["call" | "jmp", target, ..] if hex(target).is_some() => {
                    function.callees.extend(hex(target))
                }
                ["call", ..] => function.calls_by_pointer = true,
                _ => {}
            }
        }
        Some((hex(address)?, function))
    };
    listing.split("\n\n").filter_map(parse).collect()
}

/// A call by pointer is of formatting code or of `memcpy` and its kin, whose frames are small.
const BY_POINTER: u64 = 2 << 10;
/// The only recursion is over the four levels of a page table.
const LEVELS: u64 = 4;

fn depth(all: &HashMap<u64, Function>, known: &mut HashMap<u64, u64>, address: u64) -> u64 {
    let Some(function) = all.get(&address) else { return 0 };
    if let Some(&depth) = known.get(&address) {
        return depth;
    }
    known.insert(address, 0);
    let deepest = function.callees.iter().map(|&callee| depth(all, known, callee)).max();
    let frames = if function.callees.contains(&address) { LEVELS } else { 1 };
    let floor = if function.calls_by_pointer { BY_POINTER } else { 0 };
    let total = frames * function.frame + deepest.unwrap_or(0).max(floor);
    known.insert(address, total);
    total
}

#[test]
fn the_deepest_call_leaves_a_quarter_of_a_cpus_stack_free() {
    const STACK: u64 = 64 << 10;
    let all = functions();
    for entry in ["boot::second_stage>", "boot::smp::start>"] {
        let (&address, _) =
            all.iter().find(|(_, function)| function.name.contains(entry)).expect(entry);
        let depth = depth(&all, &mut HashMap::new(), address);
        assert!((STACK / 8..STACK * 3 / 4).contains(&depth), "{entry} needs {depth} bytes");
    }
}
