/*
 * Mends two faults of rdma-core's rxe provider, through libibverbs' public tables of functions. Before
 * release 55 an extended CQ that was polled until empty gave stale entries, and before 64 a list of
 * inline data was sent as no bytes. The replacements are right with any release.
 *
 * They go in when a QP is modified, which comes before any of its work. No function of the library is
 * hooked, so it may be linked statically or reached by dlsym.
 *
 * It also has a program that spins on a CQ pause, since its adapter is a process that needs a core.
 *
 * The structures are the starts of those in verbs.h, whose layout is part of the library's ABI.
 */

#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

struct cq {
	void *objects[3];
	uint32_t sizes[2];
	pthread_mutex_t mutex;
	pthread_cond_t condition;
	uint32_t counts[4];
	uint64_t id;
	int (*start_poll)(struct cq *cq, uint32_t *attributes);
	int (*next_poll)(struct cq *cq);
	void (*end_poll)(struct cq *cq);
};

struct data {
	void *start;
	size_t length;
};

struct context {
	void *device, *others[11];
	int (*poll_cq)(void *cq, int room, void *into);
};

struct qp {
	struct {
		struct context *context;
		void *owners[2];
		struct cq *send_cq, *receive_cq;
		void *srq;
		uint32_t handle, numbers[3];
		pthread_mutex_t mutex;
		pthread_cond_t condition;
		uint32_t count;
	} base;
	uint64_t mask, id;
	unsigned flags;
	void *others[13];
	void (*set_inline_data)(struct qp *qp, void *start, size_t length);
	void (*set_inline_data_list)(struct qp *qp, size_t count, const struct data *list);
};

/* Policy: some microseconds of spinning, and no cost to a program that works between its polls. */
enum { POLLS_PER_PAUSE = 1024 };
/* More than any QP takes. */
enum { MAX_INLINE = 1024 };
/* The most CQs that a thread polls at once. */
enum { MAX_NESTED = 32 };

/* The provider's own, which are the same for every context. */
static int (*provided_poll_cq)(void *cq, int room, void *into);
static int (*provided_start_poll)(struct cq *cq, uint32_t *attributes);
static void (*provided_end_poll)(struct cq *cq);
/* The CQs that this thread has polled until empty, and which the provider has let go of. */
static __thread struct cq *emptied[MAX_NESTED];

static void note_poll(bool is_empty)
{
	static __thread unsigned empty_polls;

	empty_polls = is_empty ? empty_polls + 1 : 0;
	if (is_empty && empty_polls % POLLS_PER_PAUSE == 0) {
		int error = errno;

		/* Unlike libc's call, a poll is no cancellation point. */
		syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = 1 }, NULL);
		errno = error;
	}
}

static int poll_cq(void *cq, int room, void *into)
{
	int count = provided_poll_cq(cq, room, into);

	note_poll(!count);
	return count;
}

static int start_poll(struct cq *cq, uint32_t *attributes)
{
	int error = provided_start_poll(cq, attributes);

	note_poll(error);
	return error;
}

static struct cq **find_emptied(struct cq *cq)
{
	for (int i = 0; i < MAX_NESTED; i++)
		if (emptied[i] == cq)
			return &emptied[i];
	return NULL;
}

static int next_poll(struct cq *cq)
{
	struct cq **place = find_emptied(NULL);
	int error;

	if (!place || find_emptied(cq))
		return ENOENT;
	provided_end_poll(cq);
	error = provided_start_poll(cq, &(uint32_t){ 0 });
	*place = error ? cq : NULL;
	return error;
}

static void end_poll(struct cq *cq)
{
	struct cq **place = find_emptied(cq);

	if (place)
		*place = NULL;
	else
		provided_end_poll(cq);
}

static void set_inline_data_list(struct qp *qp, size_t count, const struct data *list)
{
	char bytes[MAX_INLINE];
	size_t length = 0;

	/* The provider refuses too great a length before it reads. */
	for (; count-- && length <= MAX_INLINE; length += list++->length)
		if (list->length <= MAX_INLINE - length)
			memcpy(bytes + length, list->start, list->length);
	qp->set_inline_data(qp, bytes, length);
}

/* Other threads may be calling it, or replacing it too. */
#define REPLACE(object, name) \
	({ \
		__auto_type found = __atomic_load_n(&(object)->name, __ATOMIC_ACQUIRE); \
		if (found != name) { \
			provided_##name = found; \
			__atomic_store_n(&(object)->name, name, __ATOMIC_RELEASE); \
		} \
	})

/* The provider leaves the functions of a plain CQ or QP zero. */
static void mend_cq(struct cq *cq)
{
	if (cq && cq->start_poll) {
		REPLACE(cq, end_poll);
		REPLACE(cq, start_poll);
		__atomic_store_n(&cq->next_poll, next_poll, __ATOMIC_RELEASE);
	}
}

void mend_provider(uint64_t user_handle, uint32_t handle)
{
	struct qp *qp = (struct qp *)(uintptr_t)user_handle;

	/* In libibverbs the name is the address. A program that makes its own commands may use any number. */
	if (check_pages(user_handle, sizeof(*qp), true) || qp->base.handle != handle)
		return;
	REPLACE(qp->base.context, poll_cq);
	mend_cq(qp->base.send_cq);
	mend_cq(qp->base.receive_cq);
	if (qp->set_inline_data)
		qp->set_inline_data_list = set_inline_data_list;
}
