/*
 * A stand-in for libibumad that passes everything to an hca-sim server. Agents, TIDs, retries and
 * RMPP are the business of the node's MAD layer there, as they are the kernel's for the real one.
 *
 * It is C because OpenSM cancels a thread that is blocked in umad_recv, and that unwinding must
 * not cross Rust frames. src/ipc/ describes the protocol.
 */
#pragma once

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "abi.h"

static inline int fail(int error)
{
	errno = error;
	return -error;
}

/* request.c. A function that fails sets errno and returns its negation. */

enum { REPLY_LEN = 2048, PASSED_FDS = 2 };

int server_connect(void);
/* Leaves the fields of the answer in `reply`. `fds` takes what comes with it, and may be NULL. */
int server_request(int server, char reply[REPLY_LEN], int *fds, const char *format, ...)
	__attribute__((format(printf, 4, 5)));
/* The same about a port of this process's node, on `server` or, if that is -1, on a new connection. */
int server_request_port(int server, const char *verb, int port, char reply[REPLY_LEN], int *fds);
/* Says once that the server has gone, and fails with EIO. */
int server_lost(void);

/* device.c */

/* The number of the port that a program means. */
int choose_port(const char *device, int number);

/* buffer.c */

int umad_debug(int level);
void umad_dump(void *buffer);

/* ring.c */

enum { RING_LEN = 128 * 1024 };

struct ring {
	/* Twice the bytes ever written, plus one while the reader sleeps and wants the doorbell. */
	_Alignas(128) _Atomic uint64_t written;
	_Alignas(128) _Atomic uint64_t taken;
	/* The writer has more, and wants the doorbell when there is room. */
	_Alignas(128) _Atomic uint64_t is_blocked;
	_Alignas(128) unsigned char bytes[RING_LEN];
};

struct rings {
	struct ring to_server, to_client;
};

size_t ring_unread(struct ring *ring);
void ring_peek(struct ring *ring, void *into, size_t length);
/* These two return whether the other side wants the doorbell. */
bool ring_skip(struct ring *ring, size_t length);
bool ring_publish(struct ring *ring, uint64_t position);
uint64_t ring_position(struct ring *ring);
/* Copies what fits to `*position` and moves that on. The reader sees it once it is published. */
size_t ring_write(struct ring *ring, uint64_t *position, const void *from, size_t length);
/* Asks for the doorbell. False if there is something to read, or if it has been asked for already. */
bool ring_arm(struct ring *ring);

struct spinner {
	_Atomic unsigned pause, skips_left;
};

/* Watches the ring for a moment, unless that has lately been in vain. True if data came. */
bool ring_spin(struct ring *ring, struct spinner *spinner);
int64_t monotonic_nanos(void);
