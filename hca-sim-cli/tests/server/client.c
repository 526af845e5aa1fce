/*
 * A program that uses libibumad. Its first argument names what it does, and it exits with 0 only if
 * all went as it expects. Its node must be a host whose ports are cabled to a switch.
 */

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition), exit(1)))

enum { MAD_LEN = 256, BUFFER_LEN = 64 + MAD_LEN, TIMEOUT_MS = 20000 };
enum { DIRECTED = 0x81, VENDOR = 0x40, GET = 1, SEND = 3, GET_RESPONSE = 0x81, NODE_INFO = 0x11, PORT_INFO = 0x15 };
enum { SMP_DATA = 64, LOCAL_PORT = 36, VENDOR_DATA = 40, OUI = 0x001405 };

struct endpoint {
	int port, agent;
};

/* The exit port at each hop of the SMPs. */
static uint8_t route[64];
static int hops;

static struct endpoint open_smi(int number)
{
	int port = umad_open_port(NULL, number), agent = umad_register(port, DIRECTED, 1, 0, NULL);

	CHECK(port >= 0 && agent >= 0);
	return (struct endpoint){ port, agent };
}

static struct endpoint open_vendor(int number, uint64_t methods)
{
	struct umad_reg_attr wanted = { VENDOR, 1, 0, { methods, 0 }, OUI, 1 };
	int port = umad_open_port(NULL, number);
	uint32_t agent;

	CHECK(port >= 0 && umad_register2(port, &wanted, &agent) == 0);
	return (struct endpoint){ port, agent };
}

static uint8_t *start_mad(void *buffer, int class, int attribute, uint32_t tid)
{
	uint8_t *mad = umad_get_mad(buffer);

	tid = htobe32(tid);
	memcpy(mad, (uint8_t[]){ 1, class, 1, GET }, 4);
	memcpy(mad + 12, &tid, 4);
	mad[17] = attribute;
	return mad;
}

static uint32_t tid_of(void *buffer)
{
	uint32_t tid;

	memcpy(&tid, (uint8_t *)umad_get_mad(buffer) + 12, 4);
	return be32toh(tid);
}

static int send_smp(struct endpoint from, int attribute, uint32_t tid)
{
	uint64_t buffer[BUFFER_LEN / 8] = { 0 };
	uint8_t *mad = start_mad(buffer, DIRECTED, attribute, tid);

	mad[7] = hops;
	memset(mad + 32, 0xff, 4);
	memcpy(mad + 129, route, hops);
	umad_set_addr(buffer, 0xffff, 0, 0, 0);
	return umad_send(from.port, from.agent, buffer, MAD_LEN, 1000, 3);
}

static uint8_t *take_answer(struct endpoint at, void *buffer)
{
	uint8_t *mad = umad_get_mad(buffer);
	int length = MAD_LEN;

	CHECK(umad_recv(at.port, buffer, &length, TIMEOUT_MS) == at.agent);
	CHECK(umad_status(buffer) == 0 && length == MAD_LEN && mad[3] == GET_RESPONSE);
	return mad;
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* Makes `total` round trips with `open` at a time. Each must be answered once. */
static void round_trips(struct endpoint smi, unsigned open, unsigned total)
{
	uint64_t buffer[BUFFER_LEN / 8];
	char *answered = calloc(total, 1);
	double start = seconds();

	for (unsigned sent = 0, done = 0; done < total; done++) {
		while (sent < total && sent - done < open)
			CHECK(send_smp(smi, NODE_INFO, sent++) == 0);
		take_answer(smi, buffer);
		CHECK(tid_of(buffer) < sent && !answered[tid_of(buffer)]++);
	}
	printf("%u answered, %.0f a second\n", total, total / (seconds() - start));
	fflush(stdout);
	free(answered);
}

static void time_out(void)
{
	struct endpoint vendor = open_vendor(1, 0);
	uint64_t buffer[BUFFER_LEN / 8] = { 0 };
	int length = MAD_LEN;
	double start = seconds();

	CHECK(umad_recv(vendor.port, buffer, &length, 0) == -EWOULDBLOCK);
	length = MAD_LEN;
	CHECK(umad_recv(vendor.port, buffer, &length, 20) == -ETIMEDOUT);
	start_mad(buffer, VENDOR, 0x99, 77);
	umad_set_addr(buffer, 4000, 1, 0, 0x80010000);
	CHECK(umad_send(vendor.port, vendor.agent, buffer, MAD_LEN, 100, 2) == 0);
	memset(buffer, 0, sizeof(buffer));
	CHECK(umad_recv(vendor.port, buffer, &length, TIMEOUT_MS) == vendor.agent);
	CHECK(umad_status(buffer) == ETIMEDOUT && length == 24 && tid_of(buffer) == 77);
	CHECK(seconds() - start > 0.3);
}

static void make_mistakes(void)
{
	struct endpoint smi = open_smi(1);
	uint64_t buffer[BUFFER_LEN / 8] = { 0 };
	int length = MAD_LEN;

	CHECK(umad_open_port("mlx5_0", 1) < 0 && umad_open_port(NULL, 7) < 0);
	CHECK(umad_register(smi.port, 0x60, 1, 0, NULL) == -EPERM);
	CHECK(umad_send(smi.port, smi.agent + 1, buffer, MAD_LEN, 0, 0) == -EIO);
	CHECK(umad_send(smi.port, smi.agent, buffer, 8, 0, 0) == -EIO && errno == EINVAL);
	route[hops++] = 9;
	CHECK(send_smp(smi, NODE_INFO, 5) == 0);
	CHECK(umad_recv(smi.port, buffer, &length, TIMEOUT_MS) == smi.agent);
	CHECK(umad_status(buffer) == EINVAL && tid_of(buffer) == 5);
	for (int agent = 1; agent < 32; agent++)
		CHECK(umad_register(smi.port, DIRECTED, 1, 0, NULL) == agent);
	CHECK(umad_register(smi.port, DIRECTED, 1, 0, NULL) < 0);
	CHECK(umad_unregister(smi.port, 3) == 0 && umad_unregister(smi.port, 3) < 0);
	CHECK(umad_register(smi.port, DIRECTED, 1, 0, NULL) == 3);
	CHECK(umad_close_port(smi.port) == 0 && send_smp(smi, NODE_INFO, 6) == -EIO && errno == EBADF);
}

static void *check_own_port(void *argument)
{
	int number = (intptr_t)argument;
	struct endpoint smi = open_smi(number);
	uint64_t buffer[BUFFER_LEN / 8];

	for (uint32_t tid = 0; tid < 500; tid++) {
		CHECK(send_smp(smi, NODE_INFO, tid) == 0);
		CHECK(take_answer(smi, buffer)[SMP_DATA + LOCAL_PORT] == number);
		CHECK(tid_of(buffer) == tid);
	}
	CHECK(umad_close_port(smi.port) == 0);
	return NULL;
}

static void use_threads(void)
{
	pthread_t threads[6];

	for (intptr_t i = 0; i < 6; i++)
		CHECK(!pthread_create(&threads[i], NULL, check_own_port, (void *)(1 + i % 2)));
	for (int i = 0; i < 6; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

static void *wait_for_ever(void *endpoint)
{
	uint64_t buffer[BUFFER_LEN / 8];
	int length = MAD_LEN;

	return (void *)(intptr_t)umad_recv(((struct endpoint *)endpoint)->port, buffer, &length, -1);
}

static void cancel_a_receiver(void)
{
	struct endpoint smi = open_smi(1);
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, wait_for_ever, &smi));
	usleep(50000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	round_trips(smi, 1, 10);
}

static void poll_the_descriptor(void)
{
	struct endpoint smi = open_smi(1);
	struct pollfd watch = { .fd = umad_get_fd(smi.port), .events = POLLIN };
	struct epoll_event event = { .events = EPOLLIN };
	int epoll = epoll_create1(0);
	uint64_t buffer[BUFFER_LEN / 8];

	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, watch.fd, &event));
	for (int round = 0; round < 600; round++) {
		CHECK(poll(&watch, 1, 0) == 0 && epoll_wait(epoll, &event, 1, 0) == 0);
		for (int tid = 0; tid < 3; tid++)
			CHECK(send_smp(smi, NODE_INFO, tid) == 0);
		for (int tid = 0; tid < 3; tid++) {
			/* The library sees the one way to wait, and not the other. */
			CHECK((rand() % 2 ? poll(&watch, 1, TIMEOUT_MS) : epoll_wait(epoll, &event, 1, TIMEOUT_MS)) == 1);
			CHECK(umad_poll(smi.port, 0) == 0);
			take_answer(smi, buffer);
		}
	}
}

static void share(char *program)
{
	struct endpoint smi = open_smi(1), copy = { dup(smi.port), smi.agent };
	uint64_t buffer[BUFFER_LEN / 8];
	char *answered = calloc(4000, 1);
	int status;

	/* A file that gets the number of a closed port is a plain one. */
	CHECK(!close(smi.port) && dup2(open("/dev/zero", O_RDWR), smi.port) == smi.port);
	CHECK(write(smi.port, "x", 1) == 1 && read(smi.port, buffer, 1) == 1);
	round_trips(copy, 4, 100);
	CHECK(dup2(copy.port, smi.port) == smi.port && fcntl(copy.port, F_DUPFD, 50) == 50);
	round_trips(smi, 4, 100);

	for (uint32_t child = 0; child < 4; child++) {
		if (fork())
			continue;
		for (uint32_t tid = child * 1000; tid < (child + 1) * 1000; tid++)
			CHECK(send_smp(copy, NODE_INFO, tid) == 0);
		exit(0);
	}
	for (int done = 0; done < 4000; done++)
		CHECK(take_answer(smi, buffer) && !answered[tid_of(buffer)]++);
	while (wait(&status) > 0)
		CHECK(status == 0);
	execl(program, program, "inherit", NULL);
	exit(1);
}

/* Without the P_Key index, and with reads that wait. */
static void use_old_header(void)
{
	/* REGISTER_AGENT, of an agent for responses on QP0. */
	uint32_t wanted[7] = { 0 }, buffer[BUFFER_LEN / 4] = { 0, 0, 1000, 3, 0, 0, 0, 0xffff };
	int port = open("/dev/infiniband/umad0", O_RDWR);
	uint8_t *mad = (uint8_t *)buffer + 56;

	CHECK(!ioctl(port, _IOWR(0x1b, 1, wanted), wanted) && ioctl(port, _IO(0x1b, 3)) && errno == EINVAL);
	memcpy(mad, (uint8_t[]){ 1, DIRECTED, 1, GET }, 4);
	mad[17] = NODE_INFO;
	memset(mad + 32, 0xff, 4);
	CHECK(write(port, buffer, 56 + MAD_LEN) == 56 + MAD_LEN);
	CHECK(read(port, buffer, 100) < 0 && errno == EINVAL);
	CHECK(read(port, buffer, sizeof(buffer)) == 56 + MAD_LEN && buffer[4] == 56 + MAD_LEN);
	CHECK(mad[3] == GET_RESPONSE && mad[SMP_DATA + LOCAL_PORT] == 1);
}

static int lid_of(int number)
{
	struct endpoint smi = open_smi(number);
	uint64_t buffer[BUFFER_LEN / 8];
	uint8_t *info;

	CHECK(send_smp(smi, PORT_INFO, 1) == 0);
	info = take_answer(smi, buffer) + SMP_DATA;
	return info[16] << 8 | info[17];
}

/* Port 2 answers a Get from port 1 with an RMPP transfer of this many bytes. */
static void transfer(int size)
{
	struct endpoint asker = open_vendor(1, 0), server = open_vendor(2, 1 << GET);
	int total = VENDOR_DATA + size, length = MAD_LEN;
	void *sent = calloc(1, BUFFER_LEN + size), *received = calloc(1, BUFFER_LEN + size);
	uint8_t *mad = start_mad(sent, VENDOR, 0x99, 1);

	memcpy(mad + 37, (uint8_t[]){ OUI >> 16, OUI >> 8, OUI & 0xff }, 3);
	umad_set_addr(sent, lid_of(2), 1, 0, 0x80010000);
	CHECK(umad_send(asker.port, asker.agent, sent, MAD_LEN, TIMEOUT_MS, 0) == 0);
	CHECK(umad_recv(server.port, sent, &length, TIMEOUT_MS) == server.agent);

	mad[3] = GET_RESPONSE;
	memcpy(mad + 24, (uint8_t[]){ 1, 1, 1 }, 3);
	for (int i = 0; i < size; i++)
		mad[VENDOR_DATA + i] = rand();
	CHECK(umad_send(server.port, server.agent, sent, total, 0, 3) == 0);
	if (total > MAD_LEN)
		CHECK(umad_recv(asker.port, received, &length, TIMEOUT_MS) == -ENOSPC && errno == ENOSPC);
	CHECK(umad_recv(asker.port, received, &length, TIMEOUT_MS) == asker.agent);
	CHECK(umad_status(received) == 0 && length == total);
	CHECK(!memcmp((uint8_t *)umad_get_mad(received) + VENDOR_DATA, mad + VENDOR_DATA, size));
}

/* An agent that has not asked for RMPP acknowledges the first segment, and gets the others. */
static void take_segments(void)
{
	struct umad_reg_attr wanted = { VENDOR, 1, 0, { 1 << SEND, 0 }, OUI, 0 };
	struct endpoint sender = open_vendor(1, 0);
	int port = umad_open_port(NULL, 2), length = MAD_LEN;
	void *buffer = calloc(1, 1024);
	uint8_t *mad = start_mad(buffer, VENDOR, 0x99, 1);
	uint32_t agent;

	CHECK(umad_register2(port, &wanted, &agent) == 0);
	mad[3] = SEND;
	memcpy(mad + 24, (uint8_t[]){ 1, 1, 1 }, 3);
	memcpy(mad + 37, (uint8_t[]){ OUI >> 16, OUI >> 8, OUI & 0xff }, 3);
	umad_set_addr(buffer, lid_of(2), 1, 0, 0x80010000);
	CHECK(umad_send(sender.port, sender.agent, buffer, VENDOR_DATA + 3 * 216, 0, 0) == 0);
	for (int segment = 1; segment <= 3;) {
		CHECK(umad_recv(port, buffer, &length, TIMEOUT_MS) == (int)agent && length == MAD_LEN);
		/* The first is repeated if this process is slow. */
		segment += mad[31] == segment;
		if (mad[31] != 1)
			continue;
		mad[3] |= 0x80;
		memcpy(mad + 24, (uint8_t[]){ 1, 2, 1, 0, 0, 0, 0, 1, 0, 0, 0, 9 }, 12);
		CHECK(umad_send(port, agent, buffer, MAD_LEN, 0, 0) == 0);
	}
}

/* Waits for the server to end or to drop this client. */
static void expect_loss(struct endpoint at)
{
	intptr_t result;

	while ((result = (intptr_t)wait_for_ever(&at)) >= 0)
		;
	CHECK(result == -EIO && send_smp(at, NODE_INFO, 0) == -EIO);
}

/* Overwrites the word by which the library tells the server how much it has written. */
static void scribble(uint32_t word)
{
	struct endpoint smi = open_smi(1);
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512] = "";

	while (!strstr(line, "hca-sim rings"))
		CHECK(fgets(line, sizeof(line), maps));
	*(volatile uint32_t *)strtoul(line, NULL, 16) = word;
	CHECK(umad_register(smi.port, DIRECTED, 1, 0, NULL) < 0);
	expect_loss(smi);
}

/* Tries again after every failure, as OpenSM does, and says how many there were in two seconds. */
static void persist(int sends)
{
	struct endpoint smi = open_smi(1);
	long failures = 0;

	puts("holding");
	fflush(stdout);
	expect_loss(smi);
	for (double start = seconds(); seconds() - start < 2; failures++)
		CHECK((sends ? send_smp(smi, NODE_INFO, 0) : (intptr_t)wait_for_ever(&smi)) == -EIO);
	CHECK(failures < 100);
}

static void count_signals(void)
{
	struct endpoint smi = open_smi(1);
	sigset_t interrupt;

	sigemptyset(&interrupt);
	sigaddset(&interrupt, SIGINT);
	sigprocmask(SIG_BLOCK, &interrupt, NULL);
	setlinebuf(stdout);
	for (int count = 0;;) {
		/* A server that has answered twice has passed on the signals that it had. */
		for (int trip = 0; trip < 2; trip++)
			CHECK(umad_unregister(smi.port, umad_register(smi.port, DIRECTED, 1, 0, NULL)) == 0);
		printf("%d signals\n", count);
		CHECK(sigwaitinfo(&interrupt, NULL) == SIGINT);
		printf("signal %d\n", ++count);
	}
}

int main(int count, char **arguments)
{
	const char *what = count > 1 ? arguments[1] : "";

	if (!strcmp(what, "trips") && count >= 4) {
		for (int i = 4; i < count && hops < 63; i++)
			route[hops++] = atoi(arguments[i]);
		round_trips(open_smi(1), atoi(arguments[2]), atoi(arguments[3]));
	} else if (!strcmp(what, "stay")) {
		/* One trip for each byte of input. */
		struct endpoint smi = open_smi(1);

		route[hops++] = 1;
		do
			round_trips(smi, 1, 1);
		while (getchar() != EOF);
	} else if (!strcmp(what, "claim")) {
		open_vendor(1, 1 << GET);
	} else if (!strcmp(what, "hold") || !strcmp(what, "idle")) {
		struct endpoint vendor = open_vendor(1, !strcmp(what, "hold") << GET);

		puts("holding");
		fflush(stdout);
		expect_loss(vendor);
	} else if (!strcmp(what, "never-read")) {
		struct endpoint smi = open_smi(1);

		for (uint32_t tid = 0; send_smp(smi, NODE_INFO, tid) == 0; tid++)
			CHECK(tid < 10000000);
	} else if (!strcmp(what, "transfer") && count == 3) {
		transfer(atoi(arguments[2]));
	} else if (!strcmp(what, "persist") && count == 3) {
		persist(!strcmp(arguments[2], "sending"));
	} else if (!strcmp(what, "count-signals")) {
		count_signals();
	} else if (!strcmp(what, "time-out")) {
		time_out();
	} else if (!strcmp(what, "mistakes")) {
		make_mistakes();
	} else if (!strcmp(what, "threads")) {
		use_threads();
	} else if (!strcmp(what, "cancel")) {
		cancel_a_receiver();
	} else if (!strcmp(what, "poll")) {
		poll_the_descriptor();
	} else if (!strcmp(what, "share")) {
		share(arguments[0]);
	} else if (!strcmp(what, "inherit")) {
		/* The real library learns the length of headers when it opens a port. */
		umad_close_port(umad_open_port(NULL, 1));
		round_trips((struct endpoint){ 50, 0 }, 4, 100);
	} else if (!strcmp(what, "old-header")) {
		use_old_header();
	} else if (!strcmp(what, "segments")) {
		take_segments();
	} else if (!strcmp(what, "babble")) {
		scribble(100);
	} else {
		CHECK(!strcmp(what, "scribble"));
		scribble(UINT32_MAX);
	}
	return 0;
}
