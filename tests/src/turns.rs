//! How many tests work at once.
//!
//! The limits are here and not in the number of threads, so that a test which waits for its turn
//! does not keep a lighter one from running.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Tests wait more than they compute.
const SLOTS_PER_CORE: usize = 2;

static TAKEN: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

/// The right to use a testbed.
pub(crate) struct Slot(());

impl Slot {
    pub(crate) fn take() -> Self {
        let slots = std::thread::available_parallelism().map_or(1, usize::from) * SLOTS_PER_CORE;
        let taken = FREED.wait_while(lock(&TAKEN), |taken| *taken >= slots);
        *taken.unwrap_or_else(PoisonError::into_inner) += 1;
        Self(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *lock(&TAKEN) -= 1;
        FREED.notify_one();
    }
}

/// Tests that keep a core busy for long run one at a time. Each such test calls this before it gets
/// a testbed.
pub fn heavy() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    lock(&TURN)
}

/// A test that fails while it holds a lock must not fail the next.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
