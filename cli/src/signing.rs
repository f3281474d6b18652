//! The commands that sign, verify, seal and log in.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use tenantry_core::message::{BodyDigest, MAX_SIGNATURE};
use tenantry_core::seal::{MAX_BODY, MAX_SEALED};
use tenantry_core::{Error, ErrorKind, Fingerprint, Leaf, Result};
use tenantry_node::Node;
use tenantry_node::files::{self, MAX_TEXT, cannot};
use tenantry_node::signing::Recipient;

use crate::args::note;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print a signature of a file for one destination
    #[command(after_help = "Example:\n  tenantry sign --dir ids/a1 --dest T.acme.orders order.json > order.sig")]
    Sign(Message),
    /// Check a file's signature, and print its signer as tenant|region|agent
    #[command(
        after_help = "Example:\n  tenantry verify --dir ids/a2 --dest T.acme.orders --signature-file order.sig order.json"
    )]
    Verify {
        #[command(flatten)]
        message: Message,
        /// The signature
        #[arg(long, required_unless_present = "signature_file", conflicts_with = "signature_file")]
        signature: Option<String>,
        /// A file that holds the signature
        #[arg(long, value_name = "FILE")]
        signature_file: Option<PathBuf>,
        #[command(flatten)]
        age: Age,
    },
    /// Encrypt and sign a file, to standard output
    #[command(
        after_help = "Example:\n  tenantry seal --dir ids/a1 --dest T.acme.orders --to-group workers order.json > order.sealed"
    )]
    Seal {
        #[command(flatten)]
        identity: Identity,
        /// The queue or topic that the message is for
        #[arg(long)]
        dest: String,
        /// Who can open it: REGION/AGENT in your own tenant and region, or a certificate file
        #[arg(long, value_name = "RECIPIENT", required_unless_present = "to_group", num_args = 1..)]
        to: Vec<PathBuf>,
        /// A group whose present and future members can open it: GROUP of your own tenant, or TENANT/GROUP.
        /// Repeat it for several
        #[arg(long, value_name = "GROUP")]
        to_group: Vec<String>,
        /// The body, or - for standard input
        file: Option<PathBuf>,
    },
    /// Verify and decrypt a sealed file, to standard output; the signer goes to standard error
    #[command(after_help = "Example:\n  tenantry unseal --dir ids/a2 --dest T.acme.orders order.sealed")]
    Unseal {
        #[command(flatten)]
        message: Message,
        #[command(flatten)]
        age: Age,
    },
    /// Print a BlazingMQ credential, good for one use within 60 seconds
    #[command(after_help = "Example:\n  tenantry login --dir ids/a1 --audience bmq-east-1")]
    Login {
        #[command(flatten)]
        identity: Identity,
        /// The broker's audience setting
        #[arg(long)]
        audience: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Identity {
    /// The identity directory
    #[arg(long)]
    dir: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct Message {
    #[command(flatten)]
    identity: Identity,
    /// The queue or topic that the message is for
    #[arg(long)]
    dest: String,
    /// The file, or - for standard input
    file: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct Age {
    /// Refuse a message that was signed longer ago than this
    #[arg(long, value_name = "SECONDS")]
    max_age: Option<u64>,
}

impl Identity {
    /// These commands work from the directory as it is. `tenantry refresh` brings it up to date.
    fn open(&self) -> Result<Node> {
        crate::identity::open(&self.dir)
    }
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Sign(Message { identity, dest, file }) => {
            print_line(identity.open()?.sign_digest(digest(&file)?, &dest)?)
        }
        Command::Verify { message: Message { identity, dest, file }, signature, signature_file, age } => {
            let node = identity.open()?;
            let signature = signature_file.map_or(Ok(signature.unwrap_or_default()), |path| read_signature(&path))?;
            print_line(node.verify_digest(digest(&file)?, &signature, &dest, age.max_age)?.identity())
        }
        Command::Seal { identity, dest, mut to, to_group, file } => {
            // `--to A B FILE` leaves the file among the recipients.
            let Some(file) = file.or_else(|| (to.len() > 1).then(|| to.pop()).flatten()) else {
                let message = "give the FILE to seal after the recipients, or - for standard input\n";
                clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, message).exit();
            };
            if io::stdout().is_terminal() {
                return Err(ErrorKind::InvalidArgument.because("a sealed message is binary; redirect it to a file"));
            }
            let recipients = to.iter().map(|it| recipient(it)).chain(to_group.iter().map(|it| Recipient::group(it)));
            let (node, recipients) = (identity.open()?, recipients.collect::<Result<Vec<_>>>()?);
            print(&node.seal(&read(&file, MAX_BODY)?, &dest, &recipients)?)
        }
        Command::Unseal { message: Message { identity, dest, file }, age } => {
            let (body, signer) = identity.open()?.unseal(&read(&file, MAX_SEALED)?, &dest, age.max_age)?;
            note(format!("sealed by {}", signer.identity()));
            print(&body)
        }
        Command::Login { identity, audience } => print_line(identity.open()?.login(&audience)?),
    }
}

/// A name wins over a file of that name, so that the working directory cannot change who reads a message.
fn recipient(argument: &Path) -> Result<Recipient> {
    argument.to_string_lossy().parse().or_else(|not_a_name: Error| {
        if !argument.exists() {
            return Err(not_a_name.context(format!("recipient {} is neither a file nor a name", argument.display())));
        }
        let leaf = files::read(argument, MAX_TEXT).and_then(|pem| Leaf::from_pem(&pem));
        let doing = format!("recipient {} is not REGION/AGENT, so it must be a certificate", argument.display());
        leaf.map(Recipient::Certificate).map_err(|error| error.context(doing))
    })
}

fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin().lock()));
    }
    Ok(Box::new(File::open(path).map_err(cannot("read", path))?))
}

fn digest(path: &Path) -> Result<Fingerprint> {
    let mut digest = BodyDigest::default();
    io::copy(&mut io::BufReader::with_capacity(1 << 16, open(path)?), &mut digest).map_err(cannot("read", path))?;
    Ok(digest.finish())
}

fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let too_large = || ErrorKind::TooLarge.because(format!("{} is past the limit of {limit} bytes", path.display()));
    if path.metadata().is_ok_and(|it| it.len() > limit as u64) {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(cannot("read", path))?;
    if bytes.len() > limit { Err(too_large()) } else { Ok(bytes) }
}

fn read_signature(path: &Path) -> Result<String> {
    let bytes = files::read(path, MAX_SIGNATURE)?;
    if bytes.trim_ascii().is_empty() {
        let message = format!("{} is empty; check that the command which wrote it succeeded", path.display());
        return Err(ErrorKind::Malformed.because(message));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn print_line(line: impl std::fmt::Display) -> Result<()> {
    print(format!("{line}\n").as_bytes())
}

fn print(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(cannot("write", Path::new("standard output")))
}
