/* Open ports: their agents, sends and receives. Any thread may make any call. */

#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "internal.h"

enum {
	MAD_LEN = 256,
	/* As far as the end of the RMPP header, as Linux demands. */
	MIN_SEND_LEN = 36,
	MAX_SEND_LEN = 256 << 20,
	OPENIB_OUI = 0x001405,
	/* Policy: enough for a program to notice that the server has gone, and to tidy up. */
	PROMPT_FAILURES = 16,
};

struct port {
	struct port *next;
	/* A reference count: one for the table, and one for each call in progress. */
	_Atomic unsigned users;
	int server;
	/* The port's id. It holds one byte whenever `to_client` is not armed. */
	int doorbell;
	struct rings *rings;
	/* Also covers requests on `server`, and the two masks of agents. */
	pthread_mutex_t sending;
	pthread_mutex_t receiving;
	uint32_t agents, rmpp_agents;
	/* The program polls the doorbell itself, so it must not be left readable for nothing. */
	_Atomic bool is_polled;
	_Atomic bool is_lost;
	_Atomic unsigned failures;
	struct spinner spinner;
};

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct port *table;

static struct port *get_port(int id, bool remove)
{
	struct port **place = &table, *port;

	pthread_mutex_lock(&table_lock);
	while ((port = *place) && port->doorbell != id)
		place = &port->next;
	if (port && remove)
		*place = port->next;
	else if (port)
		port->users++;
	pthread_mutex_unlock(&table_lock);
	return port;
}

static void put_port(void *held)
{
	struct port *port = held;
	int error = errno;

	if (--port->users)
		return;
	if (port->rings != MAP_FAILED)
		munmap(port->rings, sizeof(*port->rings));
	close(port->server);
	close(port->doorbell);
	free(port);
	errno = error;
}

/* A thread that is cancelled with a lock held, or half way through a message, would wreck the port. */
static int lock(pthread_mutex_t *mutex)
{
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(mutex);
	return cancel_state;
}

static void unlock(pthread_mutex_t *mutex, int cancel_state)
{
	pthread_mutex_unlock(mutex);
	pthread_setcancelstate(cancel_state, NULL);
}

int umad_open_port(const char *device, int number)
{
	int fds[PASSED_FDS] = { -1, -1 }, result;
	char reply[REPLY_LEN];
	struct port *port;

	number = choose_port(device, number);
	if (number < 0)
		return number;
	port = calloc(1, sizeof(*port));
	if (!port)
		return fail(ENOMEM);
	port->users = 1;
	port->rings = MAP_FAILED;
	port->server = server_connect();
	result = port->server < 0 ? port->server : server_request_port(port->server, "open", number, reply, fds);
	port->doorbell = fds[1];
	if (!result && port->doorbell < 0)
		result = -EMFILE;
	if (!result)
		port->rings = mmap(NULL, sizeof(*port->rings), PROT_READ | PROT_WRITE, MAP_SHARED, fds[0], 0);
	close(fds[0]);
	if (port->rings == MAP_FAILED) {
		put_port(port);
		return fail(result ? -result : ENOMEM);
	}
	pthread_mutex_init(&port->sending, NULL);
	pthread_mutex_init(&port->receiving, NULL);
	pthread_mutex_lock(&table_lock);
	port->next = table;
	table = port;
	pthread_mutex_unlock(&table_lock);
	return fds[1];
}

int umad_open_smi_port(const char *device, int number)
{
	return umad_open_port(device, number);
}

int umad_close_port(int id)
{
	struct port *port = get_port(id, true);

	if (!port)
		return fail(EINVAL);
	/* A thread that still waits keeps the descriptors open. The server's hanging up wakes it. */
	if (port->users > 1) {
		port->is_lost = true;
		shutdown(port->server, SHUT_RDWR);
	}
	put_port(port);
	return 0;
}

static int add_agent(int id, const struct registration *wanted)
{
	struct port *port = get_port(id, false);
	char reply[REPLY_LEN];
	int cancel_state, result;

	if (!port)
		return fail(EINVAL);
	cancel_state = lock(&port->sending);
	result = server_request(port->server, reply, NULL, "register\t%u\t%u\t%u\t%u\t%u\t%" PRIu64 "\t%" PRIu64,
			    wanted->class, wanted->class_version, wanted->oui, wanted->rmpp_version,
			    wanted->flags, wanted->methods[0], wanted->methods[1]);
	if (!result) {
		result = strtoul(reply, NULL, 10) % MAX_AGENTS;
		port->agents |= 1u << result;
		if (wanted->rmpp_version && !(wanted->flags & FLAG_OWN_RMPP))
			port->rmpp_agents |= 1u << result;
	}
	unlock(&port->sending, cancel_state);
	put_port(port);
	return result;
}

/* The two older calls give the methods as an array of longs, and every failure as -EPERM. */
static int add_agent_with(int id, struct registration wanted, const unsigned long *methods)
{
	int agent;

	for (unsigned method = 0; methods && method < 128; method++)
		if (methods[method / LONG_BIT] >> method % LONG_BIT & 1)
			wanted.methods[method / 64] |= UINT64_C(1) << method % 64;
	agent = add_agent(id, &wanted);
	return agent < 0 ? -EPERM : agent;
}

int umad_register(int id, int class, int version, uint8_t rmpp_version, const unsigned long *methods)
{
	struct registration wanted = { class, version, .oui = OPENIB_OUI, .rmpp_version = rmpp_version };

	return add_agent_with(id, wanted, methods);
}

int umad_register_oui(int id, int class, uint8_t rmpp_version, const uint8_t oui[3],
		      const unsigned long *methods)
{
	struct registration wanted = { class, 1, .rmpp_version = rmpp_version };

	if (class < 0x30 || class > 0x4f)
		return fail(EINVAL);
	wanted.oui = oui[0] << 16 | oui[1] << 8 | oui[2];
	return add_agent_with(id, wanted, methods);
}

/* Unlike the others, this returns a positive error number. */
int umad_register2(int id, struct registration *wanted, uint32_t *agent)
{
	int result;

	if (!wanted || !agent)
		return EINVAL;
	if (wanted->flags & ~FLAG_OWN_RMPP) {
		wanted->flags = FLAG_OWN_RMPP;
		return EINVAL;
	}
	result = add_agent(id, wanted);
	if (result < 0)
		return -result;
	*agent = result;
	return 0;
}

int umad_unregister(int id, int agent)
{
	struct port *port = get_port(id, false);
	char reply[REPLY_LEN];
	int cancel_state, result;

	if (!port)
		return fail(EINVAL);
	cancel_state = lock(&port->sending);
	result = server_request(port->server, reply, NULL, "unregister\t%u", agent);
	if (!result) {
		port->agents &= ~(1u << agent);
		port->rmpp_agents &= ~(1u << agent);
	}
	unlock(&port->sending, cancel_state);
	put_port(port);
	return result ? -1 : 0;
}

static int mark_lost(struct port *port)
{
	return atomic_exchange(&port->is_lost, true) ? fail(EIO) : server_lost();
}

/* OpenSM logs each failed call and tries again at once, which would fill the disk. */
static int throttle(struct port *port, int result)
{
	int error = errno;

	if (result < 0 && port->is_lost && ++port->failures > PROMPT_FAILURES)
		sleep(1);
	errno = error;
	return result;
}

static int ring_doorbell(struct port *port)
{
	/* A doorbell that is too full to take the byte is ringing already. */
	if (send(port->doorbell, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EAGAIN)
		return mark_lost(port);
	return 0;
}

/* Writes all of it, and has the server empty the ring whenever that is full. */
static int write_all(struct port *port, uint64_t *position, const void *from, size_t length)
{
	struct ring *ring = &port->rings->to_server;
	char reply[REPLY_LEN];
	size_t done = 0;

	while ((done += ring_write(ring, position, (const char *)from + done, length - done)) < length) {
		ring_publish(ring, *position);
		if (server_request(port->server, reply, NULL, "flush"))
			return mark_lost(port);
	}
	return 0;
}

static int send_locked(struct port *port, struct header *buffer, int length)
{
	struct ring *ring = &port->rings->to_server;
	uint64_t position = ring_position(ring);
	struct header header = *buffer;

	if (port->is_lost || header.agent >= MAX_AGENTS || !(port->agents >> header.agent & 1))
		return fail(EIO);
	if (length < MIN_SEND_LEN || length > (port->rmpp_agents >> header.agent & 1 ? MAX_SEND_LEN : MAD_LEN))
		return fail(EINVAL);
	header.length = sizeof(header) + length;
	if (write_all(port, &position, &header, sizeof(header)) || write_all(port, &position, buffer + 1, length))
		return -errno;
	return ring_publish(ring, position) ? ring_doorbell(port) : 0;
}

int umad_send(int id, int agent, struct header *buffer, int length, int timeout_ms, int retries)
{
	struct port *port = get_port(id, false);
	int cancel_state, result;

	errno = port ? 0 : EBADF;
	if (!port)
		return -EIO;
	buffer->agent = agent;
	buffer->timeout_ms = timeout_ms;
	buffer->retries = retries;
	if (umad_debug(-1) > 1)
		umad_dump(buffer);
	cancel_state = lock(&port->sending);
	result = send_locked(port, buffer, length);
	pthread_mutex_unlock(&port->sending);
	throttle(port, result);
	put_port(port);
	pthread_setcancelstate(cancel_state, NULL);
	return result ? -EIO : 0;
}

/* If the ring is empty, asks for the doorbell and takes the byte of its last ringing. Needs `receiving`. */
static void arm(struct port *port)
{
	struct pollfd doorbell = { .fd = port->doorbell, .events = POLLIN };
	char byte;

	if (ring_arm(&port->rings->to_client))
		while (recv(port->doorbell, &byte, 1, MSG_DONTWAIT) < 0 && (errno == EAGAIN || errno == EINTR))
			poll(&doorbell, 1, -1);
}

static int wait_for_doorbell(struct port *port, int timeout_ms)
{
	struct pollfd doorbell = { .fd = port->doorbell, .events = POLLIN };
	int ready = poll(&doorbell, 1, timeout_ms);

	if (ring_unread(&port->rings->to_client))
		return 0;
	if (ready <= 0)
		return ready ? -EIO : fail(ETIMEDOUT);
	return doorbell.revents & ~POLLIN ? mark_lost(port) : 0;
}

/* Waits until the ring has something. `*end` is 0 at first, and keeps the deadline between calls. */
static int await_message(struct port *port, int timeout_ms, int64_t *end)
{
	struct ring *ring = &port->rings->to_client;
	int result = 0;

	while (!result && !ring_unread(ring)) {
		int cancel_state, left = timeout_ms;

		if (timeout_ms && ring_spin(ring, &port->spinner))
			break;
		if (timeout_ms > 0) {
			int64_t now = monotonic_nanos();

			if (!*end)
				*end = now + timeout_ms * INT64_C(1000000);
			left = *end > now ? (*end - now + 999999) / 1000000 : 0;
		}
		cancel_state = lock(&port->receiving);
		arm(port);
		unlock(&port->receiving, cancel_state);
		result = wait_for_doorbell(port, left);
	}
	return result;
}

/* Takes the first message, or -EAGAIN if another thread has. Only a long one comes in pieces. */
static int receive_locked(struct port *port, struct header *buffer, int *length)
{
	struct ring *ring = &port->rings->to_client;
	size_t room = sizeof(*buffer) + *length, total, done = 0;

	if (!ring_unread(ring))
		return -EAGAIN;
	ring_peek(ring, buffer, sizeof(*buffer));
	total = buffer->length;
	if (total > room && *length < MAD_LEN)
		return fail(EINVAL);
	*length = total - sizeof(*buffer);
	if (total > room) {
		ring_peek(ring, buffer, sizeof(*buffer) + MAD_LEN);
		return fail(ENOSPC);
	}
	while (done < total) {
		size_t piece = ring_unread(ring);

		if (!piece) {
			arm(port);
			if (wait_for_doorbell(port, -1) && errno != EINTR)
				return -EIO;
			continue;
		}
		piece = piece < total - done ? piece : total - done;
		ring_peek(ring, (char *)buffer + done, piece);
		done += piece;
		if (ring_skip(ring, piece))
			ring_doorbell(port);
	}
	if (port->is_polled)
		arm(port);
	errno = 0;
	return buffer->agent;
}

/* With no buffer it only waits. */
static int receive(struct port *port, struct header *buffer, int *length, int timeout_ms)
{
	int64_t end = 0;
	int result;

	/* The real call is always a cancellation point, even when a message waits. */
	pthread_testcancel();
	while (!(result = await_message(port, timeout_ms, &end)) && buffer) {
		int cancel_state = lock(&port->receiving);

		result = receive_locked(port, buffer, length);
		unlock(&port->receiving, cancel_state);
		if (result != -EAGAIN)
			break;
	}
	return result;
}

static int receive_by_id(int id, struct header *buffer, int *length, int timeout_ms)
{
	struct port *port = get_port(id, false);
	int result;

	if (!port)
		return fail(EINVAL);
	pthread_cleanup_push(put_port, port);
	result = throttle(port, receive(port, buffer, length, timeout_ms));
	pthread_cleanup_pop(true);
	return result;
}

int umad_recv(int id, struct header *buffer, int *length, int timeout_ms)
{
	int result;

	if (!buffer || !length || *length < 0)
		return fail(EINVAL);
	result = receive_by_id(id, buffer, length, timeout_ms);
	return result == -ETIMEDOUT && !timeout_ms ? fail(EWOULDBLOCK) : result;
}

int umad_poll(int id, int timeout_ms)
{
	return receive_by_id(id, NULL, NULL, timeout_ms);
}

int umad_get_fd(int id)
{
	struct port *port = get_port(id, false);
	int cancel_state;

	if (!port)
		return fail(EINVAL);
	cancel_state = lock(&port->receiving);
	port->is_polled = true;
	arm(port);
	unlock(&port->receiving, cancel_state);
	put_port(port);
	return id;
}
