//! Keeps one tenant's long step from leaving the other tenants' sockets unwatched.
//!
//! Only one of the runtime's idle threads waits on the sockets. If that thread then starts a long step, the others sleep
//! on, and nobody notices new input. So a thread that has been running for a while makes this one wake another.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tenantry_core::{ErrorKind, Result};
use tokio::runtime::Handle;

use crate::engine::Shards;

const INTERVAL: Duration = Duration::from_millis(3);
/// The interval while at most one tenant is connected, which can keep nobody else waiting.
const IDLE_INTERVAL: Duration = Duration::from_millis(100);

/// The thread ends when the shards are dropped.
pub(crate) fn start(shards: &Arc<Shards>, runtime: &Handle) -> Result<()> {
    let (shards, runtime) = (Arc::downgrade(shards), runtime.clone());
    let watch = move || {
        let metrics = runtime.metrics();
        let mut counts = vec![0; metrics.num_workers()];
        while let Some(is_needed) = shards.upgrade().map(|shards| shards.has_several_tenants()) {
            thread::sleep(if is_needed { INTERVAL } else { IDLE_INTERVAL });
            let mut is_stuck = false;
            for (worker, earlier) in counts.iter_mut().enumerate() {
                // The count is even while a thread runs, and does not change until it sleeps.
                let count = metrics.worker_park_unpark_count(worker);
                is_stuck |= count.is_multiple_of(2) && count == std::mem::replace(earlier, count);
            }
            if is_stuck && is_needed {
                runtime.spawn(async {});
            }
        }
    };
    let started = thread::Builder::new().name("watchdog".into()).spawn(watch);
    started.map(drop).map_err(|error| ErrorKind::Io.because(format!("cannot start threads: {error}")))
}
