/* `kexec` ends the VM. It needs a boot pool of 1 MiB that may grow. */
#include <linux/kernel-page-flags.h>
#include <linux/kexec.h>
#include <sys/reboot.h>
#include <sys/syscall.h>

#include "check.h"

/*
 * Stands for the next kernel. It writes to each page whose number follows it, up to a zero, and
 * then asks the host to end the VM with reason set 15 and code 0x42.
 */
extern const char next_kernel[], next_kernel_end[];
__asm__(".pushsection .rodata\n"
	"next_kernel:\n"
	"	lea next_kernel_end(%rip), %rsi\n"
	"1:	lodsl\n"
	"	shl $12, %rax\n"
	"	jz 2f\n"
	"	movb $1, (%rax)\n"
	"	jmp 1b\n"
	"2:	mov $0xc0010130, %ecx\n"
	"	mov $0x42f100, %eax\n"
	"	xor %edx, %edx\n"
	"	wrmsr\n"
	"	rep; vmmcall\n"
	"	ud2\n"
	"next_kernel_end:\n"
	".popsection");

/* Lists the pages that the driver has taken from Linux. */
static long offline_pages(uint32_t *numbers, long most)
{
	FILE *file = fopen("/proc/kpageflags", "r");
	long count = 0;
	u64 flags;

	REQUIRE(file);
	for (uint32_t number = 0; fread(&flags, sizeof(flags), 1, file); number++) {
		if (flags >> KPF_OFFLINE & 1) {
			COMPARE(count, <, most);
			numbers[count++] = number;
		}
	}
	fclose(file);
	return count;
}

CHECK(kexec, the_next_kernel_can_use_the_pages_of_a_running_enclave)
{
	size_t size = (u64)next_kernel_end - (u64)next_kernel;
	struct job *job = map_pages(1, MAP_SHARED);
	char *image = map_pages(1, MAP_PRIVATE);
	struct kexec_segment segment = { .buf = image, .bufsz = PAGE, .memsz = PAGE };
	uint32_t numbers[1000];
	long count;

	if (!fork()) {
		start(job, load((struct options){ .heap_pages = 2 * MIB / PAGE }), 0,
		      REQUEST(OP_SPIN, 0));
		finish(job);
		_exit(1);
	}
	AWAIT(job->request.result);
	count = offline_pages(numbers, COUNT(numbers));
	COMPARE(count, >=, MIB / PAGE);
	COMPARE(count, >=, counter("epc_lent_pages"));

	/* It is copied into the last, which is lent, since a guard comes before its page. */
	segment.mem = (void *)((u64)numbers[--count] * PAGE);
	memcpy(mempcpy(image, next_kernel, size), numbers, count * sizeof(*numbers));
	REQUIRE(!syscall(SYS_kexec_load, segment.mem, 1, &segment, 0));
	/* So that the boot log has the driver's message. */
	write_text("/proc/sys/kernel/printk", "7");
	REQUIRE(!reboot(RB_KEXEC));
}
