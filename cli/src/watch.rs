//! What `tenantry refresh --watch` does when the files change: it rewrites the exports, and runs the user's command.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tenantry_core::{Error, Fingerprint};
use tenantry_node::{Node, files};

use crate::export;

/// How often the files are looked at.
pub(crate) const TICK: Duration = Duration::from_millis(200);
/// How long to wait before an export that could not be written is tried again.
const RETRY: Duration = Duration::from_secs(5);

/// Digests of what a stock client reads from an identity directory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Contents([Option<Fingerprint>; 3]);

impl Contents {
    pub(crate) fn of(dir: &Path) -> Self {
        Self(["cert.pem", "key.pem", "ca.pem"].map(|name| digest(&dir.join(name))))
    }
}

fn digest(path: &Path) -> Option<Fingerprint> {
    files::read(path, files::MAX_TEXT).ok().map(|bytes| Fingerprint::of(&zeroize::Zeroizing::new(bytes)))
}

pub(crate) struct Follower {
    command: Option<String>,
    /// The contents that the client is known to have.
    contents: Contents,
    /// The node's leaf and the list of exports, when the exports were last looked at.
    exported: Option<(Fingerprint, Option<Fingerprint>)>,
    failure: Option<(Instant, Error)>,
    is_command_due: bool,
    running: Option<Child>,
}

impl Follower {
    pub(crate) fn new(contents: Contents, command: Option<String>) -> Self {
        Self { command, contents, exported: None, failure: None, is_command_due: false, running: None }
    }

    pub(crate) fn step(&mut self, node: &Node) {
        let (dir, contents) = (node.dir(), Contents::of(node.dir()));
        // The node takes up a new leaf once its key is in place, and the client must not be told before that.
        let leaf = node.snapshot().credential.leaf().clone();
        if export::leaf_on_disk(dir).is_ok_and(|on_disk| on_disk == leaf) {
            let exported = Some((Fingerprint::of(leaf.der()), digest(&dir.join(export::LIST))));
            let is_retry = self.failure.as_ref().is_some_and(|(at, _)| at.elapsed() >= RETRY);
            if contents != self.contents || exported != self.exported || is_retry {
                self.is_command_due |= self.rewrite_exports(node) || contents != self.contents;
                (self.contents, self.exported) = (contents, exported);
            }
        }
        self.run_command();
    }

    /// Says whether any was rewritten.
    fn rewrite_exports(&mut self, node: &Node) -> bool {
        let mut is_any = false;
        let outcome = export::rewrite_all(node, |path| {
            tracing::info!("rewrote {}", path.display());
            is_any = true;
        });
        let before = self.failure.take().map(|(_, error)| error);
        if let Err(error) = outcome {
            if before.as_ref() != Some(&error) {
                tracing::warn!("{error}");
            }
            self.failure = Some((Instant::now(), error));
        }
        is_any
    }

    /// Only one command runs at a time. Changes that come meanwhile make it run once more.
    fn run_command(&mut self) {
        match self.running.as_mut().map(Child::try_wait) {
            Some(Ok(None)) => return,
            Some(Ok(Some(status))) if !status.success() => tracing::warn!("the --exec command failed ({status})"),
            _ => {}
        }
        self.running = None;
        if let Some(command) = self.command.as_ref().filter(|_| std::mem::take(&mut self.is_command_due)) {
            let spawned = Command::new("/bin/sh").args(["-c", command]).stdin(Stdio::null()).spawn();
            self.running = spawned.inspect_err(|error| tracing::warn!("cannot run the --exec command: {error}")).ok();
        }
    }
}
