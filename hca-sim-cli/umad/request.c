/* Requests to the server: a line of tab-separated fields out, and one back. */

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "internal.h"

#define PROTOCOL "hca-sim/1\t"

/* Programs retry, and one explanation is enough. */
static bool is_first_error(void)
{
	static atomic_flag has_reported = ATOMIC_FLAG_INIT;

	return !atomic_flag_test_and_set(&has_reported);
}

int server_lost(void)
{
	if (is_first_error())
		fputs("hca-sim: the server has ended or dropped this client; see its messages\n", stderr);
	return fail(EIO);
}

int server_connect(void)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	const char *path = getenv("HCA_SIM_SOCKET");
	int server, result;

	if (!path || strlen(path) >= sizeof(address.sun_path)) {
		if (is_first_error())
			fputs("hca-sim: HCA_SIM_SOCKET names no socket; start this program with "
			      "`hca-sim exec` or `hca-sim run`\n", stderr);
		return fail(ENODEV);
	}
	strcpy(address.sun_path, path);
	server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (server < 0)
		return -errno;
	do
		result = connect(server, (struct sockaddr *)&address, sizeof(address));
	while (result && errno == EINTR);
	if (!result)
		return server;
	if (is_first_error())
		fprintf(stderr, "hca-sim: no server at %s (%m); start one with `hca-sim serve`\n", path);
	close(server);
	return fail(ENODEV);
}

static bool send_line(int server, const char *line, size_t length)
{
	while (length) {
		ssize_t sent = send(server, line, length, MSG_NOSIGNAL);

		if (sent < 0 && errno == EINTR)
			continue;
		if (sent < 0)
			return false;
		line += sent;
		length -= sent;
	}
	return true;
}

static bool receive_line(int server, char line[REPLY_LEN], int *fds)
{
	size_t length = 0;

	while (!length || line[length - 1] != '\n') {
		_Alignas(struct cmsghdr) char control[CMSG_SPACE(PASSED_FDS * sizeof(int))];
		struct iovec rest = { line + length, REPLY_LEN - length };
		struct msghdr message = {
			.msg_iov = &rest,
			.msg_iovlen = 1,
			.msg_control = control,
			.msg_controllen = fds ? sizeof(control) : 0,
		};
		ssize_t received = recvmsg(server, &message, MSG_CMSG_CLOEXEC);
		struct cmsghdr *passed;

		if (received < 0 && errno == EINTR)
			continue;
		if (received <= 0)
			return false;
		passed = CMSG_FIRSTHDR(&message);
		if (passed && passed->cmsg_type == SCM_RIGHTS)
			memcpy(fds, CMSG_DATA(passed), passed->cmsg_len - CMSG_LEN(0));
		length += received;
	}
	line[length - 1] = '\0';
	return true;
}

int server_request(int server, char reply[REPLY_LEN], int *fds, const char *format, ...)
{
	char line[REPLY_LEN] = PROTOCOL, *rest;
	size_t length = strlen(line);
	va_list arguments;
	int error;

	va_start(arguments, format);
	length += vsnprintf(line + length, sizeof(line) - length, format, arguments);
	va_end(arguments);
	if (length >= sizeof(line) || strchr(line, '\n'))
		return fail(EINVAL);
	line[length++] = '\n';
	if (!send_line(server, line, length) || !receive_line(server, line, fds))
		return server_lost();

	error = strtol(line, &rest, 10);
	strcpy(reply, rest + (*rest == '\t'));
	if (!error)
		return 0;
	if (*reply && is_first_error())
		fprintf(stderr, "hca-sim: %s\n", reply);
	return fail(error);
}

int server_request_port(int server, const char *verb, int port, char reply[REPLY_LEN], int *fds)
{
	const char *node = getenv("SIM_HOST");
	int cancel_state, result, used;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	result = used = server < 0 ? server_connect() : server;
	if (used >= 0)
		result = server_request(used, reply, fds, "%s\t%d\t%s", verb, port, node ? node : "");
	if (used >= 0 && used != server)
		close(used);
	pthread_setcancelstate(cancel_state, NULL);
	return result < 0 ? fail(-result) : 0;
}
