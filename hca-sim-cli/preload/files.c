/* Calls on a descriptor. Those that are not on a device pass through. */

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#include "internal.h"

/* The name of a device's socket goes on with its kind, and its minor number. */
#define NAME_PREFIX "\0hca-sim:"

enum kind { UNKNOWN, OTHER, UMAD = 'm', ISSM = 's', UVERBS = 'v', RDMA_CM = 'c' };
enum { MAJOR = 231, IOCTL_MAGIC = 0x1b, MAX_FDS = 1 << 20, MAX_CONTEXTS = 1024, MAX_UMADS = 512 };

/*
 * What each descriptor was when it was first used, which spares a system call at each later use.
 * Forgetting is always safe, even for the child of a vfork, which shares this table.
 */
static _Atomic uint8_t kinds[MAX_FDS];
static struct rings *_Atomic rings[MAX_FDS];
static _Atomic int fds_known;

/*
 * A program maps its queues from an open uverbsN, and UCX takes mmap away from any library. So it gets
 * the file that has the queues, and the device's socket stays here. Nothing is removed from this
 * table either: an entry is void once its socket has been closed.
 */
static struct context {
	uint64_t file, socket;
	int fd;
} contexts[MAX_CONTEXTS];
static _Atomic int context_count;
static _Atomic int sockets[MAX_FDS];

/* What tells a socket or a context's file from all others; 0 if it is not open. */
static uint64_t inode_of(int fd)
{
	struct statx status = { 0 };
	int error = errno;

	/* fstat is hooked, and an older glibc does not export it. */
	syscall(SYS_statx, fd, "", AT_EMPTY_PATH, STATX_INO, &status);
	errno = error;
	return status.stx_ino ^ (uint64_t)status.stx_dev_minor << 36 ^ (uint64_t)status.stx_dev_major << 54;
}

/* The socket of the context whose file this is, or -1. */
static int socket_of(int fd)
{
	uint64_t inode = context_count ? inode_of(fd) : 0;

	for (int i = 0; inode && i < context_count; i++)
		if (contexts[i].file == inode && inode_of(contexts[i].fd) == contexts[i].socket)
			return contexts[i].fd;
	return -1;
}

/* Gives the file. */
static int add_context(int socket)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	struct call map = { .operation = CALL_MAP };
	int i = 0;

	if (call(socket, &map))
		return -1;
	pthread_mutex_lock(&lock);
	while (i < context_count && inode_of(contexts[i].fd) == contexts[i].socket)
		i++;
	if (i < MAX_CONTEXTS) {
		contexts[i] = (struct context){ inode_of(map.taken), inode_of(socket), socket };
		context_count += i == context_count;
	}
	pthread_mutex_unlock(&lock);
	if (i < MAX_CONTEXTS)
		return map.taken;
	close(map.taken);
	return fail(EMFILE);
}

static enum kind identify(int fd, unsigned *minor)
{
	struct sockaddr_un name = { 0 };
	socklen_t length = sizeof(name) - 1;
	const char *rest = name.sun_path + sizeof(NAME_PREFIX) - 1;
	int error = errno;

	if (getsockname(fd, (struct sockaddr *)&name, &length)) {
		enum kind kind = errno == EBADF ? UNKNOWN : OTHER;

		errno = error;
		return kind;
	}
	if (name.sun_family != AF_UNIX || memcmp(name.sun_path, NAME_PREFIX, sizeof(NAME_PREFIX) - 1))
		return OTHER;
	*minor = atoi(rest + 1);
	return *rest;
}

static enum kind kind_of(int fd)
{
	enum kind kind = (unsigned)fd < MAX_FDS ? kinds[fd] : OTHER;
	unsigned minor;

	if (kind != UNKNOWN)
		return kind;
	kind = identify(fd, &minor);
	if (kind == UVERBS)
		kind = OTHER;
	else if (kind == OTHER && context_count && (sockets[fd] = socket_of(fd)) >= 0)
		kind = UVERBS;
	if (kind == UMAD) {
		struct rings *mapped = map_rings(fd, rings[fd]);

		/* A device with no rings, on which each call fails. */
		if (!mapped)
			return ISSM;
		rings[fd] = mapped;
	}
	for (int known = fds_known; known <= fd && !atomic_compare_exchange_weak(&fds_known, &known, fd + 1);)
		;
	return kinds[fd] = kind;
}

static int forget(int fd)
{
	if ((unsigned)fd < MAX_FDS && kinds[fd] != UNKNOWN && atomic_exchange(&kinds[fd], UNKNOWN) != OTHER)
		outdate_sysfs();
	return fd;
}

/* A context lasts until its last descriptor is closed, so each must be known. */
static int note_copy(int fd)
{
	if (forget(fd) >= 0 && context_count)
		kind_of(fd);
	return fd;
}

static int open_anew(const char *name, int flags)
{
	char result[PATH_MAX];
	int fd = -1, file = -1, error = 0;

	outdate_sysfs();
	if (request(flags & O_NONBLOCK ? "try-open" : "open", name, result, &fd))
		return -1;
	if (fd >= MAX_FDS)
		error = EMFILE;
	/* The server makes it readable when the port's last subnet manager has gone. */
	else if (!strncmp(name, "issm", 4))
		error = await_input(forget(fd)) ? errno : 0;
	else if (!strncmp(name, "uverbs", 6))
		error = (file = add_context(forget(fd))) < 0 ? errno : 0;
	else if (kind_of(forget(fd)) == ISSM)
		error = errno;
	else if (kind_of(fd) == UMAD)
		init_rings(rings[fd]);
	if (error) {
		close(fd);
		return fail(error);
	}
	if (file >= 0)
		fd = note_copy(file);
	return fd;
}

/* With ibsim's SIM_SET_ISSM, opening umadN opens issmN too. A program that then asks for that is given it. */
int open_device(const char *name, int flags)
{
	static _Atomic int held[MAX_UMADS];
	char issm[16];
	unsigned number = atoi(name + strnlen(name, 4));
	int fd = -1;

	if (!strncmp(name, "issm", 4) && number < MAX_UMADS)
		fd = atomic_exchange(&held[number], 0) - 1;
	if (!strncmp(name, "umad", 4) && number < MAX_UMADS && !held[number] && getenv("SIM_SET_ISSM")) {
		snprintf(issm, sizeof(issm), "issm%u", number);
		if (!(held[number] = open_anew(issm, O_NONBLOCK) + 1))
			return -1;
	}
	if (kind_of(fd) != ISSM && (fd = open_anew(name, flags)) < 0)
		return -1;
	fcntl(fd, F_SETFL, flags & O_NONBLOCK);
	fcntl(fd, F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
	return fd;
}

HOOK(ssize_t, write, int fd, const void *from, size_t length)
{
	enum kind kind = kind_of(fd);

	if (kind <= OTHER)
		return NEXT(write)(fd, from, length);
	outdate_sysfs();
	switch (kind) {
	case UMAD:
		return write_mad(fd, rings[fd], from, length);
	case UVERBS:
		return write_verbs_command(sockets[fd], from, length);
	case RDMA_CM:
		return write_cm_command(fd, from, length);
	default:
		return fail(EINVAL);
	}
}

HOOK(ssize_t, read, int fd, void *into, size_t room)
{
	enum kind kind = kind_of(fd);

	if (kind <= OTHER)
		return NEXT(read)(fd, into, room);
	outdate_sysfs();
	pthread_testcancel();
	return kind == UMAD ? read_mad(fd, rings[fd], into, room) : fail(EINVAL);
}

HOOK(ssize_t, __read_chk, int fd, void *into, size_t room, size_t size)
{
	return room > size ? NEXT(__read_chk)(fd, into, room, size) : hook_read(fd, into, room);
}

/* The descriptor alone would do. Looking at the ring spares libibumad a system call for each MAD. */
HOOK(int, poll, struct pollfd *fds, nfds_t count, int timeout_ms)
{
	if (count == 1 && fds->events == POLLIN && kind_of(fds->fd) == UMAD && has_mad(rings[fds->fd], timeout_ms)) {
		fds->revents = POLLIN;
		return 1;
	}
	return NEXT(poll)(fds, count, timeout_ms);
}

HOOK(int, ioctl, int fd, unsigned long number, ...)
{
	va_list rest;
	void *argument;

	va_start(rest, number);
	argument = va_arg(rest, void *);
	va_end(rest);
	if (_IOC_TYPE(number) == IOCTL_MAGIC && kind_of(fd) == UMAD) {
		struct call control = { .operation = CALL_IOCTL, .argument = _IOC_NR(number), .bytes = argument, .length = _IOC_SIZE(number) };
		int outcome = call(fd, &control);

		if (control.answer_length && control.answer_length <= control.length)
			memcpy(argument, control.answer, control.answer_length);
		return outcome;
	}
	/* A context's file answers ENOTTY, after which libibverbs keeps to write. */
	return NEXT(ioctl)(fd, number, argument);
}

/* libibverbs and librdmacm check that they have opened the character device that sysfs names. */
#define DESCRIBE(call) \
	unsigned minor = 0; \
	if (call) \
		return -1; \
	if (S_ISSOCK(status->st_mode) ? identify(fd, &minor) > OTHER : \
	    !status->st_nlink && context_count && kind_of(fd) == UVERBS && identify(sockets[fd], &minor)) { \
		status->st_mode = S_IFCHR | 0666; \
		status->st_rdev = makedev(MAJOR, minor); \
	} \
	return 0;

HOOK(int, fstat, int fd, struct stat *status) { DESCRIBE(NEXT(fstat)(fd, status)) }
HOOK(int, fstat64, int fd, struct stat64 *status) { DESCRIBE(NEXT(fstat64)(fd, status)) }

/* As for __xstat in paths.c. */
#ifdef SYS_newfstatat
HOOK(int, __fxstat, int version, int fd, struct stat *status) { (void)version; DESCRIBE(syscall(SYS_fstat, fd, status)) }
HOOK(int, __fxstat64, int version, int fd, struct stat64 *status) { (void)version; DESCRIBE(syscall(SYS_fstat, fd, status)) }
#endif

HOOK(int, close, int fd)
{
	if (context_count && kind_of(fd) == UVERBS) {
		int users = 0;

		for (int other = 0; other < fds_known; other++)
			users += kinds[other] == UVERBS && sockets[other] == sockets[fd];
		if (users == 1)
			NEXT(close)(forget(sockets[fd]));
	}
	return NEXT(close)(forget(fd));
}

HOOK(int, fclose, FILE *file)
{
	int error = errno;

	forget(fileno(file));
	errno = error;
	return NEXT(fclose)(file);
}

static void forget_all(void)
{
	for (int fd = 0; fd < fds_known; fd++)
		forget(fd);
}

HOOK(int, close_range, unsigned first, unsigned last, int flags)
{
	forget_all();
	return NEXT(close_range) ? next_close_range(first, last, flags) : fail(ENOSYS);
}

HOOK(void, closefrom, int first)
{
	forget_all();
	NEXT(closefrom)(first);
}

HOOK(int, dup, int fd)
{
	return note_copy(NEXT(dup)(fd));
}

HOOK(int, dup2, int fd, int copy)
{
	return note_copy(NEXT(dup2)(fd, copy));
}

HOOK(int, dup3, int fd, int copy, int flags)
{
	return note_copy(NEXT(dup3)(fd, copy, flags));
}

#define HOOK_FCNTL(name) \
	HOOK(int, name, int fd, int command, ...) \
	{ \
		va_list rest; \
		int result; \
		va_start(rest, command); \
		result = NEXT(name)(fd, command, va_arg(rest, void *)); \
		va_end(rest); \
		return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? note_copy(result) : result; \
	}

HOOK_FCNTL(fcntl)
HOOK_FCNTL(fcntl64)

/* A signal handler may be the first to make these calls, and must not enter the loader. */
__attribute__((constructor)) static void find_functions(void)
{
	(void)NEXT(read), (void)NEXT(write), (void)NEXT(close), (void)NEXT(poll), (void)NEXT(dup2);
}
