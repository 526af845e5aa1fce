/*
 * What client.c needs of libibumad, on the kernel's own interface, so that `make test` needs no
 * rdma-core. `make interop` builds the client with the real library.
 */
#pragma once

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/ib_user_mad.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

struct umad_reg_attr {
	uint8_t mgmt_class, mgmt_class_version;
	uint32_t flags;
	uint64_t method_mask[2];
	uint32_t oui;
	uint8_t rmpp_version;
};

#define umad_close_port close
#define umad_get_fd(port) (port)
#define umad_get_mad(buffer) ((void *)((struct ib_user_mad *)(buffer))->data)
#define umad_status(buffer) (((struct ib_user_mad_hdr *)(buffer))->status)

static int umad_open_port(const char *device, int number)
{
	char path[64];
	int port;

	sprintf(path, "/dev/infiniband/umad%d", device ? 99 : number - 1);
	port = open(path, O_RDWR | O_NONBLOCK);
	return port < 0 || ioctl(port, IB_USER_MAD_ENABLE_PKEY) ? -errno : port;
}

static int umad_register(int port, int class, int version, uint8_t rmpp_version, long *methods)
{
	struct ib_user_mad_reg_req wanted = { .qpn = class != 0x81, .mgmt_class = class, version, .rmpp_version = rmpp_version };

	return methods || ioctl(port, IB_USER_MAD_REGISTER_AGENT, &wanted) ? -EPERM : (int)wanted.id;
}

static int umad_register2(int port, struct umad_reg_attr *from, uint32_t *agent)
{
	struct ib_user_mad_reg_req2 wanted = { 0, 1, from->mgmt_class, from->mgmt_class_version, 0, from->flags,
					       { from->method_mask[0] }, from->oui, from->rmpp_version, { 0 } };

	if (ioctl(port, IB_USER_MAD_REGISTER_AGENT2, &wanted))
		return errno;
	*agent = wanted.id;
	return 0;
}

static int umad_unregister(int port, int agent)
{
	return ioctl(port, IB_USER_MAD_UNREGISTER_AGENT, &agent);
}

static void umad_set_addr(void *buffer, int lid, int qpn, int service_level, int qkey)
{
	struct ib_user_mad_hdr *header = buffer;

	header->lid = htobe16(lid);
	header->qpn = htobe32(qpn);
	header->sl = service_level;
	header->qkey = htobe32(qkey);
}

static int umad_send(int port, int agent, void *buffer, int length, int timeout_ms, int retries)
{
	struct ib_user_mad_hdr *header = buffer;

	header->id = agent;
	header->timeout_ms = timeout_ms;
	header->retries = retries;
	return write(port, buffer, sizeof(*header) + length) < 0 ? -EIO : 0;
}

static int umad_poll(int port, int timeout_ms)
{
	return poll(&(struct pollfd){ .fd = port, .events = POLLIN }, 1, timeout_ms) > 0 ? 0 : -ETIMEDOUT;
}

static int umad_recv(int port, void *buffer, int *length, int timeout_ms)
{
	struct ib_user_mad_hdr *header = buffer;
	ssize_t count;

	if (timeout_ms && umad_poll(port, timeout_ms))
		return -ETIMEDOUT;
	count = read(port, buffer, sizeof(*header) + *length);
	*length = (count < 0 ? header->length : count) - sizeof(*header);
	return count < 0 ? -errno : (int)header->id;
}
