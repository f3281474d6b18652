// Seals to the group `workers` as the first identity directory, and prints what each directory makes of the message.

#include <stdio.h>
#include <tenantry.h>

int main(int argc, char **argv) {
    tenantry_bytes *sealed = NULL;
    for (int at = 1; at < argc; at++) {
        tenantry_error *error = NULL;
        tenantry_node *node = tenantry_node_open(argv[at], NULL, 0, NULL);
        if (at == 1) {
            const tenantry_recipient to = {.name = "group:workers"};
            sealed = tenantry_seal(node, (const uint8_t *)"job", 3, "jobs", &to, 1, NULL);
        }
        tenantry_bytes *body =
            tenantry_unseal(node, tenantry_bytes_data(sealed), tenantry_bytes_length(sealed), "jobs", 0, NULL, &error);
        if (body) {
            printf("%.*s\n", (int)tenantry_bytes_length(body), (const char *)tenantry_bytes_data(body));
        } else {
            puts(tenantry_error_name(error));
        }
        tenantry_bytes_free(body);
        tenantry_error_free(error);
        tenantry_node_free(node);
    }
    tenantry_bytes_free(sealed);
    return 0;
}
