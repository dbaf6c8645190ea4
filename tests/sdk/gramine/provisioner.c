/* provisioner PORT: gives a secret to each enclave that Gramine's library trusts. */
/* The next header needs this one. */
#include <stddef.h>

#include <secret_prov.h>

int main(int count, char **arguments)
{
	static uint8_t secret[] = "a provisioned secret";

	return count != 2 || secret_provision_start_server(secret, sizeof(secret), arguments[1], "server.pem",
							   "server.key", NULL, NULL);
}
