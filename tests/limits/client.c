/*
 * Takes one of the limits of an open port to a count or a size, and prints what came of it. Its node must
 * be a host whose ports are Active.
 */

#include <endian.h>
#include <errno.h>
#include <infiniband/umad.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEVICE "hcasim0"

enum { MAD_LEN = 256, VENDOR = 0x40, GET = 1, SEND = 3, OUI = 0x001405, NOBODY = 4000 };
enum { HOUR_MS = 3600000 };

static void *buffer;

static void stop(const char *call, long done, int error)
{
	printf("%s after %ld: %s\n", call, done, strerror(error));
	exit(0);
}

static int open_port(int number, long done)
{
	/* By name, so that it never opens a real device. */
	int port = umad_open_port(DEVICE, number);

	if (port < 0)
		stop("open", done, -port);
	return port;
}

static int add_agent(int port, int rmpp, long done)
{
	struct umad_reg_attr wanted = { .mgmt_class = VENDOR, .mgmt_class_version = 1, .oui = OUI, .rmpp_version = rmpp };
	uint32_t agent;
	int error = umad_register2(port, &wanted, &agent);

	if (error)
		stop("register", done, error);
	return agent;
}

/* A Get that nobody answers, so that it stays open. */
static void send_get(int port, int agent, int length, int rmpp, long done)
{
	uint8_t *mad = umad_get_mad(buffer);
	uint32_t tid = htobe32(done + 1);

	memcpy(mad, (uint8_t[]){ 1, VENDOR, 1, GET }, 4);
	memcpy(mad + 12, &tid, 4);
	memset(mad + 24, rmpp, 3);
	umad_set_addr(buffer, NOBODY, 1, 0, 0x80010000);
	if (umad_send(port, agent, buffer, length, HOUR_MS, 100))
		stop("send", done, errno);
}

/* Registering waits for the server to take all earlier sends, so their refusals are here by then. */
static void report_refusal(int port)
{
	int length = MAD_LEN;
	uint32_t tid;

	add_agent(port, 0, 0);
	if (umad_recv(port, buffer, &length, 100) < 0)
		return;
	memcpy(&tid, (uint8_t *)umad_get_mad(buffer) + 12, 4);
	stop("refused", be32toh(tid) - 1, umad_status(buffer));
}

/* Sends messages to an agent of its own that never reads, until the server drops that. */
static void hoard(int length)
{
	struct umad_reg_attr wanted = { VENDOR, 1, 0, { 1 << SEND }, OUI, 1 };
	int sender = open_port(1, 0), agent = add_agent(sender, 1, 0), hoarder = open_port(1, 0), spare;
	uint8_t *mad = umad_get_mad(buffer);
	umad_port_t own;
	uint32_t unread;

	if (umad_register2(hoarder, &wanted, &unread) || umad_get_port(DEVICE, 1, &own))
		stop("register", 0, errno);
	memcpy(mad, (uint8_t[]){ 1, VENDOR, 1, SEND }, 4);
	memset(mad + 24, 1, 3);
	memcpy(mad + 37, (uint8_t[]){ OUI >> 16, OUI >> 8 & 0xff, OUI & 0xff }, 3);
	umad_set_addr(buffer, own.base_lid, 1, 0, 0x80010000);
	while ((spare = umad_register(hoarder, 1, 1, 0, NULL)) >= 0) {
		umad_unregister(hoarder, spare);
		mad[15]++;
		/* One that finds no room is refused, and the next takes its place. */
		umad_send(sender, agent, buffer, length, 0, 10);
		sleep(1);
	}
}

int main(int count, char **arguments)
{
	const char *what = arguments[1];
	long amount = count > 2 ? atol(arguments[2]) : 0;
	int port, agent;

	/* A message that is far too long must be refused before it is read. */
	buffer = calloc(1, 1024 + (amount > 300 << 20 ? 0 : amount));
	if (!strcmp(what, "port")) {
		open_port(amount, 0);
	} else if (!strcmp(what, "opens")) {
		for (long done = 0; done < amount; done++)
			open_port(1, done);
	} else if (!strcmp(what, "hoard")) {
		hoard(amount);
	} else if (!strcmp(what, "agents")) {
		port = open_port(1, 0);
		for (long done = 0; done < amount; done++)
			add_agent(port, 0, done);
	} else if (!strcmp(what, "sends")) {
		port = open_port(1, 0);
		agent = add_agent(port, 0, 0);
		for (long done = 0; done < amount; done++)
			send_get(port, agent, MAD_LEN, 0, done);
		report_refusal(port);
	} else {
		port = open_port(1, 0);
		agent = add_agent(port, 1, 0);
		for (long done = 0; done < atol(arguments[3]); done++)
			send_get(port, agent, amount, 1, done);
		report_refusal(port);
	}
	puts("taken");
	return 0;
}
