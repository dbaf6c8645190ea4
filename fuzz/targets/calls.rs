//! SGX leaves from several CPUs, on the monitor's own record and shadows. The model panics when an
//! invariant breaks.

#![no_main]

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use libfuzzer_sys::fuzz_target;
use nsgx_monitor_model::FREE;
use nsgx_monitor_model::sgx::actors::{Actor, CPUS, POOL, Scene};
use nsgx_monitor_model::sgx::*;

/// A leaf with any operands. Small ones are likely, since only they name something.
fn any_op(input: &mut Unstructured<'_>) -> Result<Op> {
    let mut op: Op = zerocopy::transmute!(input.arbitrary::<[u8; size_of::<Op>()]>()?);
    if input.ratio(7, 8)? {
        op.leaf &= 0x10f;
        (op.flags, op.va_slot) = (op.flags & 0x73f, op.va_slot % 520);
        op.address = Gva(BASE + op.address.0 % (2 * SIZE));
        [op.data, op.metadata] = [op.data, op.metadata].map(|it| Gpa(FREE.0 + it.0 % (512 * PAGE)));
        [op.page, op.secs, op.va_page] =
            [op.page, op.secs, op.va_page].map(|it| EpcPage(it.0 % (MAX_PAGES + 1)));
    }
    // The audit needs two pages for itself.
    if (POOL..POOL + 2).contains(&op.page.0) {
        op.page = NOT_EPC;
    }
    Ok(op)
}

/// A step is one leaf spelled out, or the seed of what one CPU does next.
fn step(scene: &Scene, actors: &mut [Actor; CPUS], input: &mut Unstructured<'_>) -> Result<()> {
    if input.ratio(1, 16)? {
        scene.note(scene.world.encls(any_op(input)?), None);
        return Ok(());
    }
    let actor = &mut actors[input.choose_index(CPUS)?];
    actor.rng.seed(input.arbitrary::<u16>()?.into());
    actor.step();
    Ok(())
}

fuzz_target!(|bytes: &[u8]| {
    let mut input = Unstructured::new(bytes);
    let (scene, mut actors) = Scene::new(0);
    while !input.is_empty() && step(&scene, &mut actors, &mut input).is_ok() {}
    actors.into_iter().for_each(Actor::finish);
    scene.audit();
});
