//! The system's allocator, with each block charged to an [`Account`].
//!
//! The egress process serves every session from one heap, and most of its buffers are inside libraries.
//! Counting here is the only way to learn which session holds the memory.
//!
//! A block ends in the number of the account that was current when the block was made, so the block is
//! credited to that account whichever thread frees it. This is a crate of its own so that it is optimised
//! in debug builds too.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    future::poll_fn,
    sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
};

type Number = u16;

/// Blocks that are made outside any account are not counted.
const NOBODY: Number = 0;
const ACCOUNTS: usize = 1 << 14;
const LEFT_OVER_BYTES: isize = 1 << 20;
const MAX_UNBOOKED_BYTES: isize = 1 << 18;

#[global_allocator]
static ALLOCATOR: Charging = Charging;
static BALANCES: [AtomicIsize; ACCOUNTS] = [const { AtomicIsize::new(0) }; ACCOUNTS];
static IS_OPEN: [AtomicBool; ACCOUNTS] = [const { AtomicBool::new(false) }; ACCOUNTS];

thread_local! {
    static CURRENT: Cell<Number> = const { Cell::new(NOBODY) };
    /// The current account's bytes that are not in its balance yet. Threads that share a balance slow each other.
    static UNBOOKED: Cell<isize> = const { Cell::new(0) };
}

pub struct Account(Number);

impl Account {
    /// `None` if all accounts are open. A closed account is opened again once its blocks are freed, but for
    /// the few that a library may keep for good.
    pub fn open() -> Option<Self> {
        let take = |&it: &usize| {
            BALANCES[it].load(Relaxed) < LEFT_OVER_BYTES && !IS_OPEN[it].swap(true, Relaxed)
        };
        (1..ACCOUNTS).find(take).map(|number| Self(number as Number))
    }

    pub fn bytes(&self) -> usize {
        BALANCES[usize::from(self.0)].load(Relaxed).max(0).unsigned_abs()
    }

    /// Charges this account with what `work` allocates.
    pub fn charge<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        charged_to(self.0, work)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        IS_OPEN[usize::from(self.0)].store(false, Relaxed);
    }
}

/// For a task that is about to be spawned: charges the caller's account with what `work` allocates.
pub fn inherit<F: Future>(work: F) -> impl Future<Output = F::Output> {
    charged_to(CURRENT.get(), work)
}

/// For what outlives its caller, such as a cache: charges nobody with what `work` allocates.
pub fn uncharged<T>(work: impl FnOnce() -> T) -> T {
    with_current(NOBODY, work)
}

fn charged_to<F: Future>(account: Number, work: F) -> impl Future<Output = F::Output> {
    let mut work = Box::pin(work);
    poll_fn(move |context| with_current(account, || work.as_mut().poll(context)))
}

fn with_current<T>(account: Number, work: impl FnOnce() -> T) -> T {
    struct Restore(Number);
    impl Drop for Restore {
        fn drop(&mut self) {
            switch_to(self.0);
        }
    }
    let _restore = Restore(switch_to(account));
    work()
}

/// Returns the account that was current.
fn switch_to(account: Number) -> Number {
    let before = CURRENT.replace(account);
    add_to_balance(before, UNBOOKED.take());
    before
}

struct Charging;

fn book(account: Number, bytes: isize) {
    if account != CURRENT.get() {
        return add_to_balance(account, bytes);
    }
    UNBOOKED.set(UNBOOKED.get() + bytes);
    if UNBOOKED.get().abs() > MAX_UNBOOKED_BYTES {
        add_to_balance(account, UNBOOKED.take());
    }
}

fn add_to_balance(account: Number, bytes: isize) {
    if account != NOBODY && bytes != 0 {
        BALANCES[usize::from(account)].fetch_add(bytes, Relaxed);
    }
}

/// The layout of a block of `size` bytes that is followed by an account's number.
fn with_number(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size + size_of::<Number>(), align).ok()
}

/// # Safety
///
/// `block` is null, or has the layout [`with_number`] for `size`.
unsafe fn debit(block: *mut u8, size: usize, account: Number) -> *mut u8 {
    if !block.is_null() {
        // SAFETY: the block has room for the number after its first `size` bytes.
        unsafe { block.add(size).cast::<Number>().write_unaligned(account) };
        book(account, size.cast_signed());
    }
    block
}

/// Returns a block's real layout, and its account.
///
/// # Safety
///
/// [`Charging`] has made `block` for `layout`.
unsafe fn inspect(block: *mut u8, layout: Layout) -> (Layout, Number) {
    let size = layout.size() + size_of::<Number>();
    // SAFETY: this layout was valid when the block was made, and `debit` then wrote the number.
    unsafe {
        let account = block.add(layout.size()).cast::<Number>().read_unaligned();
        (Layout::from_size_align_unchecked(size, layout.align()), account)
    }
}

// SAFETY: every block is the system allocator's, with the alignment that was asked for and more room.
unsafe impl GlobalAlloc for Charging {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(real) = with_number(layout.size(), layout.align()) else {
            return std::ptr::null_mut();
        };
        // SAFETY: `real` is not empty, and is the layout that `debit` expects.
        unsafe { debit(System.alloc(real), layout.size(), CURRENT.get()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(real) = with_number(layout.size(), layout.align()) else {
            return std::ptr::null_mut();
        };
        // SAFETY: as in `alloc`.
        unsafe { debit(System.alloc_zeroed(real), layout.size(), CURRENT.get()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller has got `block` from this allocator, for `layout`.
        unsafe {
            let (real, account) = inspect(block, layout);
            book(account, -layout.size().cast_signed());
            System.dealloc(block, real);
        }
    }

    /// A block stays in its account as it grows.
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let Some(wanted) = with_number(size, layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: the caller has got `block` from this allocator, for `layout`. `wanted` is a valid
        // layout, and the one that `debit` expects.
        unsafe {
            let (real, account) = inspect(block, layout);
            let moved = debit(System.realloc(block, real, wanted.size()), size, account);
            if !moved.is_null() {
                book(account, -layout.size().cast_signed());
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Poll, Waker},
    };

    use super::*;

    fn finish<T>(work: impl Future<Output = T>) -> T {
        match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => output,
            Poll::Pending => panic!("the work waits"),
        }
    }

    #[test]
    fn a_block_is_its_makers_until_it_is_freed_wherever_that_happens() {
        let [maker, other] = [(); 2].map(|()| Account::open().unwrap());
        let task = finish(maker.charge(async { [inherit(async { vec![7u8; 1000] })] }));
        let mut block = finish(other.charge(task.into_iter().next().unwrap()));
        assert_eq!((maker.bytes(), other.bytes()), (1000, 0));

        finish(other.charge(async { block.reserve_exact(4000) }));
        assert_eq!((maker.bytes(), other.bytes()), (5000, 0));
        assert_eq!(block, [7; 1000]);

        let _shared = finish(maker.charge(async { uncharged(|| vec![0u8; 64]) }));
        std::thread::spawn(move || drop(block)).join().unwrap();
        assert_eq!(maker.bytes(), 0);
    }
}
