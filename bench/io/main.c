/*
 * The guest's end of the benchmarks of files, streams and ports; the host's is bench/runner/src/io.
 * The same program runs under `nsgx run` and as the init of a plain VM. Each order on stdin is a
 * record "PLACE DEED COUNT SIZE", and is answered by an empty line when it has been carried out.
 */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "io.h"

#define ORDER_SIZE 64
#define PORT 7000
#define BLOCK (64 << 10)
/* All data is these bytes over and over: 1 to 251, and again from each block's start. */
static char pattern[BLOCK];

static void give(int fd, size_t size)
{
	for (size_t done = 0; done < size;) {
		size_t at = done % BLOCK, left = size - done;
		ssize_t count = write(fd, pattern + at, left < BLOCK - at ? left : BLOCK - at);

		MUST(count > 0);
		done += count;
	}
}

/* Only both ends of each read are checked: under emulation, comparing would cost as much as the I/O. */
static void take(int fd, size_t size)
{
	static char buffer[BLOCK];

	for (size_t done = 0; done < size;) {
		ssize_t count = read(fd, buffer, size - done < BLOCK ? size - done : BLOCK);

		MUST(count > 0 && buffer[0] == pattern[done % BLOCK]);
		done += count;
		MUST(buffer[count - 1] == pattern[(done - 1) % BLOCK]);
	}
}

/* `in` takes the bytes, `out` gives them, and `echo` does both. */
static void exchange(const char *deed, int from, int to, size_t size)
{
	if (strcmp(deed, "out"))
		take(from, size);
	if (strcmp(deed, "in"))
		give(to, size);
}

static void use_files(const char *folder, const char *deed, long count, size_t size)
{
	for (long i = 0; i < count; i++) {
		char path[2 * ORDER_SIZE];
		int fd;

		snprintf(path, sizeof(path), "%s/%ld", folder, i);
		fd = open(path, strcmp(deed, "in") ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY, 0644);
		MUST(fd >= 0);
		exchange(deed, fd, fd, size);
		MUST(!close(fd));
	}
}

static void serve(int listener, const char *deed, long count, size_t size)
{
	int fd = accept(listener, NULL, NULL);

	MUST(fd >= 0);
	for (long i = 0; i < count; i++)
		exchange(deed, fd, fd, size);
	MUST(!close(fd));
}

static int listen_on_port(void)
{
	struct sockaddr_in address = { AF_INET, .sin_port = htons(PORT) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	MUST(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	MUST(!bind(fd, (struct sockaddr *)&address, sizeof(address)) && !listen(fd, 16));
	return fd;
}

static bool read_order(char order[ORDER_SIZE])
{
	for (ssize_t done = 0, count; done < ORDER_SIZE; done += count)
		if ((count = read(0, order + done, ORDER_SIZE - done)) <= 0)
			return false;
	return true;
}

int main(int words, char **arguments)
{
	char order[ORDER_SIZE + 1] = "", place[ORDER_SIZE + 1], deed[ORDER_SIZE + 1];
	int listener;

	if (words > 1 && !strcmp(arguments[1], "plain"))
		set_up_plain_vm();
	for (size_t i = 0; i < BLOCK; i++)
		pattern[i] = i % 251 + 1;
	listener = listen_on_port();
	setvbuf(stdout, NULL, _IOFBF, BUFSIZ);
	while (puts("") >= 0 && !fflush(stdout) && read_order(order)) {
		size_t size;
		long count;

		MUST(sscanf(order, "%64s %64s %ld %zu", place, deed, &count, &size) == 4);
		if (!strcmp(place, "counters"))
			print_counters();
		else if (!strcmp(place, "streams"))
			for (long i = 0; i < count; i++)
				exchange(deed, 0, 1, size);
		else if (!strcmp(place, "port"))
			serve(listener, deed, count, size);
		else if (!strcmp(place, "connections"))
			for (long i = 0; i < count; i++)
				serve(listener, deed, 1, size);
		else
			use_files(place, deed, count, size);
	}
	return 0;
}
