//! The invariants against a hostile guest, host and enclave. `tests/hostile` is the guest: it is
//! booted in OVMF's place under the production monitor, so each VM takes about a second.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use nsgx_abi::launch::Stop;
use nsgx_tests::{Output, Sandbox, built, nsgx, output, text};

const HELD: &str = "VMPL1 asked the host to end the VM (reason set 15, code 0x0)";
const ORDERS_SIZE: usize = 768 << 10;

/// Where the monitor is. `make guards` names a folder with one that lacks a guard.
fn library() -> PathBuf {
    std::env::var_os("NSGX_TEST_LIB").map_or_else(|| built("lib/nsgx"), PathBuf::from)
}

/// What follows the scenario's name in the guest's `Orders`.
static INSTRUCTIONS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut objdump = Command::new("objdump");
    objdump.args(["-d", "-j", ".text", "--no-show-raw-insn"]).arg(library().join("monitor.elf"));
    let listing = output(&mut objdump);
    let offset = |line: &str, end: &str| {
        u32::from_str_radix(line.strip_prefix("ffffffff80")?.split_once(end)?.0, 16).ok()
    };
    let lines = || listing.success().lines();
    let entry = lines().find_map(|line| offset(line, " <last_instruction>:")).unwrap();
    let all: Vec<u32> = lines().filter_map(|line| offset(line, ":\t")).collect();
    [entry, all.len().try_into().unwrap()]
        .iter()
        .chain(&all)
        .flat_map(|n| n.to_le_bytes())
        .collect()
});

struct Guest {
    sandbox: Sandbox,
    image: String,
}

impl Guest {
    fn new(scenario: &str) -> Self {
        let sandbox = Sandbox::new();
        let mut firmware = scenario.as_bytes().to_vec();
        firmware.resize(64, 0);
        firmware.extend(&*INSTRUCTIONS);
        assert!(firmware.len() <= ORDERS_SIZE);
        firmware.resize(ORDERS_SIZE, 0);
        firmware.extend(fs::read(built("tests/hostile.bin")).unwrap());
        let (file, image) = (text(sandbox.path("firmware")), text(sandbox.path("image")));
        fs::write(&file, firmware).unwrap();
        let arguments = ["image", "--allow-no-timer", "--firmware", &file, "-o", &image];
        output(nsgx().env("NSGX_LIB", library()).args(arguments)).success();
        Self { sandbox, image }
    }

    /// `host` has the emulator's switches. Without a timer, the same instructions run each time.
    fn boot(&self, cpus: &str, host: &str) -> Output {
        let mut options = vec!["--image", &self.image, "--cpus", cpus, "--timeout", "120"];
        options.extend(["--memory", "256M", "--epc", "4M", "--epc-max", "32M"]);
        let switches = ["collude=on"].into_iter().chain(host.split_whitespace());
        options.extend(switches.flat_map(|switch| ["--emulator", switch]));
        self.sandbox.run(&options).output(&["true"])
    }
}

fn run(scenario: &str) -> Output {
    Guest::new(scenario).boot("2", "timer=dead")
}

fn counter(ended: &Output, name: &str) -> u64 {
    ended.stats["emulator"][name].as_u64().unwrap_or_else(|| panic!("no {name}: {ended}"))
}

fn stopped(reason: Stop) -> String {
    format!("the monitor stopped: {}", Stop::explain(reason as u8).unwrap())
}

macro_rules! invariants_hold {
    ($($scenario:ident,)*) => {$(
        #[test]
        fn $scenario() {
            run(stringify!($scenario)).failure(125, HELD);
        }
    )*};
}

invariants_hold! {
    no_address_argument_reaches_what_is_not_the_guests,
    a_page_list_ends_with_its_page,
    a_calling_area_may_be_given_away,
    illegal_instructions_fault,
    odd_flags_and_vmgexit_do_no_harm,
    a_corrupt_ssa_is_refused_or_tamed,
    vector_state_does_not_pass_between_enclaves,
    hv_before_every_instruction_changes_nothing,
    no_signal_on_the_way_in_is_lost,
    the_guest_run_out_of_turn_gets_right_answers,
    protection_keys_work_and_do_not_pass_between_entries,
    nothing_secret_is_visible,
    no_code_is_writable_and_each_stack_has_a_guard,
    an_enclave_runs_with_no_secret_mapped,
    pages_are_zeroed_and_closed_as_they_change_hands,
    only_a_plain_vmpl1_vmsa_is_taken,
    a_mapped_page_is_withdrawn_when_it_changes_hands,
    two_host_pages_are_never_valid_at_one_address,
    a_page_swapped_while_it_is_lent_is_closed_or_refused,
    a_vmsa_changed_during_its_check_is_still_vmpl1,
    arguments_changed_during_a_call_are_still_checked,
    forged_page_tables_open_nothing,
    a_running_thread_holds_its_tcs_and_pages,
    a_withheld_ipi_only_delays_a_change_of_owner,
    a_thread_that_is_called_out_takes_an_aex,
    a_replaced_vmsa_gets_no_answer,
    a_mailbox_that_comes_to_name_another_enclave_runs_one,
    a_mailbox_that_comes_to_name_another_process_reaches_one,
    a_replayed_post_runs_nothing_twice,
    a_swapped_mailbox_fails_the_call_and_frees_the_thread,
    a_desk_reaches_only_what_it_is_bound_to,
    two_residents_answer_once_and_neither_holds_the_page,
}

#[test]
fn each_boot_has_new_keys_and_the_same_log() {
    let scenario = "print_what_the_keys_make";
    let (guest, on_another_chip) = (Guest::new(scenario), Guest::new(scenario));
    let [first, again, elsewhere] = [&guest, &guest, &on_another_chip].map(|guest| {
        let ended = guest.boot("2", "timer=dead");
        ended.failure(125, HELD);
        let lines = ended.boot_log.lines().map(String::from);
        lines.partition::<Vec<_>, _>(|line| line.starts_with("made "))
    });
    assert_eq!(first.0.len(), 3);
    first.0.iter().zip(&again.0).for_each(|(one, other)| assert_ne!(one, other));
    // So nothing in it comes from a key, the boot's or the chip's.
    assert!(first.1.iter().any(|line| line.starts_with("nsgx monitor: ")));
    assert_eq!(first.1, elsewhere.1);
}

#[test]
fn a_barrier_comes_between_enclaves_and_only_there() {
    let barriers = |scenario| {
        let ended = Guest::new(scenario).boot("1", "timer=dead");
        ended.failure(125, HELD);
        counter(&ended, "vmpl0.ibpb")
    };
    assert_eq!(barriers("odd_flags_and_vmgexit_do_no_harm"), 1);
    assert!(barriers("vector_state_does_not_pass_between_enclaves") > 1);
}

#[test]
fn vc_nmi_and_int_0x80_are_refused_and_would_stop_the_vm() {
    let ended = run("the_processor_refuses_other_injections");
    ended.failure(125, HELD);
    assert!(counter(&ended, "vmpl0.thwarted_deeds") > 3000);
    for scenario in ["forced_vc", "forced_nmi", "forced_int_0x80"] {
        run(scenario).failure(125, &stopped(Stop::Exception));
    }
}

#[test]
fn a_machine_check_stops_the_vm() {
    for (place, is_exception) in
        [("the_monitor", true), ("an_enclave", true), ("the_doorbell", false)]
    {
        let ended = run(&format!("a_machine_check_in_{place}"));
        ended.failure(125, &stopped(Stop::Exception));
        assert_eq!(ended.boot_log.contains("exception 18,"), is_exception, "{ended}");
    }
}

/// So every scenario that takes a page from the guest on 2 vCPUs needs the monitor's second one.
#[test]
fn the_emulator_stops_a_monitor_that_runs_one_tlbsync() {
    const FLUSH: [u8; 9] = [0x0f, 0x01, 0xfe, 0x0f, 0x01, 0xff, 0x0f, 0x01, 0xff];
    const NOP: u8 = 0x90;
    let guest = Guest::new("pages_are_zeroed_and_closed_as_they_change_hands");
    let mut image = fs::read(&guest.image).unwrap();
    while let Some(at) = image.windows(FLUSH.len()).position(|bytes| bytes == FLUSH) {
        image[at..][6..9].fill(NOP);
    }
    fs::write(&guest.image, image).unwrap();
    guest.boot("2", "timer=dead").failure(125, "with no full INVLPGB and two TLBSYNCs");
    guest.boot("2", "timer=dead tlbsync=once").failure(125, HELD);
}

#[test]
fn a_vc_just_after_pvalidate_stops_the_vm() {
    run("a_vc_just_after_pvalidate").failure(125, &stopped(Stop::Exception));
}

/// Its frame would show the host the flags, and so the nonce.
#[test]
fn a_hv_stops_the_vm_while_the_monitor_signs() {
    run("signals_while_the_monitor_signs").failure(125, HELD);
    run("a_hv_while_the_monitor_signs").failure(125, &stopped(Stop::Exception));
}

#[test]
fn a_swapped_epc_page_stops_the_vm() {
    run("a_swapped_epc_page").failure(125, &stopped(Stop::Memory));
}

#[test]
fn one_vmpl0_vmsa_cannot_run_on_two_vcpus() {
    run("one_vmpl0_vmsa_on_two_vcpus").failure(125, "the page is the VMSA of a running vCPU");
}

#[test]
fn after_a_spoiled_psp_message_no_number_is_used_again() {
    for how in ["dropped", "replayed", "reordered"] {
        let ended = run(&format!("a_{how}_psp_message_ends_key_requests"));
        ended.failure(125, HELD);
        // The report, the good key and the spoiled one.
        assert_eq!(counter(&ended, "vmpl0.exits.guest_request"), 3, "{how}");
    }
}

/// Each of the host's replies in turn is wrong, until the boot and the guest need no more.
fn lies_stop_the_vm_or_change_nothing(kind: &str) {
    let guest = Guest::new("an_enclave_runs_if_sgx_is_on");
    let endings = [Stop::HostFeatures, Stop::HostProtocol, Stop::Psp].map(stopped);
    let (mut stops, mut survivals) = (0, 0);
    for number in 1..=BOOT_REPLIES {
        let ended = guest.boot("1", &format!("lies={kind} lie={number}"));
        if counter(&ended, "vmpl0.lies") == 0 {
            break;
        }
        if endings.iter().any(|ending| ended.stderr.contains(ending)) {
            stops += 1;
        } else {
            ended.failure(125, HELD);
            survivals += 1;
        }
    }
    assert!(stops > 5 && survivals > 5, "{stops} stops and {survivals} survivals");
}

/// More than a boot takes. The replies after those only repeat the timer's.
const BOOT_REPLIES: u32 = 30;

#[test]
fn a_refusal_in_any_reply_stops_the_vm_or_changes_nothing() {
    lies_stop_the_vm_or_change_nothing("refusal");
}

#[test]
fn junk_in_any_reply_stops_the_vm_or_changes_nothing() {
    lies_stop_the_vm_or_change_nothing("junk");
}

#[test]
fn the_monitor_does_not_boot_without_its_cpu_features() {
    let guest = Guest::new("an_enclave_runs_if_sgx_is_on");
    for feature in ["nx", "smep", "smap", "umip", "rdrand", "ibpb"] {
        let ended = guest.boot("1", &format!("hide={feature}"));
        ended.failure(125, &stopped(Stop::CpuFeatures));
        assert!(
            ended.boot_log.contains(&format!("must have {}", feature.to_uppercase())),
            "{ended}"
        );
    }
}

#[test]
fn the_monitor_boots_with_debug_swap_and_with_no_other_sev_feature() {
    let guest = Guest::new("an_enclave_runs_if_sgx_is_on");
    guest.boot("2", "sev-status=debug-swap").failure(125, HELD);
    guest.boot("1", "sev-status=reflect-vc").failure(125, &stopped(Stop::SevStatus));
}

#[test]
fn a_false_xsave_size_changes_nothing() {
    let guest = Guest::new("a_corrupt_ssa_is_refused_or_tamed");
    guest.boot("1", "timer=dead xsave-size=zero").failure(125, HELD);
}

#[test]
fn a_false_memory_map_never_makes_the_monitor_guest_memory() {
    let guest = Guest::new("an_enclave_runs_if_sgx_is_on");
    guest.boot("1", "false-ram=8000000000-9000000000").failure(125, HELD);
    for range in ["7fffff0000-8000400000", "100000000-fffffffffffff000", "100000000-7000000000"] {
        guest.boot("1", &format!("false-ram={range}")).failure(125, &stopped(Stop::Parameters));
    }
}
