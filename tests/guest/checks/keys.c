/* Reports, keys and evidence: what an enclave and the guest's kernel can have, and what not. */
#include <linux/types.h>
#include <linux/sev-guest.h>

#include "check.h"
#include "uapi/nsgx.h"

#define KEY_PROVISION 1
#define KEY_REPORT 3
#define KEY_SEAL 4
#define POLICY_MRENCLAVE 1
#define POLICY_MRSIGNER 2
#define INVALID_ATTRIBUTE 2
#define INVALID_ISVSVN 64

struct report {
	uint8_t cpu_svn[16];
	uint32_t miscselect;
	uint8_t reserved[28], attributes[16], mrenclave[32], reserved2[164];
	uint16_t config_svn;
	uint8_t reserved3[58], data[64], key_id[32], mac[16];
};

struct target {
	uint8_t mrenclave[32], attributes[16], reserved[2];
	uint16_t config_svn;
	uint32_t miscselect;
	uint8_t rest[456];
};

struct key_request {
	uint16_t name, policy, svn;
	uint8_t reserved[34], key_id[32], rest[440];
};

_Static_assert(sizeof(struct report) == 432 && sizeof(struct target) == 512 &&
	       sizeof(struct key_request) == 512, "Intel's sizes");

static struct report report_for(struct enclave *enclave, struct target target)
{
	char *data = enclave->scratch + 512, *output = enclave->scratch + 1024;
	struct report report;

	CALL(enclave, OP_COPY, enclave->scratch, &target, sizeof(target));
	CALL(enclave, OP_WRITE, data, 0xda7a);
	CALL(enclave, OP_ENCLU, LEAF_EREPORT, enclave->scratch, data, output);
	CALL(enclave, OP_COPY, &report, output, sizeof(report));
	return report;
}

/* Returns EGETKEY's error code. */
static u64 get_key(struct enclave *enclave, struct key_request request, uint8_t key[16])
{
	u64 error;

	CALL(enclave, OP_COPY, enclave->scratch, &request, sizeof(request));
	error = CALL(enclave, OP_ENCLU, LEAF_EGETKEY, enclave->scratch, enclave->scratch + 512);
	CALL(enclave, OP_COPY, key, enclave->scratch + 512, 16);
	return error;
}

void signer_seal_key(struct enclave *enclave, uint8_t key[16])
{
	struct key_request request = { .name = KEY_SEAL, .policy = POLICY_MRSIGNER, .svn = 2 };

	EQUAL(get_key(enclave, request, key), 0);
}

static bool accepts(struct enclave *enclave, const struct report *report)
{
	struct key_request request = { .name = KEY_REPORT };
	uint8_t key[16], mac[16];

	memcpy(request.key_id, report->key_id, 32);
	EQUAL(get_key(enclave, request, key), 0);
	REQUIRE(EVP_Q_mac(NULL, "CMAC", NULL, "AES-128-CBC", NULL, key, 16, (const void *)report, 384,
			  mac, 16, NULL));
	return !memcmp(mac, report->mac, 16);
}

CHECK(keys, only_its_target_can_check_a_report)
{
	struct enclave *sender = load((struct options){});
	struct enclave *receiver = load((struct options){ .attributes = ATTRIBUTE_KSS, .config_svn = 3 });
	struct report report = report_for(receiver, (struct target){});
	struct target target = { .config_svn = report.config_svn, .miscselect = report.miscselect };

	EQUAL(report.config_svn, 3);
	memcpy(target.mrenclave, report.mrenclave, 32);
	memcpy(target.attributes, report.attributes, 16);
	report = report_for(sender, target);
	EQUAL(memcmp(report.mrenclave, sender->sigstruct.mrenclave, 32), 0);
	REQUIRE(accepts(receiver, &report));
	REQUIRE(!accepts(sender, &report));
}

CHECK(keys, seal_keys_follow_their_policy)
{
	struct enclave *one = load((struct options){}), *other = load((struct options){ .heap_pages = 1 });
	struct key_request request = { .name = KEY_SEAL, .policy = POLICY_MRSIGNER, .svn = 2 };
	uint8_t keys[2][16];

	EQUAL(get_key(one, request, keys[0]) | get_key(other, request, keys[1]), 0);
	EQUAL(memcmp(keys[0], keys[1], 16), 0);
	request.policy = POLICY_MRENCLAVE;
	EQUAL(get_key(one, request, keys[0]) | get_key(other, request, keys[1]), 0);
	REQUIRE(memcmp(keys[0], keys[1], 16));
	request.svn = 3;
	EQUAL(get_key(one, request, keys[0]), INVALID_ISVSVN);
	EQUAL(get_key(one, (struct key_request){ .name = KEY_PROVISION }, keys[0]), INVALID_ATTRIBUTE);
}

static void keeps_the_vectors(struct enclave *enclave, u64 leaf, u64 result)
{
	u64 scratch = (u64)enclave->scratch;
	struct registers before = { .general = { leaf, scratch, scratch + 512, scratch + 1024 } }, after;

	for (int v = 0; v < 16; v++)
		for (int i = 0; i < 4; i++)
			before.vector[v][i] = pattern(&before.vector[v][i], leaf);
	after = before;
	EQUAL(CALL(enclave, OP_LEAF, &after), result);
	EQUAL(memcmp(after.vector, before.vector, sizeof(before.vector)), 0);
}

/* The monitor uses them for SHA-256 and AES. */
CHECK(keys, leaves_that_derive_keys_change_no_vector_register)
{
	struct enclave *enclave = load((struct options){});

	keeps_the_vectors(enclave, LEAF_EREPORT, LEAF_EREPORT);
	for (u64 name = KEY_REPORT; name <= KEY_SEAL; name++) {
		CALL(enclave, OP_WRITE, enclave->scratch, name);
		keeps_the_vectors(enclave, LEAF_EGETKEY, 0);
	}
}

CHECK(keys, anyone_gets_evidence_for_a_genuine_report_only)
{
	struct enclave *enclave = load((struct options){});
	struct target quoting = { .mrenclave = "nsgx monitor quoting identity v1" };
	struct report report = report_for(enclave, quoting);
	struct nsgx_quote quote = {};
	int fd;

	REQUIRE(!setuid(65534));
	REQUIRE((fd = open("/dev/nsgx", O_RDWR)) >= 0);
	memcpy(quote.report, &report, sizeof(report));
	REQUIRE(!ioctl(fd, NSGX_IOC_QUOTE, &quote));
	EQUAL(memcmp(quote.evidence + 48, &report, 384), 0);

	quote.report[offsetof(struct report, data)] ^= 1;
	REFUSED(ioctl(fd, NSGX_IOC_QUOTE, &quote), EBADMSG);
	report = report_for(enclave, (struct target){});
	memcpy(quote.report, &report, sizeof(report));
	REFUSED(ioctl(fd, NSGX_IOC_QUOTE, &quote), EBADMSG);
	quote.reserved[5] = 1;
	REFUSED(ioctl(fd, NSGX_IOC_QUOTE, &quote), EINVAL);
	REFUSED(ioctl(fd, NSGX_IOC_QUOTE, NULL), EFAULT);
	REFUSED(ioctl(fd, SGX_IOC_ENCLAVE_CREATE, &quote), ENOTTY);
}

/* What sgx_ra_get_msg3_trusted checks. */
CHECK(keys, a_receipt_covers_the_nonce_the_evidence_and_the_certificates)
{
	struct enclave *enclave = load((struct options){});
	struct target quoting = { .mrenclave = "nsgx monitor quoting identity v1" };
	struct report report = report_for(enclave, quoting), answer;
	struct target own = { .miscselect = report.miscselect };
	static struct nsgx_receipt receipt = { .nonce = "a nonce" };
	const uint16_t sizes[] = { 0, 100, NSGX_CERTIFICATES_SIZE };
	static uint8_t hashed[16 + 8192];
	uint8_t data[64] = {};
	int fd;

	REQUIRE((fd = open("/dev/nsgx", O_RDWR)) >= 0);
	memcpy(own.mrenclave, report.mrenclave, 32);
	memcpy(own.attributes, report.attributes, 16);
	memcpy(receipt.target, &own, sizeof(own));
	memcpy(receipt.quote.report, &report, sizeof(report));
	for (int i = 0; i < NSGX_CERTIFICATES_SIZE; i++)
		receipt.certificates[i] = i % 251;
	for (int i = 0; i < 3; i++) {
		receipt.certificates_size = sizes[i];
		REQUIRE(!ioctl(fd, NSGX_IOC_QUOTE_WITH_RECEIPT, &receipt));
		EQUAL(memcmp(receipt.quote.evidence + NSGX_EVIDENCE_SIZE - 4, &sizes[i], 2), 0);
		memcpy(hashed, receipt.nonce, 16);
		memcpy(hashed + 16, receipt.quote.evidence, NSGX_EVIDENCE_SIZE);
		memcpy(hashed + 16 + NSGX_EVIDENCE_SIZE, receipt.certificates, sizes[i]);
		REQUIRE(EVP_Digest(hashed, 16 + NSGX_EVIDENCE_SIZE + sizes[i], data, NULL, EVP_sha256(), NULL));
		memcpy(&answer, receipt.report, sizeof(answer));
		REQUIRE(accepts(enclave, &answer));
		EQUAL(memcmp(answer.data, data, 64), 0);
		EQUAL(memcmp(answer.mrenclave, quoting.mrenclave, 32), 0);
		EQUAL(memcmp(answer.attributes, quoting.attributes, 16), 0);
	}

	receipt.certificates_size++;
	REFUSED(ioctl(fd, NSGX_IOC_QUOTE_WITH_RECEIPT, &receipt), EINVAL);
	receipt.certificates_size = 0;
	memcpy(receipt.target, &quoting, sizeof(quoting));
	REFUSED(ioctl(fd, NSGX_IOC_QUOTE_WITH_RECEIPT, &receipt), EBADMSG);
	memcpy(receipt.quote.report, &answer, sizeof(answer));
	REFUSED(ioctl(fd, NSGX_IOC_QUOTE, &receipt.quote), EBADMSG);
}

/* MSG_REPORT_RSP, as far as it matters here. */
struct snp_response {
	uint32_t status, size;
	uint8_t reserved[24], before[0x30];
	uint32_t vmpl;
	uint8_t between[0x1c], data[64], rest[4000];
};

static struct snp_response snp_report(int fd, uint32_t vmpl)
{
	struct snp_report_req request = { .user_data = "a nonce", .vmpl = vmpl };
	struct snp_response response = {};
	struct snp_guest_request_ioctl params = {
		.msg_version = 1, .req_data = (u64)&request, .resp_data = (u64)&response,
	};

	REQUIRE(!ioctl(fd, SNP_GET_REPORT, &params));
	return response;
}

CHECK(keys, linux_gets_a_vmpl1_report_and_no_vmpl0_one)
{
	struct snp_response response;
	int fd;

	REQUIRE((fd = open("/dev/sev-guest", O_RDWR)) >= 0);
	response = snp_report(fd, 1);
	EQUAL(response.status, 0);
	EQUAL(response.size, 1184);
	EQUAL(response.vmpl, 1);
	EQUAL(strcmp((char *)response.data, "a nonce"), 0);

	response = snp_report(fd, 0);
	COMPARE(response.status, !=, 0);
	EQUAL(response.data[0], 0);
	close(fd);

	/* Nor with VMPL0's own key, which is gone from the secrets page. */
	shell("rmmod sev-guest; insmod modules/sev-guest.ko vmpck_id=0 2>/dev/null; true");
	REFUSED(open("/dev/sev-guest", O_RDWR), ENOENT);
	REQUIRE(logged("Empty VMPCK0"));
}
