// Tenantry's C interface. cbindgen writes this file from ffi-c/src; `make header` writes it again.
//
// Failure: a call that fails returns false or NULL, so a zero never reads as "allowed". If its last argument, `error`,
//   is not NULL, *error is then set to a new error. On success *error is left alone.
// Ownership: you own every pointer to non-const that you are given, and release it once, with its type's _free
//   function, which accepts NULL. A pointer to const is borrowed from the handle that it came from. No call keeps or
//   frees an argument, _free functions and the logger's context aside.
// Arguments: text is UTF-8 that ends in NUL; paths may be any bytes. Bytes are a pointer and a length, and may be NULL
//   when the length is 0. Any other NULL is an error unless the function allows it; an accessor gives NULL or 0 for it.
// Threads: any handle may be used by many threads at once, until it is freed. A node also works on both sides of a fork.


#ifndef TENANTRY_H
#define TENANTRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// An argument or setting breaks a rule of its grammar.
#define TENANTRY_ERROR_INVALID_ARGUMENT 1

// Encoded input cannot be parsed.
#define TENANTRY_ERROR_MALFORMED 2

// Input is past a stated limit.
#define TENANTRY_ERROR_TOO_LARGE 3

// Input has a format version that this release does not know.
#define TENANTRY_ERROR_UNSUPPORTED_VERSION 4

// A signature does not match its key or its content.
#define TENANTRY_ERROR_BAD_SIGNATURE 5

// No trusted CA or pinned key vouches for the input.
#define TENANTRY_ERROR_UNTRUSTED 6

// The issuing region may not speak for this tenant.
#define TENANTRY_ERROR_OUT_OF_SCOPE 7

// The node or its tenant is revoked.
#define TENANTRY_ERROR_REVOKED 8

// A certificate, token or statement is too old.
#define TENANTRY_ERROR_EXPIRED 9

// A certificate or statement is dated in the future, so one of two clocks is wrong.
#define TENANTRY_ERROR_CLOCK 10

// A statement or certificate was made for another purpose.
#define TENANTRY_ERROR_WRONG_PURPOSE 11

// A statement was made for another destination or audience.
#define TENANTRY_ERROR_WRONG_DESTINATION 12

// Policy or a service refuses the request.
#define TENANTRY_ERROR_DENIED 13

// Input was already used, or is older than what is already known.
#define TENANTRY_ERROR_REPLAYED 14

// None of this node's keys opens a sealed message.
#define TENANTRY_ERROR_NOT_RECIPIENT 15

// A file or store cannot be read or written.
#define TENANTRY_ERROR_IO 16

// A service cannot be reached, or asks for a later retry.
#define TENANTRY_ERROR_UNAVAILABLE 17

// A fault in Tenantry itself, a caught panic included.
#define TENANTRY_ERROR_INTERNAL 18

// tenantry_node_refresh renews the certificate only if that is due.
#define TENANTRY_RENEW_IF_DUE 0

// tenantry_node_refresh renews the certificate now.
#define TENANTRY_RENEW_NOW 1

// tenantry_node_refresh renews the certificate now, with a new key.
#define TENANTRY_RENEW_REKEY 2

// To consume or browse.
#define TENANTRY_READ 1

// To send.
#define TENANTRY_WRITE 2

// To connect as a client.
#define TENANTRY_BMQ_CLIENT 1

// To connect as a proxy or a cluster node.
#define TENANTRY_BMQ_PEER 2

// To open an admin session, or run a command in one.
#define TENANTRY_BMQ_ADMIN 3

// To read a queue.
#define TENANTRY_BMQ_READ 4

// To write a queue.
#define TENANTRY_BMQ_WRITE 5

// A region's CA inside this program. The program decides who gets which name.
typedef struct tenantry_ca tenantry_ca;

// Bytes that a call made.
typedef struct tenantry_bytes tenantry_bytes;

// Why a call failed.
typedef struct tenantry_error tenantry_error;

// One BlazingMQ broker's settings, identity and memory of logins.
typedef struct tenantry_bmq tenantry_bmq;

// An identity directory, kept fresh by a thread.
typedef struct tenantry_node tenantry_node;

// The holder of a certificate that was verified, or the signer of a message that was.
typedef struct tenantry_peer tenantry_peer;

// A client whose login was accepted.
typedef struct tenantry_bmq_session tenantry_bmq_session;

// The signatures of a batch.
typedef struct tenantry_signatures tenantry_signatures;

// Takes one line of the log. It is called on any thread, must return quickly, and must not call Tenantry.
typedef void (*tenantry_logger)(void *context, bool warning, const char *line);

// One option or setting.
typedef struct tenantry_setting {
  // Its name.
  const char *name;
  // Its value.
  const char *value;
} tenantry_setting;

// One body of a batch.
typedef struct tenantry_slice {
  // Its first byte.
  const uint8_t *data;
  // How many bytes it has.
  size_t length;
} tenantry_slice;

// Whom a message is sealed to. Set one field, and leave the other NULL.
typedef struct tenantry_recipient {
  // "region/agent" in the sender's own tenant and region, "group:name", "group:tenant/name", or a certificate in PEM.
  const char *name;
  // A verified peer or signer.
  const struct tenantry_peer *peer;
} tenantry_recipient;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// One of the TENANTRY_ERROR_ numbers. A later release may add more.
uint32_t tenantry_error_code(const struct tenantry_error *error);

// The name that every language gives this kind of error, such as "revoked".
const char *tenantry_error_name(const struct tenantry_error *error);

// The cause and the remedy, for people. It never holds a secret.
const char *tenantry_error_message(const struct tenantry_error *error);

// Releases an error.
void tenantry_error_free(struct tenantry_error *error);

// Releases a `char *` that a call returned. Do not shorten the text before that.
void tenantry_string_free(char *text);

// The first of the bytes.
const uint8_t *tenantry_bytes_data(const struct tenantry_bytes *bytes);

// How many bytes there are.
size_t tenantry_bytes_length(const struct tenantry_bytes *bytes);

// Releases bytes.
void tenantry_bytes_free(struct tenantry_bytes *bytes);

// The library's version, such as "0.1.0".
const char *tenantry_version(void);

// Sends every node's log to `logger`, or nowhere if that is NULL, as at first.
//
// A call that has begun may still reach the previous logger, so `context` must last as long as the process.
void tenantry_set_logger(tenantry_logger logger, void *context);

// Enrols `dir` with a join token. `agent` may be NULL if the token fixes it. An enrolled directory is left as it is.
bool tenantry_enroll(const char *dir, const char *token, const char *agent, struct tenantry_error **error);

// Opens an identity directory, which needs no network.
//
// The settings, of which there may be none: "token_file" and "agent", to enrol a new directory first; "refresh",
// which with "false" starts no thread; and a broker's, such as "broker_superuser_tenants".
struct tenantry_node *tenantry_node_open(const char *dir,
                                         const struct tenantry_setting *settings,
                                         size_t count,
                                         struct tenantry_error **error);

// Releases a node. Its thread ends shortly afterwards.
void tenantry_node_free(struct tenantry_node *node);

// Fetches the bundle now, and renews as `renew`, a TENANTRY_RENEW_ value, says.
bool tenantry_node_refresh(const struct tenantry_node *node, uint32_t renew, struct tenantry_error **error);

// Fails if the certificate is expired or revoked, the region is unreachable, or the directory is damaged.
bool tenantry_node_health(const struct tenantry_node *node, struct tenantry_error **error);

// Who the node is: "tenant|region|agent".
char *tenantry_node_identity(const struct tenantry_node *node, struct tenantry_error **error);

// The node's current certificate, as PEM.
char *tenantry_node_certificate(const struct tenantry_node *node, struct tenantry_error **error);

// `name` within the tenant of `identity`: `T.<tenant>.<name>`.
char *tenantry_qualify(const char *identity, const char *name, struct tenantry_error **error);

// The queue that the tenant of `identity` may write, and only `identity` may read.
char *tenantry_inbox(const char *identity, struct tenantry_error **error);

// Judges a PEM chain, leaf first: its issuer, that issuer's scope, revocation and time.
//
// A certificate is public, so the caller must know by other means, such as TLS, that the peer holds its key.
struct tenantry_peer *tenantry_verify_chain(const struct tenantry_node *node,
                                            const char *pem,
                                            struct tenantry_error **error);

// True only if a broker would now let `peer` do `action`, TENANTRY_READ or TENANTRY_WRITE, to `destination`.
//
// A denial is TENANTRY_ERROR_DENIED, and its message gives the reason. Tenant policy counts. An agent is told only its
// own tenant's, so once the region has any, it denies every peer of another tenant.
bool tenantry_authorize(const struct tenantry_node *node,
                        const struct tenantry_peer *peer,
                        uint32_t action,
                        const char *destination,
                        struct tenantry_error **error);

// Who the peer is: "tenant|region|agent".
const char *tenantry_peer_identity(const struct tenantry_peer *peer);

// The peer's tenant.
const char *tenantry_peer_tenant(const struct tenantry_peer *peer);

// The peer's region.
const char *tenantry_peer_region(const struct tenantry_peer *peer);

// The peer's agent name.
const char *tenantry_peer_agent(const struct tenantry_peer *peer);

// The peer's enrolment, which survives renewal.
const char *tenantry_peer_uid(const struct tenantry_peer *peer);

// What a signer made unique to its message, or NULL if the peer is no signer. With the UID it detects a replay.
const char *tenantry_peer_message_id(const struct tenantry_peer *peer);

// When a signer says that it signed, in seconds since the Unix epoch, or 0 if the peer is no signer.
uint64_t tenantry_peer_issued_at(const struct tenantry_peer *peer);

// The peer's certificate, as PEM.
const char *tenantry_peer_certificate(const struct tenantry_peer *peer);

// Releases a peer.
void tenantry_peer_free(struct tenantry_peer *peer);

// The signature of `body` for `destination`. It travels in the message property "tenantry_signature".
char *tenantry_sign(const struct tenantry_node *node,
                    const uint8_t *body,
                    size_t length,
                    const char *destination,
                    struct tenantry_error **error);

// Like tenantry_sign, for the body whose SHA-256 digest is the 32 bytes at `digest`.
char *tenantry_sign_digest(const struct tenantry_node *node,
                           const uint8_t *digest,
                           const char *destination,
                           struct tenantry_error **error);

// One signature for each of `count` bodies, at the cost of one in all. Each verifies alone.
struct tenantry_signatures *tenantry_sign_batch(const struct tenantry_node *node,
                                                const struct tenantry_slice *bodies,
                                                size_t count,
                                                const char *destination,
                                                struct tenantry_error **error);

// The signature of the body at `index`, or NULL past the last.
const char *tenantry_signatures_get(const struct tenantry_signatures *signatures, size_t index);

// Releases a batch's signatures.
void tenantry_signatures_free(struct tenantry_signatures *signatures);

// Who signed `body` for `destination`, or NULL if nobody trusted did. It does not detect a replay.
//
// `max_age` is the most seconds since signing. With 0, only the limit of the signer's region applies.
struct tenantry_peer *tenantry_verify(const struct tenantry_node *node,
                                      const uint8_t *body,
                                      size_t length,
                                      const char *signature,
                                      const char *destination,
                                      uint64_t max_age,
                                      struct tenantry_error **error);

// Like tenantry_verify, for the body whose SHA-256 digest is the 32 bytes at `digest`.
struct tenantry_peer *tenantry_verify_digest(const struct tenantry_node *node,
                                             const uint8_t *digest,
                                             const char *signature,
                                             const char *destination,
                                             uint64_t max_age,
                                             struct tenantry_error **error);

// Encrypts `body` to each of `count` recipients, and signs the result. One given by name may cost a request.
struct tenantry_bytes *tenantry_seal(const struct tenantry_node *node,
                                     const uint8_t *body,
                                     size_t length,
                                     const char *destination,
                                     const struct tenantry_recipient *recipients,
                                     size_t count,
                                     struct tenantry_error **error);

// The body of a message that was sealed to this node or to one of its groups, verified as by tenantry_verify.
//
// Unless `signer` is NULL, *signer is set to who sealed it, or to NULL on failure.
struct tenantry_bytes *tenantry_unseal(const struct tenantry_node *node,
                                       const uint8_t *sealed,
                                       size_t length,
                                       const char *destination,
                                       uint64_t max_age,
                                       struct tenantry_peer **signer,
                                       struct tenantry_error **error);

// A BlazingMQ credential for the broker that calls itself `audience`. Make a new one for each use.
char *tenantry_login(const struct tenantry_node *node, const char *audience, struct tenantry_error **error);

// A new CA, which rolls over by itself each year.
struct tenantry_ca *tenantry_ca_generate(const char *region, struct tenantry_error **error);

// The CA that tenantry_ca_to_pem stored.
struct tenantry_ca *tenantry_ca_from_pem(const char *region, const char *pem, struct tenantry_error **error);

// The CA's certificate and private key, as PEM. Keep it secret.
char *tenantry_ca_to_pem(const struct tenantry_ca *ca, struct tenantry_error **error);

// Certifies the key of a PEM request as `identity`, "tenant|region|agent", for `lifetime` seconds. It returns PEM.
//
// Nothing else is taken from the request. Only a broker, whose tenant is "_broker", has `hosts`.
char *tenantry_ca_issue(const struct tenantry_ca *ca,
                        const char *request,
                        const char *identity,
                        const char *const *hosts,
                        size_t count,
                        uint64_t lifetime,
                        struct tenantry_error **error);

// What tenantry_install needs to trust this CA, less the `count` enrolments whose UIDs are `revoked`.
char *tenantry_ca_bundle(const struct tenantry_ca *ca,
                         const char *const *revoked,
                         size_t count,
                         struct tenantry_error **error);

// Releases a CA.
void tenantry_ca_free(struct tenantry_ca *ca);

// Makes a key in `dir`, and returns a PEM request for tenantry_ca_issue.
char *tenantry_certificate_request(const char *dir, struct tenantry_error **error);

// Installs in `dir` the certificate that answers its request, and the CA's bundle. With a NULL certificate, only the
// bundle changes. Both must come by a channel that you trust.
bool tenantry_install(const char *dir, const char *certificate, const char *bundle, struct tenantry_error **error);

// Checks the plugin's settings and opens its identity directory, which a thread then keeps fresh.
//
// It fails for a broker that `admits_anonymous` clients, unless the setting "allow_anonymous" accepts that.
struct tenantry_bmq *tenantry_bmq_open(const struct tenantry_setting *settings,
                                       size_t count,
                                       bool admits_anonymous,
                                       struct tenantry_error **error);

// One line, counting from 0, on what the settings leave unenforced, or NULL past the last.
const char *tenantry_bmq_warning(const struct tenantry_bmq *broker, size_t index);

// Checks a login: chain, scope, revocation, audience, time, tenant and single use. Do not send the error to the client.
struct tenantry_bmq_session *tenantry_bmq_authenticate(const struct tenantry_bmq *broker,
                                                       const uint8_t *login,
                                                       size_t length,
                                                       struct tenantry_error **error);

// True only if `session` may do `request`, a TENANTRY_BMQ_ value.
//
// `session` is NULL for a client that did not log in here. `uri` names the queue to read or write, and is else ignored.
bool tenantry_bmq_authorize(const struct tenantry_bmq *broker,
                            const struct tenantry_bmq_session *session,
                            uint32_t request,
                            const char *uri,
                            struct tenantry_error **error);

// Releases a broker's state.
void tenantry_bmq_free(struct tenantry_bmq *broker);

// Who logged in: "tenant|region|agent". It stays the same across renewals.
const char *tenantry_bmq_session_principal(const struct tenantry_bmq_session *session);

// The milliseconds until the client must log in again: at least 6,000, and never past its certificate's end.
uint64_t tenantry_bmq_session_lifetime_ms(const struct tenantry_bmq_session *session);

// Releases a session.
void tenantry_bmq_session_free(struct tenantry_bmq_session *session);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENANTRY_H */
