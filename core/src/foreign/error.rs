//! Why a foreign CA, its CRL or one of its leaves is refused.

use super::{CaName, MAX_BYTES, MAX_COMMON_NAME, MAX_FOREIGN_CAS, MAX_SERIAL, Serial};
use crate::error::area_errors;
use crate::text::{Excerpt, timestamp};
use crate::{Identity, Region, Tenant};

area_errors! {
    /// Why a foreign CA, its CRL or one of its leaves is refused.
    Foreign: ForeignError {
        SeveralCas => InvalidArgument(
            "the file holds several certificates that are not one chain; give only the CA that signs the clients' \
             certificates, and add each other CA under a name of its own"
        ),
        NotACa { subject: Excerpt } => WrongPurpose(
            "the certificate of {subject} is not a CA's, or may not sign client certificates; give the certificate of \
             the CA that issued the clients'"
        ),
        UnsupportedKey { subject: Excerpt } => Untrusted(
            "the key of {subject} is too weak or of an unsupported type; use RSA of 2,048 to 8,192 bits, P-256 or P-384"
        ),
        CaEnded { subject: Excerpt, at: u64 } => Expired(
            "the CA {subject} expired at {}; give its current certificate to `tenantry ca add`", timestamp(*at)
        ),
        CaNotYetValid { subject: Excerpt, from: u64 } =>
            Clock("the CA {subject} holds only from {}; wait until then, or set the clock", timestamp(*from)),
        RegionsCa { subject: Excerpt } => InvalidArgument(
            "the CA {subject} is a Tenantry region's; to trust another region's agents, join both regions to a global"
        ),
        AlreadyBound { name: CaName, tenant: Tenant, region: Region } => Denied(
            "this CA is already bound to tenant '{tenant}', as '{name}' of region '{region}', and a CA serves one \
             tenant under one name; remove it there first with `tenantry ca remove`"
        ),
        NameTaken { name: CaName } =>
            Denied("another CA is already listed as '{name}'; choose another name, or remove that CA first"),
        RevocationsDropped => Denied(
            "this CA was removed, and its revocations have since been dropped to make room, so it cannot be added \
             again; use a CA with a new key"
        ),
        NoSuchCa { name: CaName } => InvalidArgument("no CA is listed as '{name}'; see `tenantry ca list`"),
        TooManyCas => TooLarge("a region lists at most {MAX_FOREIGN_CAS} foreign CAs; remove one first"),
        NoRoom => TooLarge(
            "foreign CAs and their revocations would take more than {MAX_BYTES} bytes of the region's record; give a \
             shorter CRL, or remove a CA that has many revocations"
        ),
        NotACrl => Malformed("the file is not a CRL; give a BEGIN X509 CRL block, or DER"),
        CrlOfOtherCa { subject: Excerpt } =>
            Untrusted("the CRL was not issued by {subject}; give the CRL that this CA published"),
        CrlSignature { subject: Excerpt } => BadSignature(
            "the CRL's signature is not one by {subject} with SHA-256 or SHA-384; fetch the CRL from that CA again"
        ),
        IndirectCrl => InvalidArgument("the CRL also lists other CAs' certificates; give one of this CA alone"),
        NotASerial { given: Excerpt } => InvalidArgument(
            "{given} is not a serial number: give up to {MAX_SERIAL} bytes in hexadecimal, as \
             `openssl x509 -noout -serial` prints them"
        ),
        UnusableCommonName { given: Excerpt } => Malformed(
            "the common name {given} is empty, or has more than {MAX_COMMON_NAME} characters once it is escaped; use \
             a shorter one"
        ),
        NotSignedByCa { name: CaName } => Untrusted(
            "the CA '{name}' did not sign this certificate directly; only the CA that issued a certificate counts, so \
             name or add that one"
        ),
        UnknownIssuer { issuer: Excerpt } => Untrusted(
            "its issuer {issuer} is neither a region's CA nor a listed one; enrol with a token, or list the CA that \
             signed it directly with `tenantry ca add`"
        ),
        Version1 => Malformed(
            "it is an X.509 version 1 certificate; issue it again with an extension, which makes it version 3"
        ),
        NotForClients { name: CaName } => WrongPurpose(
            "the certificate from CA '{name}' is a CA's, or its key usage leaves out TLS clients; issue one for \
             digitalSignature and clientAuth"
        ),
        UnsupportedSignature { name: CaName } => Untrusted(
            "the certificate from CA '{name}' is signed with an unsupported algorithm; use ECDSA or RSA with SHA-256 \
             or SHA-384, and for RSA-PSS a salt as long as the digest"
        ),
        InvalidLeaf { name: CaName, problem: String } =>
            Untrusted("the certificate from CA '{name}' is not valid ({problem}); have it issued again"),
        Removed { name: CaName, region: Region } =>
            Revoked("region '{region}' has removed the CA '{name}'; ask its operator"),
        OutOfScope { name: CaName, region: Region, tenant: Tenant } => OutOfScope(
            "region '{region}' lists the CA '{name}', and may not speak for its tenant '{tenant}' here; a global must \
             grant it that tenant"
        ),
        Contested { one: Region, other: Region } => Untrusted(
            "regions '{one}' and '{other}' bind the certificate's CA to different tenants; remove it in one of them, \
             or add it in this broker's region"
        ),
        Rebound { who: Identity } => Revoked("the CA of {who} is now listed in another way; connect again"),
        Revoked { who: Identity, serial: Serial } =>
            Revoked("{who} is revoked, by its name or its serial number {serial}; ask the operator of its CA"),
        LeafEnded { who: Identity, at: u64 } =>
            Expired("the certificate of {who} expired at {}; get a new one from its CA", timestamp(*at)),
    }
}
