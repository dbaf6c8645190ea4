//! The driver's C headers agree with `abi`: the C compiler checks assertions made from the Rust.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::io::Write as _;
use std::mem::offset_of;
use std::path::Path;
use std::process::{Command, Stdio};

use nsgx_abi::call::{self, Exit, Info, Mailbox, Op, Registers, Terms, Thread, exit, leaf, mail};

const HEADER: &str = include_str!("../../guest-driver/monitor.h");
const CALLS: &str = include_str!("../../abi/src/call.rs");

/// Pairs of a C expression and the value that it must have.
type Facts = Vec<(String, u64)>;

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Every field must be listed, or the pattern does not compile.
macro_rules! layout {
    ($facts:ident, $rust:ident, $c:literal: $($field:ident)*) => {
        let $rust { $($field: _),* } = $rust::default();
        $facts.push((format!("sizeof(struct {})", $c), size_of::<$rust>() as u64));
        $(
            let (name, size) = (stringify!($field), size_of_field(|s: &$rust| &s.$field));
            let offset = offset_of!($rust, $field);
            $facts.push((format!("__builtin_offsetof(struct {}, {name})", $c), offset as u64));
            $facts.push((format!("sizeof(((struct {} *)0)->{name})", $c), size as u64));
        )*
    };
}

macro_rules! numbers {
    ($facts:ident, $module:ident, $prefix:literal: $($name:ident)*) => {
        $($facts.push((format!("{}{}", $prefix, stringify!($name)), u64::from($module::$name)));)*
    };
}

fn numbers() -> Facts {
    let mut facts = Facts::new();
    numbers!(facts, call, "NSGX_":
        PROTOCOL VERSION INFO ENCLS ENTER FLUSH QUOTE RESIDE INTERRUPT MAX_OPS FAULT FIVE_LEVELS);
    numbers!(facts, leaf, "NSGX_LEAF_":
        ECREATE EADD EINIT EREMOVE EDBGRD EDBGWR EEXTEND ELDB ELDU EBLOCK EPA EWB ETRACK EAUG
        EMODPR EMODT LEND RECLAIM DISCARD);
    numbers!(facts, exit, "NSGX_EXIT_": EEXIT INTERRUPT EXCEPTION FAULT);
    numbers!(facts, mail, "NSGX_MAIL_": EMPTY POSTED CLAIMED DONE BOUND);
    facts
}

fn compile(header: &str, facts: &Facts) {
    let mut source = format!("#include \"{header}\"\n");
    for (expression, value) in facts {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}: {value}\");")
            .unwrap();
    }
    let mut cc = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../guest-driver"))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("cc runs");
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = cc.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn monitor_header_has_the_rust_numbers() {
    compile("monitor.h", &numbers());
}

#[test]
fn every_number_on_either_side_is_compared() {
    let compared: BTreeSet<_> = numbers().into_iter().map(|(name, _)| name).collect();
    let defined: BTreeSet<_> = HEADER
        .lines()
        .filter_map(|line| Some(line.strip_prefix("#define ")?.split_once('\t')?.0.to_owned()))
        .collect();
    assert_eq!(defined, compared);
    assert_eq!(CALLS.matches("pub const ").count(), compared.len());
}

#[test]
fn monitor_header_has_the_rust_layouts() {
    let mut facts = Facts::new();
    layout!(facts, Info, "nsgx_info":
        epc_base boot_pages max_pages attributes xfrm miscselect valid_pages shadow_faults lent_pages
        reserved);
    layout!(facts, Op, "nsgx_op":
        leaf status page secs address flags data metadata va_page va_slot measure value);
    layout!(facts, Registers, "nsgx_registers":
        rax rcx rdx rbx rsp rbp rsi rdi r8 r9 r10 r11 r12 r13 r14 r15 rflags rip fs_base gs_base);
    layout!(facts, Exit, "nsgx_exit": reason vector error_code address);
    layout!(facts, Thread, "nsgx_thread":
        registers exit page_table space generation flush_start flush_end secs flags slice reserved);
    layout!(facts, Terms, "nsgx_terms": watch mask patience slice);
    layout!(facts, Mailbox, "nsgx_mailbox": thread state recalled terms answered);
    compile("monitor.h", &facts);
}

#[test]
fn ioctls_keep_their_numbers_and_fit_the_evidence() {
    let facts = [
        ("NSGX_REPORT_SIZE", size_of::<nsgx_abi::sgx::Report>() as u64),
        ("NSGX_EVIDENCE_SIZE", size_of::<nsgx_abi::evidence::Evidence>() as u64),
        ("NSGX_IOC_QUOTE", 0xc8d0_a480),
        ("NSGX_IOC_QUOTE_WITH_RECEIPT", 0xe578_a483),
        ("NSGX_CERTIFICATES_SIZE", nsgx_abi::evidence::MAX_CERTIFICATES as u64),
        ("NSGX_IOC_ENTER", 0x4040_a481),
        ("NSGX_IOC_ENTER_AT_DESK", 0x4058_a482),
    ];
    compile("uapi/nsgx.h", &facts.map(|(name, value)| (name.to_owned(), value)).to_vec());
}
