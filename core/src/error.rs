//! The one error type, and the numbered kinds that every binding shares.
//!
//! Each area lists its refusals in an enum with fields, such as [`LoginError`]. That enum fixes the kind and the
//! wording in one place, and travels inside the [`Error`] as its [`Cause`]. No caller needs to read a message to decide
//! anything.

use std::fmt;

use crate::cert::CertificateError;
use crate::login::LoginError;
use crate::message::SignatureError;
use crate::names::NameError;
use crate::seal::SealError;
use crate::ticket::TicketError;

/// A result whose error is Tenantry's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $code:literal, $name:literal;)*) => {
        /// What went wrong. Numbers and names are the same in every language and never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind = $code,)*
        }

        impl ErrorKind {
            /// Every kind, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            /// The kind's stable name.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }
    };
}

kinds! {
    /// An argument or setting breaks a rule of its grammar.
    InvalidArgument = 1, "invalid_argument";
    /// Encoded input cannot be parsed.
    Malformed = 2, "malformed";
    /// Input is past a stated limit.
    TooLarge = 3, "too_large";
    /// Input has a format version that this release does not know.
    UnsupportedVersion = 4, "unsupported_version";
    /// A signature does not match its key or its content.
    BadSignature = 5, "bad_signature";
    /// No trusted CA or pinned key vouches for the input.
    Untrusted = 6, "untrusted";
    /// The issuing region may not speak for this tenant.
    OutOfScope = 7, "out_of_scope";
    /// The node or its tenant is revoked.
    Revoked = 8, "revoked";
    /// A certificate, token or statement is too old.
    Expired = 9, "expired";
    /// A certificate or statement is dated in the future, so one of two clocks is wrong.
    Clock = 10, "clock";
    /// A statement or certificate was made for another purpose.
    WrongPurpose = 11, "wrong_purpose";
    /// A statement was made for another destination or audience.
    WrongDestination = 12, "wrong_destination";
    /// Policy or a service refuses the request.
    Denied = 13, "denied";
    /// Input was already used, or is older than what is already known.
    Replayed = 14, "replayed";
    /// None of this node's keys opens a sealed message.
    NotRecipient = 15, "not_recipient";
    /// A file or store cannot be read or written.
    Io = 16, "io";
    /// A service cannot be reached, or asks for a later retry.
    Unavailable = 17, "unavailable";
    /// A fault in Tenantry itself, a caught panic included.
    Internal = 18, "internal";
}

impl ErrorKind {
    /// An error of this kind. The message names the cause and the remedy, and never holds a secret.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into(), cause: None }
    }

    /// The kind with this [name](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name() == name)
    }
}

/// A refusal or failure: a kind for programs and a message for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    cause: Option<Box<Cause>>,
}

/// Exactly what was refused, by area. An error from another process, or from I/O, has only its kind.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A name breaks its grammar.
    Name(NameError),
    /// A certificate cannot be read, or does not hold at some time.
    Certificate(CertificateError),
    /// A message's signature does not hold.
    Signature(SignatureError),
    /// A message cannot be sealed or opened.
    Seal(SealError),
    /// A BlazingMQ login is refused.
    Login(LoginError),
    /// A ticket cannot be made, or is refused.
    Ticket(TicketError),
    /// A broker refuses a request that policy allows, or ends a connection.
    Broker(crate::policy::BrokerError),
    /// An administrator is refused.
    Admin(crate::admin::AdminError),
    /// A company's chain cannot be adopted.
    Company(crate::company::ChainError),
    /// A foreign CA, its CRL or one of its leaves is refused.
    Foreign(crate::foreign::ForeignError),
    /// A workload's JWT is refused.
    Jwt(crate::jwt::JwtError),
    /// A record came as changes that do not fit the one held.
    Update(crate::bundle::UpdateError),
}

/// Defines the error enum of one area. Each variant is followed by its [`ErrorKind`] and the format of its message.
macro_rules! area_errors {
    ($(#[$doc:meta])* $area:ident: $name:ident {
        $($variant:ident $({ $($field:ident: $type:ty),* })? => $kind:ident($($message:tt)*),)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[expect(missing_docs, reason = "each variant's message describes it and its fields")]
        pub enum $name {
            $($variant $({ $($field: $type),* })?,)*
        }

        impl From<$name> for $crate::Error {
            fn from(cause: $name) -> Self {
                let error = match &cause {
                    $($name::$variant $({ $($field),* })? => $crate::ErrorKind::$kind.because(format!($($message)*)),)*
                };
                error.caused_by($crate::Cause::$area(cause))
            }
        }
    };
}
pub(crate) use area_errors;

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Exactly what was refused, where this crate refused it.
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_deref()
    }

    pub(crate) fn caused_by(self, cause: Cause) -> Self {
        Self { cause: Some(Box::new(cause)), ..self }
    }

    /// The same error, with what was being done put before its message.
    #[must_use]
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Refuses input that is longer than `limit` bytes.
pub(crate) fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if size > limit {
        return Err(ErrorKind::TooLarge.because(format!("{what} has {size} bytes; the limit is {limit}")));
    }
    Ok(())
}

/// Refuses a format version other than 1, the only one so far.
pub(crate) fn check_version(what: &str, version: u32) -> Result<()> {
    if version != 1 {
        let message = format!("{what} has format version {version}, and this release reads 1; upgrade Tenantry");
        return Err(ErrorKind::UnsupportedVersion.because(message));
    }
    Ok(())
}
