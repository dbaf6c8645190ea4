/* What glibc exports only since 2.33. On x86-64 its structures are the kernel's. */
#include <sys/syscall.h>
#include <unistd.h>

int stat(const char *path, void *found)
{
	return syscall(SYS_stat, path, found);
}

int stat64(const char *path, void *found) __attribute__((alias("stat")));

int fstat64(int fd, void *found)
{
	return syscall(SYS_fstat, fd, found);
}
