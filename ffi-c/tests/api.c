// Calls every function as a C program would, rightly and wrongly. Run it in an empty directory.

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenantry.h>

enum { THREADS = 8, ROUNDS = 5 };

static const char DEST[] = "T.acme.orders";
static const uint8_t BODY[] = {'a', 'b', 'c'};
static const uint8_t DIGEST[32] = {0xba, 0x78, 0x16, 0xbf, 0x8f, 0x01, 0xcf, 0xea, 0x41, 0x41, 0x40,
                                   0xde, 0x5d, 0xae, 0x22, 0x23, 0xb0, 0x03, 0x61, 0xa3, 0x96, 0x17,
                                   0x7a, 0x9c, 0xb4, 0x10, 0xff, 0x61, 0xf2, 0x00, 0x15, 0xad};
static const tenantry_setting GATE[] = {{"identityDir", "mq"}, {"audience", "mq-1"}, {"allowed_tenants", "*"}};

static _Thread_local tenantry_error *error;
static tenantry_ca *ca;
static tenantry_node *alice, *bob;
static tenantry_bmq *gate;
static char *shared_login;

static void check(bool holds, int line) {
    if (!holds) {
        fprintf(stderr, "line %d failed: %s\n", line, error ? tenantry_error_message(error) : "no error");
        exit(1);
    }
}

static void check_failure(bool succeeded, uint32_t code, int line) {
    check(!succeeded && tenantry_error_code(error) == code && strlen(tenantry_error_message(error)) > 0, line);
    tenantry_error_free(error);
    error = NULL;
}

static bool equal(const char *a, const char *b) { return a && strcmp(a, b) == 0; }

static bool is_text(char *owned, const char *expected) {
    bool same = equal(owned, expected);
    tenantry_string_free(owned);
    return same;
}

static bool is_peer(tenantry_peer *owned, const char *identity) {
    bool same = equal(tenantry_peer_identity(owned), identity);
    tenantry_peer_free(owned);
    return same;
}

#define OK(condition) check((condition) && !error, __LINE__)
#define FAILS(call, kind) check_failure(call, TENANTRY_ERROR_##kind, __LINE__)
#define INVALID(call) FAILS(call, INVALID_ARGUMENT)

static void enrol(const char *dir, const char *identity, const char *const *hosts, size_t count) {
    char *request = tenantry_certificate_request(dir, &error);
    char *certificate = tenantry_ca_issue(ca, request, identity, hosts, count, 3600, &error);
    char *bundle = tenantry_ca_bundle(ca, NULL, 0, &error);
    OK(tenantry_install(dir, certificate, bundle, &error));
    tenantry_string_free(request);
    tenantry_string_free(certificate);
    tenantry_string_free(bundle);
}

static void set_up(void) {
    tenantry_ca *first = tenantry_ca_generate("east", &error);
    char *stored = tenantry_ca_to_pem(first, &error);
    OK(ca = tenantry_ca_from_pem("east", stored, &error));
    tenantry_string_free(stored);
    tenantry_ca_free(first);
    enrol("alice", "acme|east|alice", NULL, 0);
    enrol("bob \xff", "acme|east|bob", NULL, 0);
    enrol("mq", "_broker|east|mq", (const char *[]){"localhost"}, 1);
    const tenantry_setting no_thread = {"refresh", "false"};
    OK(alice = tenantry_node_open("alice", NULL, 0, &error));
    OK(bob = tenantry_node_open("bob \xff", &no_thread, 1, &error));
    OK(gate = tenantry_bmq_open(GATE, 3, false, &error));
    OK(shared_login = tenantry_login(alice, "mq-1", &error));
}

static void names_and_policy(void) {
    OK(strchr(tenantry_version(), '.') && tenantry_node_health(alice, &error));
    OK(is_text(tenantry_node_identity(alice, &error), "acme|east|alice"));
    OK(is_text(tenantry_qualify("acme|east|alice", "orders", &error), DEST));
    OK(is_text(tenantry_inbox("acme|east|alice", &error), "T.acme.east_alice"));
    char *pem = tenantry_node_certificate(alice, &error);
    tenantry_peer *peer = tenantry_verify_chain(bob, pem, &error);
    OK(equal(tenantry_peer_tenant(peer), "acme") && equal(tenantry_peer_region(peer), "east"));
    OK(equal(tenantry_peer_agent(peer), "alice") && equal(tenantry_peer_certificate(peer), pem));
    OK(strlen(tenantry_peer_uid(peer)) == 36 && !tenantry_peer_message_id(peer) && !tenantry_peer_issued_at(peer));
    OK(tenantry_authorize(bob, peer, TENANTRY_WRITE, "T.acme.east_bob", &error));
    FAILS(tenantry_authorize(bob, peer, TENANTRY_READ, "T.acme.east_bob", &error), DENIED);
    INVALID(tenantry_authorize(bob, peer, 0, DEST, &error));
    INVALID(tenantry_authorize(bob, peer, TENANTRY_READ, NULL, &error));
    INVALID(tenantry_authorize(NULL, peer, TENANTRY_READ, DEST, &error));
    const tenantry_recipient both = {pem, peer}, by_pem = {.name = pem};
    INVALID(tenantry_seal(bob, BODY, 3, DEST, &both, 1, &error));
    INVALID(tenantry_seal(bob, NULL, 3, DEST, &by_pem, 1, &error));
    INVALID(tenantry_seal(bob, BODY, 3, NULL, &by_pem, 1, &error));
    INVALID(tenantry_seal(NULL, BODY, 3, DEST, &by_pem, 1, &error));
    tenantry_peer_free(peer);
    tenantry_string_free(pem);
}

static void sign_and_verify(void) {
    char *signature = tenantry_sign(alice, BODY, 3, DEST, &error);
    OK(is_peer(tenantry_verify_digest(bob, DIGEST, signature, DEST, 600, &error), "acme|east|alice"));
    FAILS(tenantry_verify(bob, BODY, 2, signature, DEST, 0, &error), BAD_SIGNATURE);
    OK(!tenantry_verify(bob, BODY, 2, signature, DEST, 0, NULL));
    tenantry_string_free(signature);

    const tenantry_slice bodies[] = {{BODY, 3}, {NULL, 0}, {BODY, 1}};
    tenantry_signatures *batch = tenantry_sign_batch(alice, bodies, 3, DEST, &error);
    for (size_t i = 0; i < 3; i++) {
        const char *one = tenantry_signatures_get(batch, i);
        OK(is_peer(tenantry_verify(bob, bodies[i].data, bodies[i].length, one, DEST, 0, &error), "acme|east|alice"));
    }
    OK(!tenantry_signatures_get(batch, 3));
    tenantry_signatures_free(batch);
}

static void seal_a_reply(void) {
    char *signature = tenantry_sign_digest(alice, DIGEST, DEST, &error);
    tenantry_peer *signer = tenantry_verify(bob, BODY, 3, signature, DEST, 0, &error), *sender;
    OK(tenantry_peer_issued_at(signer) > 0 && strlen(tenantry_peer_message_id(signer)) > 0);
    tenantry_bytes *sealed = tenantry_seal(bob, BODY, 3, DEST, &(tenantry_recipient){.peer = signer}, 1, &error);
    const uint8_t *data = tenantry_bytes_data(sealed);
    tenantry_bytes *body = tenantry_unseal(alice, data, tenantry_bytes_length(sealed), DEST, 0, &sender, &error);
    OK(tenantry_bytes_length(body) == 3 && memcmp(tenantry_bytes_data(body), BODY, 3) == 0);
    OK(is_peer(sender, "acme|east|bob"));
    FAILS(tenantry_unseal(bob, data, tenantry_bytes_length(sealed), DEST, 0, &sender, &error), NOT_RECIPIENT);
    OK(!sender);
    tenantry_bytes_free(body);
    tenantry_bytes_free(sealed);
    tenantry_peer_free(signer);
    tenantry_string_free(signature);
}

// Returns non-null if this thread was the one to spend the shared login.
static void *work(void *mark) {
    tenantry_bmq_session *session = tenantry_bmq_authenticate(gate, (uint8_t *)shared_login, strlen(shared_login), 0);
    for (int round = 0; round < ROUNDS; round++) {
        sign_and_verify();
    }
    seal_a_reply();
    if (!session) {
        return NULL;
    }
    OK(equal(tenantry_bmq_session_principal(session), "acme|east|alice"));
    OK(tenantry_bmq_session_lifetime_ms(session) == 60000);
    OK(tenantry_bmq_authorize(gate, session, TENANTRY_BMQ_CLIENT, NULL, &error));
    INVALID(tenantry_bmq_authorize(gate, session, 0, NULL, &error));
    INVALID(tenantry_bmq_authorize(gate, session, TENANTRY_BMQ_READ, NULL, &error));
    tenantry_bmq_session_free(session);
    return mark;
}

static void threads_share_handles(void) {
    pthread_t threads[THREADS];
    int admitted = 0;
    for (int i = 0; i < THREADS; i++) {
        OK(pthread_create(&threads[i], NULL, work, threads) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        void *result;
        OK(pthread_join(threads[i], &result) == 0);
        admitted += result != NULL;
    }
    OK(admitted == 1);
}

static void null_arguments_are_errors(void) {
    INVALID(tenantry_enroll(NULL, "token", NULL, &error));
    INVALID(tenantry_enroll("new", NULL, NULL, &error));
    INVALID(tenantry_node_open(NULL, NULL, 0, &error));
    INVALID(tenantry_node_open("alice", NULL, 1, &error));
    INVALID(tenantry_node_open("alice", &(tenantry_setting){0}, 1, &error));
    INVALID(tenantry_node_refresh(NULL, TENANTRY_RENEW_IF_DUE, &error));
    INVALID(tenantry_node_health(NULL, &error));
    INVALID(tenantry_node_identity(NULL, &error));
    INVALID(tenantry_node_certificate(NULL, &error));
    INVALID(tenantry_qualify(NULL, "x", &error));
    INVALID(tenantry_qualify("acme|east|alice", NULL, &error));
    INVALID(tenantry_inbox(NULL, &error));
    INVALID(tenantry_verify_chain(NULL, "pem", &error));
    INVALID(tenantry_verify_chain(bob, NULL, &error));
    INVALID(tenantry_authorize(bob, NULL, TENANTRY_READ, DEST, &error));
    INVALID(tenantry_sign(NULL, BODY, 3, DEST, &error));
    INVALID(tenantry_sign(alice, NULL, 3, DEST, &error));
    INVALID(tenantry_sign(alice, BODY, 3, NULL, &error));
    INVALID(tenantry_sign_digest(NULL, DIGEST, DEST, &error));
    INVALID(tenantry_sign_digest(alice, NULL, DEST, &error));
    INVALID(tenantry_sign_batch(NULL, NULL, 0, DEST, &error));
    INVALID(tenantry_sign_batch(alice, NULL, 1, DEST, &error));
    INVALID(tenantry_sign_batch(alice, &(tenantry_slice){NULL, 1}, 1, DEST, &error));
    INVALID(tenantry_verify(NULL, BODY, 3, "s", DEST, 0, &error));
    INVALID(tenantry_verify(bob, NULL, 3, "s", DEST, 0, &error));
    INVALID(tenantry_verify(bob, BODY, 3, NULL, DEST, 0, &error));
    INVALID(tenantry_verify(bob, BODY, 3, "s", NULL, 0, &error));
    INVALID(tenantry_verify_digest(bob, NULL, "s", DEST, 0, &error));
    INVALID(tenantry_seal(alice, BODY, 3, DEST, NULL, 0, &error));
    INVALID(tenantry_seal(alice, BODY, 3, DEST, NULL, 1, &error));
    INVALID(tenantry_seal(alice, BODY, 3, DEST, &(tenantry_recipient){0}, 1, &error));
    INVALID(tenantry_unseal(NULL, BODY, 3, DEST, 0, NULL, &error));
    INVALID(tenantry_unseal(bob, NULL, 3, DEST, 0, NULL, &error));
    INVALID(tenantry_unseal(bob, BODY, 3, NULL, 0, NULL, &error));
    INVALID(tenantry_login(NULL, "mq-1", &error));
    INVALID(tenantry_login(alice, NULL, &error));
    INVALID(tenantry_ca_generate(NULL, &error));
    INVALID(tenantry_ca_from_pem("east", NULL, &error));
    INVALID(tenantry_ca_to_pem(NULL, &error));
    INVALID(tenantry_ca_issue(NULL, "request", "acme|east|x", NULL, 0, 60, &error));
    INVALID(tenantry_ca_issue(ca, NULL, "acme|east|x", NULL, 0, 60, &error));
    INVALID(tenantry_ca_issue(ca, "request", NULL, NULL, 0, 60, &error));
    INVALID(tenantry_ca_issue(ca, "request", "_broker|east|x", (const char *[]){NULL}, 1, 60, &error));
    INVALID(tenantry_ca_bundle(NULL, NULL, 0, &error));
    INVALID(tenantry_ca_bundle(ca, NULL, 1, &error));
    INVALID(tenantry_certificate_request(NULL, &error));
    INVALID(tenantry_install(NULL, NULL, "{}", &error));
    INVALID(tenantry_install("alice", NULL, NULL, &error));
    INVALID(tenantry_bmq_open(NULL, 1, false, &error));
    INVALID(tenantry_bmq_authenticate(NULL, BODY, 3, &error));
    INVALID(tenantry_bmq_authenticate(gate, NULL, 3, &error));
    INVALID(tenantry_bmq_authorize(NULL, NULL, TENANTRY_BMQ_CLIENT, NULL, &error));
    FAILS(tenantry_bmq_authorize(gate, NULL, TENANTRY_BMQ_CLIENT, NULL, &error), DENIED);
}

static void null_handles_give_nothing(void) {
    OK(!tenantry_error_code(NULL) && !tenantry_error_name(NULL) && !tenantry_error_message(NULL));
    OK(!tenantry_bytes_data(NULL) && !tenantry_bytes_length(NULL) && !tenantry_signatures_get(NULL, 0));
    OK(!tenantry_peer_identity(NULL) && !tenantry_peer_tenant(NULL) && !tenantry_peer_region(NULL));
    OK(!tenantry_peer_agent(NULL) && !tenantry_peer_uid(NULL) && !tenantry_peer_certificate(NULL));
    OK(!tenantry_peer_message_id(NULL) && !tenantry_peer_issued_at(NULL) && !tenantry_bmq_warning(NULL, 0));
    OK(!tenantry_bmq_session_principal(NULL) && !tenantry_bmq_session_lifetime_ms(NULL));
    tenantry_error_free(NULL);
    tenantry_string_free(NULL);
    tenantry_bytes_free(NULL);
    tenantry_signatures_free(NULL);
    tenantry_peer_free(NULL);
    tenantry_node_free(NULL);
    tenantry_ca_free(NULL);
    tenantry_bmq_free(NULL);
    tenantry_bmq_session_free(NULL);
}

static void other_bad_arguments_are_errors(void) {
    INVALID(tenantry_sign(alice, BODY, 3, "\xff", &error));
    INVALID(tenantry_node_refresh(alice, 9, &error));
    INVALID(tenantry_node_open("alice", &(tenantry_setting){"refersh", "false"}, 1, &error));
    FAILS(tenantry_node_open("nowhere", NULL, 0, &error), IO);
    FAILS(tenantry_sign(alice, BODY, SIZE_MAX, DEST, &error), TOO_LARGE);
    FAILS(tenantry_verify(bob, BODY, 3, "\xff", DEST, 0, &error), MALFORMED);
}

static void limits_hold(void) {
    enum { FAR = 1 << 17 };
    static char text[FAR];
    static tenantry_slice bodies[FAR];
    static tenantry_recipient recipients[FAR];
    memset(text, 'x', 1024);
    char *signature = tenantry_sign(alice, BODY, 3, text, &error);
    OK(is_peer(tenantry_verify(bob, BODY, 3, signature, text, 0, &error), "acme|east|alice"));
    tenantry_string_free(signature);
    memset(text, 'x', FAR - 1);
    FAILS(tenantry_sign(alice, BODY, 3, text, &error), TOO_LARGE);
    FAILS(tenantry_verify(bob, BODY, 3, text, DEST, 0, &error), TOO_LARGE);
    FAILS(tenantry_login(alice, text, &error), TOO_LARGE);
    FAILS(tenantry_sign_batch(alice, bodies, FAR, DEST, &error), TOO_LARGE);
    FAILS(tenantry_seal(alice, BODY, 3, DEST, recipients, FAR, &error), TOO_LARGE);
}

static void count_warning(void *count, bool warning, const char *line) {
    *(int *)count += warning && strstr(line, "bundle.json") != NULL;
}

static void the_logger_hears_of_a_missing_bundle(void) {
    static int count;
    tenantry_set_logger(count_warning, &count);
    OK(remove("bob \xff/bundle.json") == 0);
    tenantry_node_free(tenantry_node_open("bob \xff", &(tenantry_setting){"refresh", "false"}, 1, &error));
    tenantry_set_logger(NULL, NULL);
    tenantry_node_free(tenantry_node_open("bob \xff", &(tenantry_setting){"refresh", "false"}, 1, &error));
    OK(count == 1);
}

int main(void) {
    set_up();
    threads_share_handles();
    names_and_policy();
    null_arguments_are_errors();
    null_handles_give_nothing();
    other_bad_arguments_are_errors();
    limits_hold();
    the_logger_hears_of_a_missing_bundle();
    tenantry_string_free(shared_login);
    tenantry_bmq_free(gate);
    tenantry_node_free(alice);
    tenantry_node_free(bob);
    tenantry_ca_free(ca);
    puts("passed");
    return 0;
}
