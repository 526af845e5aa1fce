/* MADs pass through two rings in memory that the server shares; `rings.rs` describes them. */

#include <fcntl.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "internal.h"

enum {
	HEADER_LEN = 64,
	/* Without the P_Key index. */
	OLD_HEADER_LEN = 56,
	MAD_LEN = 256,
	/* As far as the end of the RMPP header, as Linux demands. */
	MIN_SEND_LEN = 36,
	MAX_SEND_LEN = 256 << 20,
	MAX_AGENTS = 32,
	SLOTS = 256,
	/* A position counts in steps of two, which leaves its lowest bit for a flag. */
	STEP = 2,
	ARMED = 1,
	RUNG = 1,
	/* Policy: enough for a program to notice that the server has gone, and to tidy up. */
	PROMPT_FAILURES = 16,
	/* Policy: longer than a round trip, and shorter than a sleep. */
	SPIN_NANOS = 50000,
	MAX_PAUSE = 63,
};

struct slot {
	uint32_t agent, status, timeout_ms, retries, length;
	uint8_t address[HEADER_LEN - 20], mad[MAD_LEN];
};

struct rings {
	_Alignas(128) _Atomic uint32_t sent;
	_Alignas(128) _Atomic uint32_t posted;
	/* What the server has delivered in the high half, and what has been read in the low. */
	_Alignas(128) _Atomic uint64_t received;
	_Alignas(128) _Atomic uint32_t is_watched;
	_Atomic uint32_t is_blocked;
	_Alignas(128) _Atomic uint32_t agents;
	_Atomic uint32_t rmpp_agents, has_pkey_index;
	/* The server does not use the rest of the words. */
	_Alignas(128) pthread_mutex_t sending;
	_Atomic uint32_t failures, pause, skips_left;
	_Alignas(1024) struct slot to_server[SLOTS];
	struct slot to_client[SLOTS];
};

_Static_assert(offsetof(struct rings, to_client) == 1024 + SLOTS * 320, "the layout of rings.rs");

/* A mapping is kept for the next port that gets its descriptor's number, so no thread can lose it. */
struct rings *map_rings(int fd, struct rings *old)
{
	struct call map = { .operation = CALL_MAP };
	void *rings;

	if (call(fd, &map))
		return NULL;
	rings = mmap(old, sizeof(*old), PROT_READ | PROT_WRITE, MAP_SHARED | (old ? MAP_FIXED : 0), map.taken, 0);
	close(map.taken);
	return rings == MAP_FAILED ? NULL : rings;
}

void init_rings(struct rings *rings)
{
	pthread_mutexattr_t attributes;

	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(&rings->sending, &attributes);
}

static size_t header_len(struct rings *rings)
{
	return rings->has_pkey_index ? HEADER_LEN : OLD_HEADER_LEN;
}

/* With the server gone, OpenSM logs each failed call and tries again at once, which would fill the disk. */
static int throttled_failure(struct rings *rings)
{
	if (errno != EIO)
		return -1;
	if (++rings->failures > PROMPT_FAILURES)
		sleep(1);
	return fail(EIO);
}

static int send_short(int fd, struct rings *rings, const struct slot *slot)
{
	uint32_t position;
	bool is_armed;

	/* A sender that died with the lock has published nothing. */
	if (pthread_mutex_lock(&rings->sending) == EOWNERDEAD)
		pthread_mutex_consistent(&rings->sending);
	position = rings->sent & ~ARMED;
	if (position - rings->posted >= SLOTS * STEP && call(fd, &(struct call){ .operation = CALL_FLUSH })) {
		pthread_mutex_unlock(&rings->sending);
		return -1;
	}
	rings->to_server[position / STEP % SLOTS] = *slot;
	is_armed = atomic_exchange(&rings->sent, position + STEP) & ARMED;
	pthread_mutex_unlock(&rings->sending);
	if (is_armed) {
		int cancel_state, outcome;

		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
		outcome = ring_doorbell(fd);
		pthread_setcancelstate(cancel_state, NULL);
		return outcome;
	}
	return 0;
}

static int send_long(int fd, const struct slot *slot, const void *message, size_t length)
{
	int file = memfd_create("hca-sim message", MFD_CLOEXEC), outcome = -1;
	struct call send = { .operation = CALL_SEND_LONG, .bytes = slot, .length = HEADER_LEN, .given = &file };

	if (file < 0)
		return -1;
	errno = ENOMEM;
	if (pwrite(file, message, length, 0) == (ssize_t)length)
		outcome = call(fd, &send);
	close(file);
	return outcome;
}

ssize_t write_mad(int fd, struct rings *rings, const void *from, size_t length)
{
	size_t skipped = header_len(rings), message_len = length - skipped;
	const char *message = (const char *)from + skipped;
	struct slot slot = { 0 };

	if (length < skipped + MIN_SEND_LEN)
		return fail(EINVAL);
	memcpy(&slot, from, skipped);
	if (slot.agent >= MAX_AGENTS)
		return fail(EINVAL);
	if (!(rings->agents >> slot.agent & 1))
		return fail(EIO);
	if (message_len > (rings->rmpp_agents >> slot.agent & 1 ? MAX_SEND_LEN : MAD_LEN))
		return fail(EINVAL);
	if (rings->failures) {
		errno = EIO;
		return throttled_failure(rings);
	}
	slot.length = HEADER_LEN + message_len;
	memcpy(slot.mad, message, message_len < MAD_LEN ? message_len : MAD_LEN);
	if (message_len > MAD_LEN ? send_long(fd, &slot, message, message_len) : send_short(fd, rings, &slot))
		return throttled_failure(rings);
	return length;
}

static bool is_empty(uint64_t received)
{
	return received >> 32 == (uint32_t)(received & ~RUNG);
}

static bool spin(struct rings *rings)
{
	uint32_t skips_left = rings->skips_left;

	if (skips_left) {
		rings->skips_left = skips_left - 1;
		return false;
	}
	if (!rings->is_watched)
		rings->is_watched = 1;
	for (int64_t end = monotonic_nanos() + SPIN_NANOS; monotonic_nanos() < end;) {
		if (!is_empty(rings->received)) {
			rings->pause = 0;
			return true;
		}
	}
	/* The server is slow or needs this CPU, so try half as often. */
	rings->pause = (rings->pause * 2 + 1) & MAX_PAUSE;
	rings->skips_left = rings->pause;
	return false;
}

bool has_mad(struct rings *rings, bool may_spin)
{
	if (!is_empty(rings->received) || (may_spin && spin(rings)))
		return true;
	rings->is_watched = 0;
	return !is_empty(rings->received);
}

/* Takes the byte that made the descriptor readable. It may still be on its way. */
static void silence(int fd)
{
	struct pollfd either[] = { { .fd = fd, .events = POLLIN }, { .fd = -1 } };
	int cancel_state;
	char byte;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	/* With two entries, the poll is not answered from the ring. */
	while (recv(fd, &byte, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN)
		poll(either, 2, -1);
	pthread_setcancelstate(cancel_state, NULL);
}

static int take_long(int fd, uint32_t position, void *into, size_t length)
{
	struct call take = { .operation = CALL_TAKE_LONG, .argument = position };
	ssize_t count;

	if (call(fd, &take))
		return -1;
	count = pread(take.taken, into, length, 0);
	close(take.taken);
	return count == (ssize_t)length ? 0 : fail(EFAULT);
}

ssize_t read_mad(int fd, struct rings *rings, void *into, size_t room)
{
	size_t skipped = header_len(rings), length, first;
	char *message = (char *)into + skipped;
	uint64_t seen, next;
	uint32_t position;
	struct slot slot;

	if (room < skipped)
		return fail(EINVAL);
	/* The copy is good if no other reader has moved the position meanwhile. */
	do {
		while (is_empty(seen = rings->received))
			if (!has_mad(rings, false) && await_input(fd))
				return throttled_failure(rings);
		position = seen & ~RUNG;
		slot = rings->to_client[position / STEP % SLOTS];
		length = slot.length - HEADER_LEN;
		next = seen;
		if (skipped + length <= room)
			next = seen >> 32 << 32 | (uint32_t)(seen + STEP);
		if (is_empty(next))
			next &= ~RUNG;
	} while (!atomic_compare_exchange_weak(&rings->received, &seen, next));

	if (seen & ~next & RUNG)
		silence(fd);
	if (rings->is_blocked && atomic_exchange(&rings->is_blocked, 0))
		ring_doorbell(fd);
	first = length < MAD_LEN ? length : MAD_LEN;
	if (room < skipped + first)
		return fail(EINVAL);
	slot.length = skipped + length;
	memcpy(into, &slot, skipped);
	memcpy(message, slot.mad, first);
	if (room < slot.length)
		return fail(ENOSPC);
	if (length > MAD_LEN && take_long(fd, position, message, length))
		return throttled_failure(rings);
	return slot.length;
}
