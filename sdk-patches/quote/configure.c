/* Intel's calls have no place for a policy, so it and the certificates come from files. */
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "verify.h"

#define DEFAULT_POLICY "/etc/nsgx/policy.toml"
/* One byte more than the verifier takes, so that it sees when a file is too large. */
#define ROOM ((1 << 20) + 1)

typedef nsgx_status (*consumer)(nsgx_verifier *, const void *, size_t);

/* These two return what is wrong, or NULL. */
static const char *load_file(nsgx_verifier *verifier, const char *path, consumer take)
{
	FILE *file = fopen(path, "rbe");
	char *data = file ? malloc(ROOM) : NULL;
	size_t size = data ? fread(data, 1, ROOM, file) : 0;
	const char *problem = NULL;

	if (!data || ferror(file))
		problem = strerror(errno);
	else if (take(verifier, data, size) != NSGX_OK)
		problem = nsgx_error();
	free(data);
	if (file)
		fclose(file);
	return problem;
}

static const char *load_folder(nsgx_verifier *verifier, const char *path)
{
	return nsgx_add_certificate_folder(verifier, path) == NSGX_OK ? NULL : nsgx_error();
}

static bool load(nsgx_verifier *verifier, const char *variable, const char *path, consumer take)
{
	struct stat status;
	bool is_folder = take == nsgx_add_certificates && !stat(path, &status) && S_ISDIR(status.st_mode);
	const char *problem = is_folder ? load_folder(verifier, path) : load_file(verifier, path, take);

	if (problem)
		fprintf(stderr, "nsgx: no quote is trusted: %s: %s; mend the file or set %s\n", path,
			problem, variable);
	return !problem;
}

/* The variable is a list of paths, like PATH. */
static bool load_each(nsgx_verifier *verifier, const char *variable, consumer take)
{
	char *list = strdup(secure_getenv(variable) ?: ""), *rest = list;
	bool good = list;

	while (good && rest) {
		const char *path = strsep(&rest, ":");

		good = !*path || load(verifier, variable, path, take);
	}
	free(list);
	return good;
}

nsgx_verifier *configured_verifier(void)
{
	const char *policy = secure_getenv("NSGX_POLICY");
	nsgx_verifier *verifier = nsgx_verifier_new();

	if (load(verifier, "NSGX_POLICY", policy && *policy ? policy : DEFAULT_POLICY, nsgx_set_policy) &&
	    load_each(verifier, "NSGX_TRUST_ROOT", nsgx_add_trust_root) &&
	    load_each(verifier, "NSGX_CERTS", nsgx_add_certificates) &&
	    load_each(verifier, "NSGX_CRL", nsgx_add_crl) &&
	    load_each(verifier, "NSGX_ADVISORIES", nsgx_add_advisories))
		return verifier;
	nsgx_verifier_free(verifier);
	return NULL;
}
