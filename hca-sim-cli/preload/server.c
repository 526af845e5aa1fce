/* The two ways to the server: a request on its socket, and a call on an open device. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

#define PROTOCOL "hca-sim/2"

struct call_header {
	uint64_t operation, argument;
};

struct answer_header {
	uint64_t error, address;
};

int64_t monotonic_nanos(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Programs retry, and one explanation is enough. */
static int report(int error, const char *message, const char *detail)
{
	static atomic_flag has_reported = ATOMIC_FLAG_INIT;

	if (*message && !atomic_flag_test_and_set(&has_reported))
		fprintf(stderr, "hca-sim: %s%s\n", message, detail);
	return fail(error);
}

int server_lost(void)
{
	return report(EIO, "the server has ended or dropped this client; see its messages", "");
}

static ssize_t send_with(int fd, struct iovec parts[2], const int *given, int count)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))] = { 0 };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2, .msg_control = control };
	struct cmsghdr *rights = (struct cmsghdr *)control;
	struct pollfd room = { .fd = fd, .events = POLLOUT };
	ssize_t sent;

	message.msg_controllen = CMSG_SPACE(count * sizeof(int));
	*rights = (struct cmsghdr){ .cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(rights), given, count * sizeof(int));
	while ((sent = sendmsg(fd, &message, MSG_NOSIGNAL)) < 0 && (errno == EINTR || errno == EAGAIN))
		poll(&room, 1, -1);
	return sent;
}

static ssize_t receive_with(int fd, struct iovec *parts, int count, int *taken)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = count, .msg_control = control, .msg_controllen = sizeof(control) };
	ssize_t received;

	while ((received = recvmsg(fd, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR)
		;
	if (received > 0 && message.msg_flags & MSG_CTRUNC)
		return fail(EMFILE);
	if (received > 0 && CMSG_FIRSTHDR(&message))
		memcpy(taken, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(int));
	return received;
}

static int exchange_lines(int server, const char *verb, const char *operand, char line[PATH_MAX], int *taken)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	const char *path = getenv("HCA_SIM_SOCKET"), *node = getenv("SIM_HOST");
	ssize_t length = snprintf(line, PATH_MAX, PROTOCOL "\t%s\t%s\t%s\n", verb, operand, node ? node : ""), count;
	char *rest;
	int error;

	if (!path || strlen(path) >= sizeof(address.sun_path))
		return report(ENODEV, "HCA_SIM_SOCKET names no socket; start this program with `hca-sim exec` or `hca-sim run`", "");
	if (length >= PATH_MAX || strchr(line, '\n') != line + length - 1)
		return report(ENODEV, "SIM_HOST is too long for a node's name, or has a line break", "");
	strcpy(address.sun_path, path);
	while (connect(server, (struct sockaddr *)&address, sizeof(address)))
		if (errno != EINTR)
			return report(ENODEV, "there is no server; start one with `hca-sim serve FILE --socket` and ", path);
	if (send(server, line, length, MSG_NOSIGNAL) != length)
		return server_lost();
	for (length = 0; !length || line[length - 1] != '\n'; length += count) {
		count = receive_with(server, &(struct iovec){ line + length, PATH_MAX - length }, 1, taken);
		if (count <= 0)
			return count && errno == EMFILE ? -1 : server_lost();
	}
	line[length - 1] = '\0';
	error = strtol(line, &rest, 10);
	rest += *rest == '\t';
	memmove(line, rest, strlen(rest) + 1);
	return error ? report(error, line, "") : 0;
}

int request(const char *verb, const char *operand, char result[PATH_MAX], int *taken)
{
	int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), cancel_state, outcome;

	if (server < 0)
		return -1;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	outcome = exchange_lines(server, verb, operand, result, taken);
	close(server);
	pthread_setcancelstate(cancel_state, NULL);
	return outcome;
}

/* Each call brings a socket for its answer, so threads and processes that share a device need no lock. */
static int exchange_call(int fd, struct call *call, const int pair[2])
{
	struct call_header header = { call->operation, call->argument };
	struct answer_header answer;
	struct iovec out[] = { { &header, sizeof(header) }, { (void *)call->bytes, call->length } };
	struct iovec in[] = { { &answer, sizeof(answer) }, { call->answer, sizeof(call->answer) } };
	struct pollfd device = { .fd = fd };
	ssize_t count = send_with(fd, out, (int[]){ pair[1], call->given ? *call->given : -1 }, call->given ? 2 : 1);

	close(pair[1]);
	if (count < 0)
		return errno == EPIPE || errno == ECONNRESET ? server_lost() : -1;
	count = receive_with(pair[0], in, 2, &call->taken);
	if (count < 0)
		return -1;
	if ((size_t)count < sizeof(answer))
		return poll(&device, 1, 0) ? server_lost() : report(ENFILE, "the server has no descriptors left", "");
	call->address = answer.address;
	call->answer_length = count - sizeof(answer);
	return answer.error ? fail(answer.error) : 0;
}

int call(int fd, struct call *call)
{
	int pair[2], cancel_state, outcome;

	call->taken = -1;
	call->answer_length = 0;
	if (call->length > MAX_CALL_LEN)
		return fail(EINVAL);
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair))
		return -1;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	outcome = exchange_call(fd, call, pair);
	close(pair[0]);
	pthread_setcancelstate(cancel_state, NULL);
	return outcome;
}

int ring_doorbell(int fd)
{
	struct call_header header = { CALL_DOORBELL, 0 };

	/* A doorbell that is too full to take this is ringing already. */
	if (send(fd, &header, sizeof(header), MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EAGAIN)
		return server_lost();
	return 0;
}

int await_input(int fd)
{
	char byte;
	ssize_t count = recv(fd, &byte, 1, MSG_PEEK);

	if (count > 0)
		return 0;
	return count == 0 || errno == ECONNRESET ? server_lost() : -1;
}
