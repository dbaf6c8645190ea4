/* What check.h offers to every check, and to the benchmarks. */
#include <stdarg.h>
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <time.h>

#include "check.h"

#define KLOG_READ_ALL 3

int failures_fd = STDERR_FILENO;

void fail(const char *file, int line, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	dprintf(failures_fd, "# %s:%d: ", file, line);
	vdprintf(failures_fd, format, arguments);
	dprintf(failures_fd, "\n");
	va_end(arguments);
	_exit(1);
}

void refused(const char *file, int line, const char *call, long result, int error)
{
	if (result != -1 || errno != error)
		fail(file, line, "%s gave %ld (errno: %m), wanted %s", call, result, strerrorname_np(error));
}

void note(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	printf("# ");
	vprintf(format, arguments);
	printf("\n");
	va_end(arguments);
}

void shell(const char *format, ...)
{
	va_list arguments;
	char *command;

	va_start(arguments, format);
	REQUIRE(vasprintf(&command, format, arguments) > 0);
	va_end(arguments);
	if (system(command))
		fail(__FILE__, __LINE__, "failed: %s", command);
	free(command);
}

double clock_seconds(clockid_t clock)
{
	struct timespec time;

	REQUIRE(!clock_gettime(clock, &time));
	return time.tv_sec + time.tv_nsec / 1e9;
}

double now(void)
{
	return clock_seconds(CLOCK_MONOTONIC);
}

void write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);

	if (write(fd, text, strlen(text)) < 0)
		fail(__FILE__, __LINE__, "can't write %s: %m", path);
	close(fd);
}

void read_text(const char *path, char *text, size_t size)
{
	int fd = open(path, O_RDONLY);
	ssize_t length = read(fd, text, size - 1);

	if (length <= 0)
		fail(__FILE__, __LINE__, "can't read %s: %m", path);
	text[length] = 0;
	close(fd);
}

long counter(const char *name)
{
	char path[128], text[32];

	snprintf(path, sizeof(path), "/sys/kernel/nsgx/%s", name);
	read_text(path, text, sizeof(text));
	return atol(text);
}

long meminfo(const char *name)
{
	char text[4096], *line;

	read_text("/proc/meminfo", text, sizeof(text));
	REQUIRE(line = strstr(text, name));
	return atol(strchr(line, ':') + 1) * 1024;
}

bool logged(const char *text)
{
	static char log[1 << 18];
	int length = klogctl(KLOG_READ_ALL, log, sizeof(log) - 1);

	REQUIRE(length > 0);
	log[length] = 0;
	return strstr(log, text);
}

void *map_pages(size_t count, int flags)
{
	// cppcheck-suppress invalidFunctionArg ; an anonymous mapping has no file
	void *pages = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

	REQUIRE(pages != MAP_FAILED);
	return pages;
}

void join_group(const char *name)
{
	char path[128];

	if (!mkdir("/run/groups", 0755))
		REQUIRE(!mount("none", "/run/groups", "cgroup2", 0, NULL));
	write_text("/run/groups/cgroup.subtree_control", "+memory");
	snprintf(path, sizeof(path), "/run/groups/%s", name);
	REQUIRE(!mkdir(path, 0755) || errno == EEXIST);
	write_text(strcat(path, "/cgroup.procs"), "0");
}

void keep_to_cpu(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	REQUIRE(!sched_setaffinity(0, sizeof(set), &set));
}

int reap(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}
