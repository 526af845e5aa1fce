/* What the network shows of a simulated host. */

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <sys/socket.h>

#include "internal.h"

/* If the kernel's RDMA netlink answers, the libraries never look in sysfs. */
HOOK(int, socket, int family, int type, int protocol)
{
	return family == AF_NETLINK && protocol == NETLINK_RDMA ? fail(EPROTONOSUPPORT) : NEXT(socket)(family, type, protocol);
}

/* libfabric finds a device by its IPoIB interface. The list is one allocation, so ours is not freed with it. */
HOOK(int, getifaddrs, struct ifaddrs **list)
{
	static struct sockaddr_in address = { .sin_family = AF_INET }, mask = { .sin_family = AF_INET };
	static struct ifaddrs interface = {
		.ifa_name = "ib0",
		.ifa_flags = IFF_UP | IFF_RUNNING | IFF_MULTICAST,
		.ifa_addr = (struct sockaddr *)&address,
		.ifa_netmask = (struct sockaddr *)&mask,
	};
	char text[PATH_MAX];
	int no_fd;

	if (NEXT(getifaddrs)(list))
		return -1;
	if (*list && !request("address", "", text, &no_fd) && inet_pton(AF_INET, text, &address.sin_addr) == 1) {
		inet_pton(AF_INET, "255.128.0.0", &mask.sin_addr);
		while (*list)
			list = &(*list)->ifa_next;
		*list = &interface;
	}
	return 0;
}
