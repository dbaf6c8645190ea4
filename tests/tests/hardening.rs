//! What can be checked without running the monitor: its stack, and the barriers against
//! speculation, which the emulator ignores.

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

fn listing() -> String {
    objdump(&["-dC", "-j", ".text", "--no-show-raw-insn", "-Mintel"])
}

/// Every function by its address, with all its pushes and stack adjustments added up.
fn functions() -> HashMap<u64, Function> {
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let listing = listing();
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

/// The instructions of a function, each with single spaces.
fn instructions(listing: &str, name: &str) -> Vec<String> {
    let start = format!("<{name}>:");
    let is_it = |text: &&str| text.lines().next().is_some_and(|line| line.ends_with(&start));
    let lines = listing.split("\n\n").find(is_it).expect(name).lines();
    let words = lines.filter_map(|line| Some(line.split_once('\t')?.1.split_whitespace()));
    words.map(|words| words.collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn a_trap_from_an_enclave_starts_with_lfence_and_keeps_none_of_its_registers() {
    let trap = instructions(&listing(), "trap");
    // Before it there is only the test of the ring, and its branch.
    assert_eq!(trap[2], "lfence", "{trap:?}");
    let saved =
        trap.iter().rposition(|it| it.starts_with("mov QWORD PTR [rdi") && it.ends_with("r15"));
    let after = &trap[saved.unwrap()..trap.iter().position(|it| it == "ret").unwrap()];
    let popped = ["rax", "rcx", "rdx", "rbx", "rbp", "rdi", "r12", "r13", "r14", "r15"];
    let zeroed = ["esi", "r8d", "r9d", "r10d", "r11d"].map(|name| format!("xor {name},{name}"));
    for wanted in popped.map(|name| format!("pop {name}")).into_iter().chain(zeroed) {
        assert!(after.contains(&wanted), "there is no `{wanted}` in {after:?}");
    }
}

#[test]
fn verw_comes_before_ring_3_the_guest_and_a_halt() {
    let (listing, is_verw) = (listing(), |it: &String| it.starts_with("verw "));
    assert!(instructions(&listing, "run_user").last().is_some_and(is_verw));
    let serve = instructions(&listing, "nsgx_monitor::serve");
    let halt = serve.iter().position(|it| it == "hlt").unwrap();
    assert!(is_verw(&serve[halt - 1]), "{:?}", &serve[halt - 5..halt]);
    assert_eq!(serve.iter().filter(|it| is_verw(it)).count(), 2, "the other is the guest's");
}
