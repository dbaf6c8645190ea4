/* A server on each side, and a native client, over loopback. The cost is that of both ends. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include "harness.h"

#define REQUESTS 1000

struct network {
	struct instance *server, *client;
	struct background serving;
	struct sockaddr_in address;
	int listener;
};

static int open_socket(void)
{
	int file = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	REQUIRE(file >= 0 && !setsockopt(file, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
	return file;
}

/* Returns the file's size. */
static size_t read_file(const char *kind, const char *ending, char *bytes, size_t room, time_t *written)
{
	const char *path = named("%s.%s", kind, ending);
	int file = open(path, O_RDONLY);
	struct stat status;

	if (file < 0 || fstat(file, &status) || read(file, bytes, room) != status.st_size)
		fail(__FILE__, __LINE__, "can't read %s, which `make` puts beside this program: %m", path);
	close(file);
	if (written)
		*written = status.st_mtime;
	return status.st_size;
}

static void open_network(struct network *network, enum side side, const char *kind, u64 connections)
{
	socklen_t length = sizeof(network->address);
	char bytes[4096];
	time_t issued;
	size_t certificate = read_file(kind, "crt", bytes, sizeof(bytes), &issued);
	size_t key = read_file(kind, "key", bytes + certificate, sizeof(bytes) - certificate, NULL);

	*network = (struct network){
		.server = open_instance(side, 0), .client = open_instance(NATIVE, 0), .listener = open_socket(),
		.address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } },
	};
	REQUIRE(!bind(network->listener, (struct sockaddr *)&network->address, length));
	REQUIRE(!getsockname(network->listener, (struct sockaddr *)&network->address, &length));
	REQUIRE(!listen(network->listener, 16));
	ECALL(network->server, ECALL_configure_server, COPY_IN, certificate, 0, bytes, certificate + key);
	/* The client's date is the day after the certificate was made, so that it never expires. */
	ECALL(network->client, ECALL_configure_client, COPY_IN, issued + 86400, 0, bytes, certificate);
	start_ecall(&network->serving, network->server,
		    (struct call){ ECALL_serve, .a = network->listener, .b = connections });
}

static void close_network(struct network *network)
{
	close(network->listener);
	close_instance(network->server);
	close_instance(network->client);
}

static void connect_client(struct network *network)
{
	int file = open_socket();

	REQUIRE(!connect(file, (struct sockaddr *)&network->address, sizeof(network->address)));
	ECALL(network->client, ECALL_connect, .a = file);
}

static void shake_hands(struct network *network, u64 count)
{
	while (count--) {
		connect_client(network);
		ECALL(network->client, ECALL_disconnect);
	}
}

static void measure_handshakes(const char *kind, u64 count)
{
	EACH_SIDE(side) {
		struct network network;
		struct reading before;

		open_network(&network, side, kind, 2 + count);
		shake_hands(&network, 2);
		before = meter_read_at_rest();
		shake_hands(&network, count);
		EQUAL(finish_ecall(&network.serving), 0);
		report_cost(meter_since(before), count, "tls.%s.%s", kind, side_names[side]);
		close_network(&network);
	}
}

void bench_tls(void)
{
	measure_handshakes("ecdsa", scaled(200));
	measure_handshakes("rsa", scaled(60));
}

/* One connection, kept alive. */
void bench_http(void)
{
	static const u64 sizes[] = { 0, 1024, 2048, 4096, 8192 };
	u64 count = scaled(REQUESTS);

	EACH_SIDE(side) {
		struct network network;

		open_network(&network, side, "ecdsa", 1);
		connect_client(&network);
		for (size_t i = 0; i < COUNT(sizes); i++) {
			struct reading before;

			EQUAL(ECALL(network.client, ECALL_get, .a = sizes[i]), sizes[i]);
			before = meter_read_at_rest();
			for (u64 request = 0; request < count; request++)
				EQUAL(ECALL(network.client, ECALL_get, .a = sizes[i]), sizes[i]);
			report_cost(meter_since(before), count, "http.%lu.%s", sizes[i], side_names[side]);
		}
		ECALL(network.client, ECALL_disconnect);
		EQUAL(finish_ecall(&network.serving), COUNT(sizes) * (1 + count));
		close_network(&network);
	}
}
