/* The calls that touch only a program's own buffer. */

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "internal.h"

int umad_init(void)
{
	return 0;
}

int umad_done(void)
{
	return 0;
}

size_t umad_size(void)
{
	return sizeof(struct header);
}

void *umad_get_mad(struct header *header)
{
	return header + 1;
}

struct address *umad_get_mad_addr(struct header *header)
{
	return &header->address;
}

int umad_status(struct header *header)
{
	return header->status;
}

int umad_get_pkey(struct header *header)
{
	return header->address.pkey_index;
}

int umad_set_pkey(struct header *header, int index)
{
	header->address.pkey_index = index;
	return 0;
}

int umad_set_addr_net(struct header *header, uint16_t lid, uint32_t qpn, int service_level,
		      uint32_t qkey)
{
	struct address *address = &header->address;

	address->lid = lid;
	address->service_level = service_level;
	address->qpn = qpn;
	address->qkey = qkey;
	return 0;
}

int umad_set_addr(struct header *header, int lid, int qpn, int service_level, int qkey)
{
	return umad_set_addr_net(header, htons(lid), htonl(qpn), service_level, htonl(qkey));
}

/* Here alone the flow label comes in the host's byte order. */
int umad_set_grh(struct header *header, const struct address *global)
{
	struct address *address = &header->address;

	address->has_grh = global != NULL;
	if (global) {
		memmove(address->gid, global->gid, sizeof(address->gid));
		address->traffic_class = global->traffic_class;
		address->hop_limit = global->hop_limit;
		address->flow_label = htonl(global->flow_label);
	}
	return 0;
}

int umad_debug(int level)
{
	static _Atomic int current;

	if (level >= 0)
		current = level;
	return current;
}

void umad_addr_dump(const struct address *address)
{
	char gid[INET6_ADDRSTRLEN];

	fprintf(stderr, "umad: LID %u, SL %u, QP %u, Q_Key %#x, P_Key index %u\n", ntohs(address->lid),
		address->service_level, ntohl(address->qpn), ntohl(address->qkey), address->pkey_index);
	if (address->has_grh)
		fprintf(stderr, "umad: GID %s from index %u, hop limit %u, traffic class %u, flow %#x\n",
			inet_ntop(AF_INET6, address->gid, gid, sizeof(gid)), address->gid_index,
			address->hop_limit, address->traffic_class, ntohl(address->flow_label));
}

void umad_dump(void *buffer)
{
	const struct header *header = buffer;

	fprintf(stderr, "umad: agent %u, status %u, timeout %u ms, %u retries\n", header->agent,
		header->status, header->timeout_ms, header->retries);
	umad_addr_dump(&header->address);
}
