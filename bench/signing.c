// The C side of signing.py. For each line `sign N`, `verify N` or `batch N` on standard input, it does that for N
// messages of 1 KiB and prints the nanoseconds that one took. A batch is signed and verified.

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenantry.h>
#include <time.h>

enum { SIZE = 1024, BATCH = 256 };

static const char DEST[] = "T.acme.orders";
static uint8_t bodies[BATCH][SIZE];

static void *need(void *result) {
    if (!result) {
        abort();
    }
    return result;
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static void sign_and_verify_batch(const tenantry_node *sender, const tenantry_node *receiver) {
    tenantry_slice slices[BATCH];
    for (size_t i = 0; i < BATCH; i++) {
        slices[i] = (tenantry_slice){bodies[i], SIZE};
    }
    tenantry_signatures *batch = need(tenantry_sign_batch(sender, slices, BATCH, DEST, NULL));
    for (size_t i = 0; i < BATCH; i++) {
        const char *signature = tenantry_signatures_get(batch, i);
        tenantry_peer_free(need(tenantry_verify(receiver, bodies[i], SIZE, signature, DEST, 0, NULL)));
    }
    tenantry_signatures_free(batch);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        return 2;
    }
    tenantry_node *sender = need(tenantry_node_open(argv[1], NULL, 0, NULL));
    tenantry_node *receiver = need(tenantry_node_open(argv[2], NULL, 0, NULL));
    for (int i = 0; i < BATCH; i++) {
        memset(bodies[i], i, SIZE);
    }
    char operation[8];
    int count;
    while (scanf("%7s %d", operation, &count) == 2) {
        char *signature = need(tenantry_sign(sender, bodies[0], SIZE, DEST, NULL));
        double start = nanoseconds();
        for (int i = 0; i < count; i++) {
            if (operation[0] == 's') {
                tenantry_string_free(need(tenantry_sign(sender, bodies[0], SIZE, DEST, NULL)));
            } else if (operation[0] == 'v') {
                tenantry_peer_free(need(tenantry_verify(receiver, bodies[0], SIZE, signature, DEST, 0, NULL)));
            } else if (i % BATCH == 0) {
                sign_and_verify_batch(sender, receiver);
            }
        }
        printf("%.0f\n", (nanoseconds() - start) / count);
        fflush(stdout);
        tenantry_string_free(signature);
    }
    return 0;
}
