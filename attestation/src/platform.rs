//! What differs between a target that has Rust's standard library and one that has only `alloc`.

pub(crate) use alloc::boxed::Box;
pub(crate) use alloc::string::{String, ToString};
pub(crate) use alloc::vec::Vec;

pub use system::SystemTime;
pub(crate) use system::{LazyLock, Mutex, OnceLock, locked, once};

/// The machine's clock, where Rust can read one.
pub(crate) fn clock() -> Option<SystemTime> {
    cfg_select! {
        any(target_os = "none", target_family = "wasm") => None,
        _ => Some(SystemTime::now()),
    }
}

#[cfg(not(target_os = "none"))]
mod system {
    pub use std::sync::{LazyLock, Mutex, OnceLock};
    use std::sync::{MutexGuard, PoisonError};
    pub use std::time::SystemTime;

    pub fn locked<T>(lock: &Mutex<T>) -> MutexGuard<'_, T> {
        lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
        cell.get_or_init(make)
    }
}

#[cfg(target_os = "none")]
mod system {
    use core::ops::Add;
    use core::time::Duration;

    pub use spin::{Lazy as LazyLock, Mutex, Once as OnceLock};

    pub fn locked<T>(lock: &Mutex<T>) -> spin::MutexGuard<'_, T> {
        lock.lock()
    }

    pub fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
        cell.call_once(make)
    }

    /// As much of the standard library's as the verifier needs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub struct SystemTime(Duration);

    #[expect(missing_docs, reason = "they are the standard library's")]
    impl SystemTime {
        pub const UNIX_EPOCH: Self = Self(Duration::ZERO);

        pub fn checked_sub(&self, span: Duration) -> Option<Self> {
            self.0.checked_sub(span).map(Self)
        }

        pub fn duration_since(&self, earlier: Self) -> Result<Duration, Duration> {
            self.0.checked_sub(earlier.0).ok_or_else(|| earlier.0 - self.0)
        }
    }

    impl Add<Duration> for SystemTime {
        type Output = Self;

        fn add(self, span: Duration) -> Self {
            Self(self.0 + span)
        }
    }
}
