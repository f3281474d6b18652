// Enrols two agents, then signs and seals a message from one to the other.
//
// Build: cc sign_and_seal.c $(pkg-config --cflags --libs tenantry)
// Usage: ./a.out ALICE_DIR BOB_DIR TOKEN, with a token from `tenantry token create --tenant acme --uses 2`.

#include <stdio.h>
#include <stdlib.h>
#include <tenantry.h>

static tenantry_error *error;

static void check(bool succeeded) {
    if (!succeeded) {
        fprintf(stderr, "%s: %s\n", tenantry_error_name(error), tenantry_error_message(error));
        exit(1);
    }
}

static tenantry_node *join(const char *dir, const char *token, const char *agent) {
    check(tenantry_enroll(dir, token, agent, &error));
    tenantry_node *node = tenantry_node_open(dir, NULL, 0, &error);
    check(node);
    return node;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s ALICE_DIR BOB_DIR TOKEN\n", argv[0]);
        return 2;
    }
    tenantry_node *alice = join(argv[1], argv[3], "alice");
    tenantry_node *bob = join(argv[2], argv[3], "bob");

    const uint8_t order[] = "2 apples";
    char *signature = tenantry_sign(alice, order, sizeof order - 1, "T.acme.orders", &error);
    check(signature);
    tenantry_peer *signer = tenantry_verify(bob, order, sizeof order - 1, signature, "T.acme.orders", 0, &error);
    check(signer);
    printf("signed by %s\n", tenantry_peer_identity(signer));

    // A verified signer is a recipient, so a reply needs no lookup.
    const uint8_t reply[] = "on their way";
    const tenantry_recipient to = {.peer = signer};
    char *inbox = tenantry_inbox(tenantry_peer_identity(signer), &error);
    check(inbox);
    tenantry_bytes *sealed = tenantry_seal(bob, reply, sizeof reply - 1, inbox, &to, 1, &error);
    check(sealed);

    tenantry_peer *sender;
    tenantry_bytes *body =
        tenantry_unseal(alice, tenantry_bytes_data(sealed), tenantry_bytes_length(sealed), inbox, 0, &sender, &error);
    check(body);
    printf("sealed by %s: %.*s\n", tenantry_peer_identity(sender), (int)tenantry_bytes_length(body),
           (const char *)tenantry_bytes_data(body));

    tenantry_bytes_free(body);
    tenantry_peer_free(sender);
    tenantry_bytes_free(sealed);
    tenantry_string_free(inbox);
    tenantry_peer_free(signer);
    tenantry_string_free(signature);
    tenantry_node_free(bob);
    tenantry_node_free(alice);
    return 0;
}
