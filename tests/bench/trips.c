/* trips OPEN MILLISECONDS: keeps OPEN four-hop Get(NodeInfo) SMPs open, and prints trips a second. */

#include <endian.h>
#include <err.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sm.h>
#include <infiniband/umad_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PERMISSIVE_LID = 0xffff, TIMEOUT_MS = 10000, MOST_OPEN = 1024, NODE_GUID_OFFSET = 12 };

static const uint8_t path[] = { 0, 1, 2, 2, 2 };
/* The far host of chain.topo. */
static const uint64_t far_guid = 0x200;

static int port, agent;
static void *request, *response;
/* By the TID's low bits. */
static char is_open[MOST_OPEN];

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static void ask(unsigned place)
{
	static uint32_t sequence;
	struct umad_smp *smp = umad_get_mad(request);

	smp->tid = htobe64((uint32_t)(++sequence * MOST_OPEN + place));
	is_open[place] = 1;
	if (umad_send(port, agent, request, sizeof(*smp), TIMEOUT_MS, 0))
		err(1, "umad_send");
}

/* Gives the place of the request that was answered. */
static unsigned await_answer(void)
{
	struct umad_smp *smp = umad_get_mad(response);
	int length = sizeof(*smp);
	unsigned place;
	uint64_t guid;

	if (umad_recv(port, response, &length, TIMEOUT_MS) < 0)
		err(1, "umad_recv");
	place = be64toh(smp->tid) % MOST_OPEN;
	memcpy(&guid, smp->data + NODE_GUID_OFFSET, sizeof(guid));
	if (umad_status(response) || be16toh(smp->status) != UMAD_SMP_DIRECTION ||
	    be64toh(guid) != far_guid || !is_open[place])
		errx(1, "this is not the far host's answer to an open request");
	is_open[place] = 0;
	return place;
}

int main(int argc, char **argv)
{
	struct umad_smp smp = {
		.base_version = UMAD_BASE_VERSION,
		.mgmt_class = UMAD_CLASS_SUBN_DIRECTED_ROUTE,
		.class_version = 1,
		.method = UMAD_METHOD_GET,
		.hop_cnt = sizeof(path) - 1,
		.attr_id = htobe16(UMAD_SM_ATTR_NODE_INFO),
		.dr_slid = PERMISSIVE_LID,
		.dr_dlid = PERMISSIVE_LID,
	};
	unsigned open = argc == 3 ? atoi(argv[1]) : 0, trips = 0;
	double start, end;

	if (!open || open > MOST_OPEN)
		errx(2, "usage: trips OPEN MILLISECONDS, with 1 to %d open", MOST_OPEN);
	if (umad_init() || (port = umad_open_port(NULL, 0)) < 0)
		errx(1, "cannot open a port");
	agent = umad_register(port, smp.mgmt_class, smp.class_version, 0, NULL);
	request = umad_alloc(1, umad_size() + sizeof(smp));
	response = umad_alloc(1, umad_size() + sizeof(smp));
	if (agent < 0 || !request || !response)
		errx(1, "cannot register an agent");
	memcpy(smp.initial_path, path, sizeof(path));
	memcpy(umad_get_mad(request), &smp, sizeof(smp));
	umad_set_addr(request, PERMISSIVE_LID, 0, 0, 0);

	start = seconds();
	end = start + atoi(argv[2]) / 1e3;
	for (unsigned place = 0; place < open; place++)
		ask(place);
	while (++trips % 256 || seconds() < end)
		ask(await_answer());
	for (unsigned place = 0; place < open; place++)
		await_answer();
	printf("%.0f\n", (trips - 1 + open) / (seconds() - start));
	return umad_close_port(port);
}
