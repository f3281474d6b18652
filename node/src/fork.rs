//! Noticing a fork, and keeping the child from holding its parent's sockets and file locks.

use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

const FREE: i32 = -1;

static WATCHING: AtomicBool = AtomicBool::new(false);
static EPOCH: AtomicU64 = AtomicU64::new(0);
/// A fixed table, because a fork handler can neither lock nor allocate.
static PRIVATE: [AtomicI32; 1024] = [const { AtomicI32::new(FREE) }; 1024];

/// A number that is higher in a forked child than it was in the parent.
pub(crate) fn epoch() -> u64 {
    if !WATCHING.load(SeqCst) && !WATCHING.swap(true, SeqCst) {
        // SAFETY: the handler lives as long as this library, and makes only async-signal-safe calls.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    EPOCH.load(SeqCst)
}

extern "C" fn in_child() {
    EPOCH.fetch_add(1, SeqCst);
    for slot in &PRIVATE {
        let descriptor = slot.swap(FREE, SeqCst);
        if descriptor != FREE {
            // SAFETY: a listed descriptor is open, and its owner sees the new epoch and never closes it again.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// A descriptor that is closed in a forked child. Only the thread that made it uses it, and that thread does not fork.
pub(crate) struct Private<T: AsRawFd> {
    inner: std::mem::ManuallyDrop<T>,
    slot: Option<&'static AtomicI32>,
    epoch: u64,
}

impl<T: AsRawFd> Private<T> {
    /// With the table full the descriptor still works; a child then keeps an unused copy until it execs or ends.
    pub(crate) fn new(inner: T) -> Self {
        let epoch = epoch();
        let slot = PRIVATE.iter().find(|slot| slot.compare_exchange(FREE, inner.as_raw_fd(), SeqCst, SeqCst).is_ok());
        Self { inner: std::mem::ManuallyDrop::new(inner), slot, epoch }
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        if self.epoch == epoch() {
            self.slot.inspect(|slot| slot.store(FREE, SeqCst));
            // SAFETY: this is the only place that drops it, and nothing reads it afterwards.
            unsafe { std::mem::ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
