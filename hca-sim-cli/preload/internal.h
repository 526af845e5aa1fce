/*
 * A library that plays the kernel under the stock libibumad, libibverbs and librdmacm. It only
 * forwards: `src/server/host` has the other end.
 *
 * An open device is a socket to the server, whose name says what it is. So it can be polled,
 * duplicated and inherited, and the server sees its last close.
 */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Replaces a function. The C name differs, so that the headers' prototypes and macros do not apply. */
#define HOOK(type, name, ...) \
	__attribute__((unused)) static type (*next_##name)(__VA_ARGS__); \
	__attribute__((visibility("default"))) type hook_##name(__VA_ARGS__) __asm__(#name); \
	type hook_##name(__VA_ARGS__)
/* The function that a hook has replaced. */
#define NEXT(name) \
	({ \
		if (!next_##name) \
			next_##name = dlsym(RTLD_NEXT, #name); \
		next_##name; \
	})

static inline int fail(int error)
{
	errno = error;
	return -1;
}

/* server.c */

enum operation { CALL_DOORBELL, CALL_FLUSH, CALL_WRITE, CALL_IOCTL, CALL_MAP, CALL_SEND_LONG, CALL_TAKE_LONG };
enum { MAX_CALL_LEN = 1024 };

struct call {
	enum operation operation;
	uint64_t argument;
	const void *bytes;
	size_t length;
	/* A descriptor for the server, or NULL. */
	const int *given;
	/* What the server answers: bytes for an address, and a descriptor or -1. */
	uint64_t address;
	uint8_t answer[MAX_CALL_LEN];
	size_t answer_length;
	int taken;
};

/* Asks about this program's node. The result is text, and perhaps a descriptor. */
int request(const char *verb, const char *operand, char result[PATH_MAX], int *taken);
/* Makes a system call of an open device, and waits for its end. */
int call(int fd, struct call *call);
int ring_doorbell(int fd);
/* Waits until a device is readable, as a read would: unless it is non-blocking, or a signal comes. */
int await_input(int fd);
int server_lost(void);
int64_t monotonic_nanos(void);

/* paths.c */

/* The program has done something that may have changed sysfs. */
void outdate_sysfs(void);

/* files.c */

int open_device(const char *name, int flags);

/* umad.c */

struct rings;

/* Maps an open port's rings, in the place of `old` if there is one. */
struct rings *map_rings(int fd, struct rings *old);
void init_rings(struct rings *rings);
ssize_t write_mad(int fd, struct rings *rings, const void *from, size_t length);
ssize_t read_mad(int fd, struct rings *rings, void *into, size_t room);
/* Whether a MAD waits, or with `may_spin` comes in a moment. If not, the descriptor will tell. */
bool has_mad(struct rings *rings, bool may_spin);

/* provider.c */

/* Takes the program's name for a QP that has just been modified, and the server's. */
void mend_provider(uint64_t user_handle, uint32_t handle);

/* commands.c */

/* Fails where pinning the pages would. */
int check_pages(uint64_t start, uint64_t length, bool is_written);
ssize_t write_verbs_command(int fd, const void *from, size_t length);
ssize_t write_cm_command(int fd, const void *from, size_t length);
