/*
 * cases CASE...: prints the verdict on each folder of the table that every interface is held to.
 * With IN_ENCLAVE it is linked with the library for enclaves, and prints each status and error.
 */
#include <nsgx_verify.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char data[1 << 17];
static size_t size;

static bool has(const char *name)
{
	FILE *file = fopen(name, "rb");

	if (!file)
		return false;
	size = fread(data, 1, sizeof(data) - 1, file);
	data[size] = '\0';
	return !fclose(file);
}

static nsgx_status judge(nsgx_verifier *verifier)
{
	char nonce[64];
	size_t nonce_size = has("nonce") ? size : 0;
	const char *given = nonce_size ? __builtin_memcpy(nonce, data, nonce_size) : NULL;

	if ((has("policy") && nsgx_set_policy(verifier, data, size)) ||
	    (has("root") && nsgx_add_trust_root(verifier, data, size)) ||
	    (has("certs") && nsgx_add_certificates(verifier, data, size)) ||
	    (has("advisories") && nsgx_add_advisories(verifier, data, size)) ||
	    (has("crl") && nsgx_add_crl(verifier, data, size)) ||
	    (has("time") && nsgx_set_time(verifier, atol(data))))
		abort();
	if (has("report"))
		return nsgx_verify_snp(verifier, data, size, given, nonce_size);
	return has("evidence") ? nsgx_verify(verifier, data, size, given, nonce_size, NULL) : NSGX_UNREADABLE;
}

int main(int count, char **folders)
{
	for (int i = 1; i < count && !chdir(folders[i]); i++) {
		nsgx_verifier *verifier = nsgx_verifier_new();
		nsgx_status status = judge(verifier);

#ifdef IN_ENCLAVE
		printf("%d %s%c", status, status ? nsgx_error() : "", '\0');
#else
		printf("[%s, %d]\n", nsgx_verdict(), status);
#endif
		nsgx_verifier_free(verifier);
	}
	return 0;
}
