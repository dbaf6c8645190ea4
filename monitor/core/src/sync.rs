//! What CPUs share.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ops::Deref;

use nsgx_abi::launch::Stop;
use zerocopy::FromZeros;

use crate::Hardware;

/// An atomic or a lock, each use of which is a point at which a model may run another CPU.
#[derive(FromZeros)]
#[repr(transparent)]
pub struct Shared<H, T>(PhantomData<fn() -> H>, T);

pub type Lock<H, T> = Shared<H, spin::mutex::SpinMutex<T, <H as Hardware>::Relax>>;

impl<H, T: Default> Default for Shared<H, T> {
    fn default() -> Self {
        Self(PhantomData, T::default())
    }
}

impl<H: Hardware, T> Deref for Shared<H, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        H::interleave();
        &self.1
    }
}

pub fn lock<H: Hardware, T>(value: T) -> Lock<H, T> {
    Shared(PhantomData, value.into())
}

/// Waits for another CPU.
pub fn wait_while<H: Hardware>(condition: impl Fn() -> bool) {
    while condition() {
        <H::Relax as spin::RelaxStrategy>::relax();
    }
}

/// A table whose size the host has chosen. All are made at boot, so no call can run out of memory.
pub fn zeroed<H: Hardware, T: FromZeros>(count: u64) -> Box<[T]> {
    let table = usize::try_from(count).ok().and_then(|n| <[T]>::new_box_zeroed_with_elems(n).ok());
    table.unwrap_or_else(|| H::stop(Stop::Parameters))
}
