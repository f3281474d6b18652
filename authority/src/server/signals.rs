//! Waiting for the operator to stop a process.

use tenantry_core::Result;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::cannot_start;

/// SIGINT and SIGTERM, caught from the moment this is made. Use it outside any async runtime.
pub struct Signals {
    runtime: Runtime,
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// Starts catching both.
    pub fn catch() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
        let caught =
            runtime.block_on(async { Ok((signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)) });
        let (interrupt, terminate) = caught.map_err(cannot_start)?;
        Ok(Self { runtime, interrupt, terminate })
    }

    /// Blocks until one of them has arrived.
    pub fn wait(mut self) {
        self.runtime.block_on(async {
            tokio::select! {
                _ = self.interrupt.recv() => {}
                _ = self.terminate.recv() => {}
            }
        });
    }
}
