/* The plain VM's init: a stock virtio-fs share, user networking, and streams on a virtio port. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <glob.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "io.h"

static void start_network(void)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = inet_addr("10.0.2.15") };
	struct ifreq request = { .ifr_name = "eth0" };
	int control = socket(AF_INET, SOCK_DGRAM, 0);
	glob_t modules;

	/* Their names sort in the order that they need. */
	MUST(!glob("/modules/virtio_net/*", 0, NULL, &modules));
	for (size_t i = 0; i < modules.gl_pathc; i++)
		MUST(!syscall(SYS_finit_module, open(modules.gl_pathv[i], O_RDONLY), "", 0));
	request.ifr_addr = *(struct sockaddr *)&address;
	MUST(!ioctl(control, SIOCSIFADDR, &request));
	request.ifr_flags = IFF_UP;
	MUST(!ioctl(control, SIOCSIFFLAGS, &request));
}

void set_up_plain_vm(void)
{
	int port;

	mkdir("/dev", 0755);
	mkdir("/share", 0755);
	MUST(!mount("dev", "/dev", "devtmpfs", 0, NULL));
	MUST(!mount("share", "/share", "virtiofs", 0, NULL) && !chdir("/share"));
	start_network();
	/* The port appears when the host has named it, and reads as ended until the host has opened it. */
	do
		usleep(200000);
	while ((port = open("/dev/vport0p1", O_RDWR)) < 0);
	MUST(dup2(port, 0) == 0 && dup2(port, 1) == 1);
}
