/* Sealing and local attestation, with the leaves and ciphers that Intel's SDK uses for them. */
#include "keys.h"

#include "runtime.h"

#define LEAF_EREPORT 0
#define LEAF_EGETKEY 1
#define KEY_REPORT 3
#define KEY_SEAL 4
#define POLICY_MRSIGNER 2

struct key {
	_Alignas(16) uint8_t bytes[16];
};

struct key_request {
	_Alignas(512) uint16_t name;
	uint16_t policy, svn, reserved;
	uint8_t cpu_svn[16], attribute_mask[16], key_id[32];
};

struct target {
	_Alignas(512) uint8_t mrenclave[32];
	uint8_t attributes[16];
	uint32_t reserved, miscselect;
};

/* In rust/src/crypto.rs. The nonce is zero, as each key is for one blob. */
void gcm_seal(const struct key *key, uint8_t *bytes, size_t size, uint8_t tag[16]);
bool gcm_open(const struct key *key, uint8_t *bytes, size_t size, const uint8_t tag[16]);
bool cmac_matches(const struct key *key, const void *bytes, size_t size, const uint8_t mac[16]);

static u64 enclu(u64 leaf, const void *rbx, void *rcx, void *rdx)
{
	__asm__ volatile("enclu" : "+a"(leaf) : "b"(rbx), "c"(rcx), "d"(rdx) : "memory", "cc");
	return leaf;
}

static struct key get_key(uint16_t name, uint16_t policy, const uint8_t cpu_svn[16], const uint8_t key_id[32])
{
	struct key_request request;
	struct key key;

	/* Its padding is the reserved bytes. */
	memset(&request, 0, sizeof(request));
	request.name = name;
	request.policy = policy;
	memcpy(request.cpu_svn, cpu_svn, sizeof(request.cpu_svn));
	memcpy(request.key_id, key_id, sizeof(request.key_id));
	VERIFY(!enclu(LEAF_EGETKEY, &request, &key, NULL));
	return key;
}

/* Natively, which `a` says, there is no EGETKEY, and the start of the id is the key. */
static struct key key_of(const struct call *call)
{
	const struct blob *blob = call->buffer;
	struct key key;

	if (!call->a)
		return get_key(KEY_SEAL, POLICY_MRSIGNER, blob->cpu_svn, blob->key_id);
	memcpy(&key, blob->key_id, sizeof(key));
	return key;
}

/* Encrypts the blob that is the buffer. */
u64 ecall_seal(const struct call *call)
{
	struct blob *blob = call->buffer;
	struct key key = key_of(call);

	gcm_seal(&key, blob->bytes, call->size - sizeof(*blob), blob->tag);
	return true;
}

/* Returns whether it was genuine. */
u64 ecall_unseal(const struct call *call)
{
	struct blob *blob = call->buffer;
	struct key key = key_of(call);

	return gcm_open(&key, blob->bytes, call->size - sizeof(*blob), blob->tag);
}

static bool is_for_us(const struct report *report)
{
	struct key key = get_key(KEY_REPORT, 0, report->cpu_svn, report->key_id);

	return cmac_matches(&key, report, offsetof(struct report, key_id), report->mac);
}

static void answer(struct report *report)
{
	_Alignas(512) struct report ours;
	_Alignas(128) uint8_t data[sizeof(report->data)];
	struct target target;

	memset(&target, 0, sizeof(target));
	memcpy(target.mrenclave, report->mrenclave, sizeof(target.mrenclave));
	memcpy(target.attributes, report->attributes, sizeof(target.attributes));
	target.miscselect = report->miscselect;
	memcpy(data, report->data, sizeof(data));
	enclu(LEAF_EREPORT, &target, data, &ours);
	*report = ours;
}

/* Takes the steps in `a` with the report that is the buffer. Returns false if the check fails. */
u64 ecall_attest(const struct call *call)
{
	if (call->a & CHECK_REPORT && !is_for_us(call->buffer))
		return false;
	if (call->a & ANSWER_REPORT)
		answer(call->buffer);
	return true;
}
