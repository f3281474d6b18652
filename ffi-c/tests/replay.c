// Replays vectors. Each line of standard input has the fields below, in hexadecimal, each followed by a space.
// Each line of standard output is the identity that resulted, or the name of the error.

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenantry.h>

enum { OP, DEST, BODY, SIGNATURE, SEALED, CERTIFICATE, ACTION, MAX_AGE, FIELDS };

// Each field gets an allocation of its exact size, so that a read past its end is caught.
static size_t decode(const char **hex, char **field, bool text) {
    size_t length = strcspn(*hex, " ") / 2;
    *field = calloc(length + text, 1);
    for (size_t i = 0; i < length; i++) {
        (*field)[i] = (char)strtol((char[]){(*hex)[2 * i], (*hex)[2 * i + 1], 0}, NULL, 16);
    }
    *hex += 2 * length + 1;
    return length;
}

static tenantry_peer *replay(const tenantry_node *node, char **field, const size_t *length, tenantry_error **error) {
    uint64_t max_age = strtoull(field[MAX_AGE], NULL, 10);
    tenantry_peer *peer;
    if (strcmp(field[OP], "verify") == 0) {
        return tenantry_verify(node, (uint8_t *)field[BODY], length[BODY], field[SIGNATURE], field[DEST], max_age,
                               error);
    }
    if (strcmp(field[OP], "unseal") == 0) {
        tenantry_bytes *body =
            tenantry_unseal(node, (uint8_t *)field[SEALED], length[SEALED], field[DEST], max_age, &peer, error);
        if (body && (tenantry_bytes_length(body) != length[BODY] ||
                     memcmp(tenantry_bytes_data(body), field[BODY], length[BODY]) != 0)) {
            printf("another body from ");
        }
        tenantry_bytes_free(body);
        return peer;
    }
    peer = tenantry_verify_chain(node, field[CERTIFICATE], error);
    uint32_t action = strcmp(field[ACTION], "read") == 0 ? TENANTRY_READ : TENANTRY_WRITE;
    if (peer && !tenantry_authorize(node, peer, action, field[DEST], error)) {
        tenantry_peer_free(peer);
        return NULL;
    }
    return peer;
}

int main(int argc, char **argv) {
    const tenantry_setting no_thread = {"refresh", "false"};
    tenantry_node *node = argc == 2 ? tenantry_node_open(argv[1], &no_thread, 1, NULL) : NULL;
    if (!node) {
        return 2;
    }
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        char *field[FIELDS];
        size_t length[FIELDS];
        const char *rest = line;
        for (int i = 0; i < FIELDS; i++) {
            length[i] = decode(&rest, &field[i], i != BODY && i != SEALED);
        }
        tenantry_error *error = NULL;
        tenantry_peer *peer = replay(node, field, length, &error);
        puts(peer ? tenantry_peer_identity(peer) : tenantry_error_name(error));
        tenantry_peer_free(peer);
        tenantry_error_free(error);
        for (int i = 0; i < FIELDS; i++) {
            free(field[i]);
        }
    }
    free(line);
    tenantry_node_free(node);
    return 0;
}
