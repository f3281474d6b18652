//! The engine's lock. Whoever releases it wakes the connections, and the store, that were given work.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use tenantry_node::now_millis;

use super::{Engine, Throttle};

/// A tenant that holds the lock for longer than this then has to back off.
const LONG_HOLD: Duration = Duration::from_millis(2);

pub(crate) struct EngineLock {
    engine: Mutex<Engine>,
    /// The thread that takes the engine's batches.
    pub(crate) writer: OnceLock<Thread>,
}

pub(crate) struct Locked<'a> {
    /// `None` only while this is dropped.
    engine: Option<MutexGuard<'a, Engine>>,
    lock: &'a EngineLock,
    /// The tenant that backs off if the lock is held for long, and when it took the lock.
    payer: Option<(Arc<Throttle>, Instant)>,
}

impl EngineLock {
    pub(crate) fn new(engine: Engine) -> Self {
        Self { engine: Mutex::new(engine), writer: OnceLock::new() }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.engine.is_poisoned()
    }

    /// # Panics
    ///
    /// If an earlier holder did. The engine's state is then unknown, so the broker stops.
    pub(crate) fn lock(&self) -> Locked<'_> {
        let now = now_millis();
        let mut engine = self.engine.lock().expect("the routing engine has failed");
        engine.set_clock(now);
        Locked { engine: Some(engine), lock: self, payer: None }
    }

    /// Locks for a tenant, which afterwards backs off for as long as it has kept other tenants waiting.
    pub(super) fn lock_for(&self, throttle: &Arc<Throttle>) -> Locked<'_> {
        let mut locked = self.lock();
        locked.payer = locked.has_several_tenants().then(|| (throttle.clone(), Instant::now()));
        locked
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        self.engine.as_ref().expect("held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("held until dropped")
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Some(mut engine) = self.engine.take().filter(|_| !std::thread::panicking()) else { return };
        engine.flush();
        let (wakes, is_urgent) = (engine.take_wakes(), engine.is_batch_urgent());
        drop(engine);
        if let Some((throttle, since)) = self.payer.as_ref().filter(|(_, since)| since.elapsed() > LONG_HOLD) {
            throttle.back_off(Instant::now(), since.elapsed());
        }
        wakes.iter().for_each(|wake| wake.notify_one());
        if let Some(writer) = self.lock.writer.get().filter(|_| is_urgent) {
            writer.unpark();
        }
    }
}
