//! Each scenario gets a VM of its own.

mod addresses;
mod enclaves;
mod hosts;
mod leaks;
mod mailbox;
mod mappings;
mod ownership;
mod races;
mod tables;
mod threads;

macro_rules! scenarios {
    ($($scenario:path),* $(,)?) => { &[$((stringify!($scenario), $scenario)),*] };
}

pub const ALL: &[(&str, fn())] = scenarios![
    addresses::no_address_argument_reaches_what_is_not_the_guests,
    addresses::a_page_list_ends_with_its_page,
    addresses::a_calling_area_may_be_given_away,
    enclaves::illegal_instructions_fault,
    enclaves::odd_flags_and_vmgexit_do_no_harm,
    enclaves::a_corrupt_ssa_is_refused_or_tamed,
    enclaves::vector_state_does_not_pass_between_enclaves,
    enclaves::protection_keys_work_and_do_not_pass_between_entries,
    hosts::hv_before_every_instruction_changes_nothing,
    hosts::signals_while_the_monitor_signs,
    hosts::a_hv_while_the_monitor_signs,
    hosts::no_signal_on_the_way_in_is_lost,
    hosts::the_processor_refuses_other_injections,
    hosts::a_vc_just_after_pvalidate,
    hosts::forced_vc,
    hosts::forced_nmi,
    hosts::forced_int_0x80,
    hosts::a_machine_check_in_the_monitor,
    hosts::a_machine_check_in_an_enclave,
    hosts::a_machine_check_in_the_doorbell,
    hosts::the_guest_run_out_of_turn_gets_right_answers,
    hosts::a_swapped_epc_page,
    hosts::a_dropped_psp_message_ends_key_requests,
    hosts::a_replayed_psp_message_ends_key_requests,
    hosts::a_reordered_psp_message_ends_key_requests,
    hosts::an_enclave_runs_if_sgx_is_on,
    leaks::nothing_secret_is_visible,
    leaks::print_what_the_keys_make,
    mailbox::a_mailbox_that_comes_to_name_another_enclave_runs_one,
    mailbox::a_mailbox_that_comes_to_name_another_process_reaches_one,
    mailbox::a_replayed_post_runs_nothing_twice,
    mailbox::a_swapped_mailbox_fails_the_call_and_frees_the_thread,
    mailbox::a_desk_reaches_only_what_it_is_bound_to,
    mailbox::two_residents_answer_once_and_neither_holds_the_page,
    mappings::no_code_is_writable_and_each_stack_has_a_guard,
    mappings::an_enclave_runs_with_no_secret_mapped,
    ownership::pages_are_zeroed_and_closed_as_they_change_hands,
    ownership::only_a_plain_vmpl1_vmsa_is_taken,
    ownership::a_mapped_page_is_withdrawn_when_it_changes_hands,
    races::two_host_pages_are_never_valid_at_one_address,
    races::a_page_swapped_while_it_is_lent_is_closed_or_refused,
    races::a_vmsa_changed_during_its_check_is_still_vmpl1,
    races::arguments_changed_during_a_call_are_still_checked,
    tables::forged_page_tables_open_nothing,
    threads::a_running_thread_holds_its_tcs_and_pages,
    threads::a_withheld_ipi_only_delays_a_change_of_owner,
    threads::a_thread_that_is_called_out_takes_an_aex,
    threads::a_replaced_vmsa_gets_no_answer,
    threads::one_vmpl0_vmsa_on_two_vcpus,
];
