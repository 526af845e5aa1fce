/* The client's end of the byte rings that it shares with the server. */

#include <string.h>
#include <time.h>

#include "internal.h"

/* Policy: long enough for a sleeping server to wake and answer. */
enum { SPIN_NANOS = 50000, MAX_PAUSE = 255 };

_Static_assert(sizeof(struct ring) == 384 + RING_LEN, "src/ipc/rings.rs has the same layout");

static size_t smaller(size_t a, size_t b)
{
	return a < b ? a : b;
}

uint64_t ring_position(struct ring *ring)
{
	return ring->written >> 1;
}

size_t ring_unread(struct ring *ring)
{
	uint64_t taken = ring->taken;

	return smaller(ring_position(ring) - taken, RING_LEN);
}

void ring_peek(struct ring *ring, void *into, size_t length)
{
	size_t start = ring->taken % RING_LEN, first = smaller(length, RING_LEN - start);

	memcpy(into, ring->bytes + start, first);
	memcpy((char *)into + first, ring->bytes, length - first);
}

bool ring_skip(struct ring *ring, size_t length)
{
	ring->taken += length;
	return ring->is_blocked && atomic_exchange(&ring->is_blocked, 0);
}

size_t ring_write(struct ring *ring, uint64_t *position, const void *from, size_t length)
{
	size_t count = smaller(length, RING_LEN - smaller(*position - ring->taken, RING_LEN));
	size_t start = *position % RING_LEN, first = smaller(count, RING_LEN - start);

	memcpy(ring->bytes + start, from, first);
	memcpy(ring->bytes, (const char *)from + first, count - first);
	*position += count;
	return count;
}

bool ring_publish(struct ring *ring, uint64_t position)
{
	return atomic_exchange(&ring->written, position << 1) & 1;
}

bool ring_arm(struct ring *ring)
{
	uint64_t empty = ring->taken << 1;

	return atomic_compare_exchange_strong(&ring->written, &empty, empty | 1);
}

int64_t monotonic_nanos(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

bool ring_spin(struct ring *ring, struct spinner *spinner)
{
	unsigned skips_left = spinner->skips_left;

	if (skips_left) {
		spinner->skips_left = skips_left - 1;
		return false;
	}
	for (int64_t end = monotonic_nanos() + SPIN_NANOS; monotonic_nanos() < end;) {
		if (ring_unread(ring)) {
			spinner->pause = 0;
			return true;
		}
	}
	/* The server is slow or needs this CPU, so try half as often. */
	spinner->pause = smaller(spinner->pause * 2 + 1, MAX_PAUSE);
	spinner->skips_left = spinner->pause;
	return false;
}
