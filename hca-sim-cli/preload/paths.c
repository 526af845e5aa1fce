/* Calls that take a path. The kernel's InfiniBand folders lie in one that the server keeps. */

#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

#define DEVICES "/dev/infiniband"

/* Policy: a tool reads hundreds of files in a row, and need not ask the server before each. */
enum { FRESH_NANOS = 1000000 };

static _Atomic int64_t fresh_until;

void outdate_sysfs(void)
{
	if (fresh_until)
		fresh_until = 0;
}

static bool starts_with(const char *text, const char *prefix)
{
	return text && !strncmp(text, prefix, strlen(prefix));
}

static bool is_ours(const char *path)
{
	return starts_with(path, "/sys/class/infiniband") || starts_with(path, "/sys/class/misc/rdma_cm") ||
	       starts_with(path, DEVICES);
}

/* Gives the place of one of our paths, which the server has brought up to date. */
static const char *moved(const char *path, char place[PATH_MAX])
{
	static __thread char root[PATH_MAX];
	int no_fd;

	if (!*root || monotonic_nanos() > fresh_until) {
		if (request("host", "", place, &no_fd))
			return NULL;
		strcpy(root, place);
		fresh_until = monotonic_nanos() + FRESH_NANOS;
	}
	errno = ENAMETOOLONG;
	return snprintf(place, PATH_MAX, "%s%s", root, path) < PATH_MAX ? place : NULL;
}

/* Changes `path` if it is ours. The buffer is only then on the stack, which may be a small one. */
#define MOVE(failure) \
	if (is_ours(path)) { \
		int error = errno; \
		if (!(path = moved(path, alloca(PATH_MAX)))) \
			return failure; \
		errno = error; \
	}

#define UNPACK(...) __VA_ARGS__
#define HOOK_PATH(type, name, failure, parameters, arguments) \
	HOOK(type, name, UNPACK parameters) \
	{ \
		MOVE(failure) \
		return NEXT(name) arguments; \
	}

HOOK_PATH(int, access, -1, (const char *path, int mode), (path, mode))
HOOK_PATH(int, faccessat, -1, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
HOOK_PATH(int, chdir, -1, (const char *path), (path))
HOOK_PATH(ssize_t, readlink, -1, (const char *path, char *into, size_t room), (path, into, room))
HOOK_PATH(int, statx, -1, (int at, const char *path, int flags, unsigned mask, void *into), (at, path, flags, mask, into))
HOOK_PATH(char *, __realpath_chk, NULL, (const char *path, char *into, size_t room), (path, into, room))

/* `ls -l` complains of a file for which these fail. */
HOOK_PATH(ssize_t, getxattr, -1, (const char *path, const char *name, void *into, size_t room), (path, name, into, room))
HOOK_PATH(ssize_t, lgetxattr, -1, (const char *path, const char *name, void *into, size_t room), (path, name, into, room))
HOOK_PATH(ssize_t, llistxattr, -1, (const char *path, char *into, size_t room), (path, into, room))

#define HOOK_WITH_64(suffix) \
	HOOK_PATH(int, stat##suffix, -1, (const char *path, void *into), (path, into)) \
	HOOK_PATH(int, lstat##suffix, -1, (const char *path, void *into), (path, into)) \
	HOOK_PATH(int, fstatat##suffix, -1, (int at, const char *path, void *into, int flags), (at, path, into, flags)) \
	HOOK_PATH(int, scandir##suffix, -1, (const char *path, void *list, void *filter, void *order), (path, list, filter, order))

HOOK_WITH_64()
HOOK_WITH_64(64)

/* Programs built for a glibc before 2.33, as conda-forge's are, call these. A later one hides them from dlsym. */
#ifdef SYS_newfstatat
#define HOOK_OLD_STAT(name, flags) \
	HOOK(int, name, int version, const char *path, void *into) \
	{ \
		(void)version; \
		MOVE(-1) \
		return syscall(SYS_newfstatat, AT_FDCWD, path, into, flags); \
	}

HOOK_OLD_STAT(__xstat, 0)
HOOK_OLD_STAT(__xstat64, 0)
HOOK_OLD_STAT(__lxstat, AT_SYMLINK_NOFOLLOW)
HOOK_OLD_STAT(__lxstat64, AT_SYMLINK_NOFOLLOW)
#endif

HOOK(char *, realpath, const char *path, char *into)
{
	MOVE(NULL)
	/* dlsym may give the oldest version, which does not allocate. */
	return into ? NEXT(realpath)(path, into) : canonicalize_file_name(path);
}

/* The name of a device, if that is what the path is. */
static const char *device_in(const char *path)
{
	if (!starts_with(path, DEVICES "/"))
		return NULL;
	path += strlen(DEVICES);
	path += strspn(path, "/");
	return *path && *path != '.' ? path : NULL;
}

#define OPEN(name, ...) \
	if (device_in(path)) \
		return open_device(device_in(path), flags); \
	if (is_ours(path) && (flags & O_ACCMODE) != O_RDONLY) \
		return fail(EACCES); \
	MOVE(-1) \
	return NEXT(name)(__VA_ARGS__);

#define TAKE_MODE \
	va_list rest; \
	va_start(rest, flags); \
	mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
	va_end(rest);

static FILE *open_stream(const char *device, const char *mode)
{
	int fd = open_device(device, strchr(mode, 'e') ? O_CLOEXEC : 0);

	return fd < 0 ? NULL : fdopen(fd, mode);
}

#define HOOK_OPEN(suffix) \
	HOOK(int, open##suffix, const char *path, int flags, ...) { TAKE_MODE OPEN(open##suffix, path, flags, mode) } \
	HOOK(int, openat##suffix, int at, const char *path, int flags, ...) { TAKE_MODE OPEN(openat##suffix, at, path, flags, mode) } \
	HOOK(int, __open##suffix##_2, const char *path, int flags) { OPEN(__open##suffix##_2, path, flags) } \
	HOOK(FILE *, fopen##suffix, const char *path, const char *mode) \
	{ \
		if (device_in(path)) \
			return open_stream(device_in(path), mode); \
		if (is_ours(path) && strpbrk(mode, "wa+")) \
			return fail(EACCES), NULL; \
		MOVE(NULL) \
		return NEXT(fopen##suffix)(path, mode); \
	}

HOOK_OPEN()
HOOK_OPEN(64)

/*
 * A program that is given no device takes the first that it finds, which must be the node that was
 * asked for. No file system promises an order, so that entry is moved to the front.
 */
static __thread struct {
	DIR *folder;
	const char *first;
	enum { AT_START, AFTER_FIRST, IN_REST } place;
} listing;

HOOK(DIR *, opendir, const char *path)
{
	const char *first = !strcmp(path, "/sys/class/infiniband")	 ? "hcasim0" :
			    !strcmp(path, "/sys/class/infiniband_verbs") ? "uverbs0" :
									   NULL;
	DIR *folder;

	MOVE(NULL)
	folder = NEXT(opendir)(path);
	if (first || folder == listing.folder)
		listing = (typeof(listing)){ first ? folder : NULL, first, AT_START };
	return folder;
}

#define HOOK_READDIR(name, type) \
	HOOK(type *, name, DIR *folder) \
	{ \
		type *entry; \
		if (folder != listing.folder) \
			return NEXT(name)(folder); \
		if (listing.place == AT_START) { \
			listing.place = AFTER_FIRST; \
			while ((entry = NEXT(name)(folder))) \
				if (!strcmp(entry->d_name, listing.first)) \
					return entry; \
		} \
		if (listing.place == AFTER_FIRST) \
			rewinddir(folder); \
		listing.place = IN_REST; \
		while ((entry = NEXT(name)(folder)) && !strcmp(entry->d_name, listing.first)) \
			; \
		listing.folder = entry ? folder : NULL; \
		return entry; \
	}

HOOK_READDIR(readdir, struct dirent)
HOOK_READDIR(readdir64, struct dirent64)
