/* Commands of libibverbs and librdmacm. The server decodes them; here is what only this process can do. */

#include <fcntl.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

/* Linux has these from 5.14 on. */
enum { POPULATE_READ = 22, POPULATE_WRITE = 23 };
/* Local write, remote write, atomics and windows. */
enum { WRITING_ACCESS = 1 | 2 | 8 | 16 };

/* Copies a part of a command that may be too short for it. */
#define PART(type, offset) \
	({ \
		type part; \
		if (length < (offset) + sizeof(part)) \
			return fail(EINVAL); \
		memcpy(&part, (const char *)from + (offset), sizeof(part)); \
		part; \
	})

static ssize_t finish(int fd, struct call *command, size_t length)
{
	if (call(fd, command))
		return -1;
	if (command->taken >= 0)
		memcpy(command->answer, &command->taken, sizeof(int));
	if (command->answer_length)
		memcpy((void *)(uintptr_t)command->address, command->answer, command->answer_length);
	return length;
}

int check_pages(uint64_t start, uint64_t length, bool is_written)
{
	int advice = is_written ? POPULATE_WRITE : POPULATE_READ;
	uintptr_t offset = start % sysconf(_SC_PAGESIZE);

	if (!length || madvise(NULL, 0, advice))
		return 0;
	return madvise((void *)(uintptr_t)(start - offset), length + offset, advice) ? fail(EFAULT) : 0;
}

/* Tells this process from the one that it forked from, and from what ran here before an exec. */
static uint64_t process_number(void)
{
	static _Atomic uint64_t birth;
	uint64_t unset = 0;

	atomic_compare_exchange_strong(&birth, &unset, monotonic_nanos());
	return birth ^ (uint64_t)getpid() << 40;
}

ssize_t write_verbs_command(int fd, const void *from, size_t length)
{
	enum { BODY = sizeof(struct ib_uverbs_cmd_hdr), EXTENDED_BODY = BODY + sizeof(struct ib_uverbs_ex_cmd_hdr) };
	struct call command;
	ssize_t result;
	int given = -1;

	command = (struct call){ .operation = CALL_WRITE, .bytes = from, .length = length };
	switch (PART(uint32_t, 0)) {
	case IB_USER_VERBS_CMD_CREATE_CQ:
		given = PART(struct ib_uverbs_create_cq, BODY).comp_channel;
		break;
	case IB_USER_VERBS_EX_CMD_CREATE_CQ | IB_USER_VERBS_CMD_FLAG_EXTENDED:
		given = PART(struct ib_uverbs_create_cq, EXTENDED_BODY - sizeof(uint64_t)).comp_channel;
		break;
	case IB_USER_VERBS_CMD_MODIFY_QP:
		if (finish(fd, &command, length) < 0)
			return -1;
		mend_provider(command.address, PART(struct ib_uverbs_modify_qp, BODY).qp_handle);
		return length;
	case IB_USER_VERBS_CMD_REG_MR: {
		struct ib_uverbs_reg_mr region = PART(struct ib_uverbs_reg_mr, BODY);

		/* /proc/self/mem itself writes even to pages that are read-only. */
		if (check_pages(region.start, region.length, region.access_flags & WRITING_ACCESS) ||
		    (given = open("/proc/self/mem", O_RDWR | O_CLOEXEC)) < 0)
			return -1;
		command.given = &given;
		command.argument = process_number();
		result = finish(fd, &command, length);
		close(given);
		return result;
	}
	}
	command.given = given < 0 ? NULL : &given;
	return finish(fd, &command, length);
}

static void release(void *fd)
{
	syscall(SYS_close, *(int *)fd);
}

static ssize_t await_event(int fd, const void *from, size_t length)
{
	struct call command = { .operation = CALL_WRITE, .bytes = from, .length = length, .given = &fd };
	ssize_t result;

	while ((result = finish(fd, &command, length)) < 0 && errno == EAGAIN && !await_input(fd))
		;
	return result;
}

/* In Linux this is one system call, which keeps the channel open though another thread closes its descriptor. */
static ssize_t get_event(int fd, const void *from, size_t length)
{
	int held = syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, 0);
	ssize_t result;

	if (held < 0)
		return -1;
	pthread_cleanup_push(release, &held);
	result = await_event(held, from, length);
	pthread_cleanup_pop(true);
	return result;
}

ssize_t write_cm_command(int fd, const void *from, size_t length)
{
	enum { BODY = sizeof(struct rdma_ucm_cmd_hdr), VALUE = BODY + sizeof(struct rdma_ucm_set_option) };
	uint32_t number = PART(uint32_t, 0);
	/* The channel that may be left with no event. */
	int emptied = number == RDMA_USER_CM_CMD_MIGRATE_ID ? (int)PART(struct rdma_ucm_migrate_id, BODY).fd : fd;
	struct call command = { .operation = CALL_WRITE, .bytes = from, .length = length, .given = &emptied };
	char with_value[VALUE + sizeof(int)];

	if (number == RDMA_USER_CM_CMD_GET_EVENT)
		return get_event(fd, from, length);
	if (number == RDMA_USER_CM_CMD_SET_OPTION) {
		struct rdma_ucm_set_option option = PART(struct rdma_ucm_set_option, BODY);
		size_t value_len = option.optlen < sizeof(int) ? option.optlen : sizeof(int);

		memcpy(with_value, from, VALUE);
		memcpy(with_value + VALUE, (void *)(uintptr_t)option.optval, value_len);
		command.bytes = with_value;
		command.length = VALUE + value_len;
	}
	return finish(fd, &command, length);
}
