/*
 * Puts an SGX runtime on the fast path without changing it. A runtime finds the vDSO with
 * getauxval() and looks __vdso_sgx_enter_enclave up by hand. This getauxval() gives it a copy of
 * the vDSO in which that symbol is nsgx_enter_enclave(), and every other leads to the original.
 */
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "entry.h"
#include "uapi/nsgx.h"

/* glibc's other name for the function that this file replaces. */
unsigned long __getauxval(unsigned long type);

int nsgx_device = -1;
static unsigned long vdso;

/* Returns the first line of the file that has this text, for the caller to free, or NULL. */
static char *find_line(const char *path, const char *text)
{
	FILE *file = fopen(path, "re");
	char *line = NULL;
	size_t size = 0;
	bool found = false;

	if (!file)
		return NULL;
	while (!found && getline(&line, &size, file) > 0)
		found = strstr(line, text);
	fclose(file);
	if (found)
		return line;
	free(line);
	return NULL;
}

/* sgx-gdb knows that a thread is in an enclave by the ENCLU at its AEP, and ours has none. */
static bool under_sgx_gdb(void)
{
	char *line = find_line("/proc/self/status", "TracerPid:"), path[32];
	int tracer = line ? atoi(strchr(line, ':') + 1) : 0;
	bool found;

	free(line);
	if (!tracer)
		return false;
	snprintf(path, sizeof(path), "/proc/%d/maps", tracer);
	line = find_line(path, "/libsgx_ptrace.so");
	found = line;
	free(line);
	return found;
}

static bool open_device(void)
{
	const char *choice = getenv("NSGX_ENTRY");
	int fd;

	if ((choice && !strcmp(choice, "enclu")) || under_sgx_gdb())
		return false;
	fd = open(DEVICE, DEVICE_FLAGS);
	if (fd < 0)
		return false;
	/* A driver that knows the request objects to the argument. */
	if (ioctl(fd, NSGX_IOC_ENTER_AT_DESK, NULL) < 0 && errno == EFAULT) {
		nsgx_device = fd;
		return true;
	}
	close(fd);
	return false;
}

static void redirect_symbols(char *copy, const char *original)
{
	const Elf64_Ehdr *header = (Elf64_Ehdr *)copy;
	const Elf64_Shdr *sections = (Elf64_Shdr *)(copy + header->e_shoff);

	for (const Elf64_Shdr *table = sections; table < sections + header->e_shnum; table++) {
		Elf64_Sym *symbols = (Elf64_Sym *)(copy + table->sh_offset);

		if (table->sh_type != SHT_DYNSYM)
			continue;
		for (size_t i = 0; i < table->sh_size / sizeof(*symbols); i++) {
			const char *name = copy + sections[table->sh_link].sh_offset + symbols[i].st_name;

			/* The vDSO is linked at 0, and the sums that give addresses may wrap. */
			if (!strcmp(name, "__vdso_sgx_enter_enclave"))
				symbols[i].st_value = (Elf64_Addr)nsgx_enter_enclave - (Elf64_Addr)copy;
			else if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC)
				symbols[i].st_value += (Elf64_Addr)original - (Elf64_Addr)copy;
		}
	}
}

static void copy_vdso(void)
{
	const Elf64_Ehdr *header = (Elf64_Ehdr *)vdso;
	/* The section headers are the image's end. */
	size_t size = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
	// cppcheck-suppress invalidFunctionArg ; an anonymous mapping has no file
	char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (copy == MAP_FAILED)
		return;
	memcpy(copy, header, size);
	redirect_symbols(copy, (const char *)header);
	mprotect(copy, size, PROT_READ);
	vdso = (unsigned long)copy;
}

/* Without our driver, on Intel's SGX for one, the program keeps the real vDSO. */
static void choose_vdso(void)
{
	int saved_errno = errno;

	vdso = __getauxval(AT_SYSINFO_EHDR);
	if (vdso && open_device())
		copy_vdso();
	errno = saved_errno;
}

bool nsgx_has_fast_entry(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, choose_vdso);
	return nsgx_device >= 0;
}

__attribute__((visibility("default"))) unsigned long getauxval(unsigned long type)
{
	return type == AT_SYSINFO_EHDR && nsgx_has_fast_entry() ? vdso : __getauxval(type);
}
