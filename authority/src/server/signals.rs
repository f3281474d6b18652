//! Waiting for the operator to stop a process.

use tenantry_core::Result;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::Error;

/// SIGXFSZ, for which tokio has no name. Its number is the same on Linux, macOS and the BSDs, except on MIPS.
const FILE_TOO_LARGE: SignalKind = SignalKind::from_raw(25);

/// SIGINT and SIGTERM, caught from the moment this is made. Use it outside any async runtime.
pub struct Signals {
    runtime: Runtime,
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// Starts catching both, and ignoring the signals that would end the process by accident.
    ///
    /// A closed terminal and log rotation send SIGHUP, SIGUSR1 or SIGUSR2. The audit log follows a rotation without
    /// them. With SIGXFSZ ignored, a write past `ulimit -f` fails like one to a full disk.
    pub fn catch() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(Error::cannot_start)?;
        let caught = runtime.block_on(async {
            // tokio leaves its handler installed after the listener is dropped.
            for kind in [SignalKind::hangup(), SignalKind::user_defined1(), SignalKind::user_defined2(), FILE_TOO_LARGE]
            {
                drop(signal(kind)?);
            }
            Ok((signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
        });
        let (interrupt, terminate) = caught.map_err(Error::cannot_start)?;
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
