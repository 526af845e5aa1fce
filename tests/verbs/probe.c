/* probe CHECK: connects mlx5_0 to mlx5_1, and exits with 0 only if all goes as on real cards. */

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition), exit(1)))

enum { LEN = 65536, DEPTH = 15, TIMEOUT_S = 60 };
enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *bytes;
	uint16_t lids[2];
} a, b;

static char *map(int access)
{
	return mmap(NULL, LEN, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void open_end(struct end *end, const char *name)
{
	struct ibv_device **device = ibv_get_device_list(NULL);
	/* As NCCL finds it, past any hook. */
	struct ibv_context *(*open_device)(struct ibv_device *) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_open_device");
	struct ibv_port_attr port;

	while (strcmp(ibv_get_device_name(*device), name))
		CHECK(*++device);
	CHECK((end->context = open_device(*device)) && (end->pd = ibv_alloc_pd(end->context)));
	CHECK(end->channel = ibv_create_comp_channel(end->context));
	CHECK(end->mr = ibv_reg_mr(end->pd, end->bytes = map(PROT_READ | PROT_WRITE), LEN, ALL));
	for (int i = 0; i < 2; i++) {
		CHECK(!ibv_query_port(end->context, i + 1, &port));
		end->lids[i] = port.lid;
	}
}

static void create_qp(struct end *end, int entries)
{
	struct ibv_cq_init_attr_ex cq = { .cqe = entries, .channel = end->channel, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN };
	struct ibv_qp_init_attr_ex qp = {
		.cap = { DEPTH, DEPTH, 2, 2, 64 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = end->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .qp_access_flags = ALL, .port_num = 1 };

	CHECK(end->cq = ibv_create_cq_ex(end->context, &cq));
	qp.send_cq = qp.recv_cq = ibv_cq_ex_to_cq(end->cq);
	CHECK(end->qp = ibv_create_qp_ex(end->context, &qp));
	CHECK(!ibv_modify_qp(end->qp, &init, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT | IBV_QP_PKEY_INDEX));
}

/* The alternate path joins the second ports. */
static void start_qp(struct end *end, struct end *peer)
{
	struct ibv_qp_attr it = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp->qp_num,
		.ah_attr = { .dlid = peer->lids[0], .port_num = 1 }, .max_dest_rd_atomic = 1, .min_rnr_timer = 1,
		.alt_ah_attr = { .dlid = peer->lids[1], .port_num = 2 }, .alt_port_num = 2, .alt_timeout = 12,
		.timeout = 12, .retry_cnt = 3, .rnr_retry = 7, .max_rd_atomic = 1, .path_mig_state = IBV_MIG_REARM,
	};

	CHECK(!ibv_modify_qp(end->qp, &it, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_AV | IBV_QP_RQ_PSN |
			     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_ALT_PATH));
	it.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(end->qp, &it, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_PATH_MIG_STATE));
}

static void connect_anew(int entries)
{
	create_qp(&a, entries);
	create_qp(&b, entries);
	start_qp(&a, &b);
	start_qp(&b, &a);
}

static struct ibv_sge part(struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

static int post(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge local, struct ibv_sge remote)
{
	struct ibv_send_wr work = { .sg_list = &local, .num_sge = 1, .opcode = opcode, .wr.rdma = { remote.addr, remote.lkey } }, *bad;

	return ibv_post_send(end->qp, &work, &bad);
}

static void receive(struct end *end, uint64_t id, struct ibv_sge into)
{
	struct ibv_recv_wr work = { .wr_id = id, .sg_list = &into, .num_sge = 1 }, *bad;

	CHECK(!ibv_post_recv(end->qp, &work, &bad));
}

static struct ibv_wc complete(struct end *end)
{
	struct ibv_wc done;

	for (time_t start = time(NULL); !ibv_poll_cq(ibv_cq_ex_to_cq(end->cq), 1, &done); usleep(100))
		CHECK(time(NULL) < start + TIMEOUT_S);
	return done;
}

/* One request on a new connection. */
static enum ibv_wc_status outcome(enum ibv_wr_opcode opcode, struct ibv_sge local, struct ibv_sge remote)
{
	connect_anew(DEPTH);
	CHECK(!post(&a, opcode, local, remote));
	return complete(&a).status;
}

static int is_readable(int fd, int timeout_s)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, timeout_s * 1000);
}

static void await_event(struct end *end, enum ibv_event_type type)
{
	struct ibv_async_event event;

	do {
		CHECK(is_readable(end->context->async_fd, TIMEOUT_S) && !ibv_get_async_event(end->context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
}

/* The three faults of old rxe providers. */
static void provider(void)
{
	struct ibv_qp_ex *qp;

	connect_anew(DEPTH);
	qp = ibv_qp_to_qp_ex(a.qp);
	memcpy(a.bytes, "abcdefghijklmnopqrstuvwxyz", 26);
	for (int round = 0; round < 40; round++) {
		receive(&b, 2 * round, part(b.mr, 0, 100));
		receive(&b, 2 * round + 1, part(b.mr, 100, 100));
		ibv_wr_start(qp);
		ibv_wr_send(qp);
		ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){ { "in", 2 }, { "line", 5 } });
		ibv_wr_send(qp);
		ibv_wr_set_sge_list(qp, 2, (struct ibv_sge[]){ part(a.mr, 22, 4), part(a.mr, 0, 20) });
		CHECK(!ibv_wr_complete(qp) && !complete(&a).status && !complete(&a).status);

		while (ibv_start_poll(b.cq, &(struct ibv_poll_cq_attr){ 0 }))
			usleep(100);
		CHECK(b.cq->wr_id == 2u * round && ibv_wc_read_byte_len(b.cq) == 7);
		CHECK(!ibv_next_poll(b.cq) && b.cq->wr_id == 2u * round + 1 && ibv_wc_read_byte_len(b.cq) == 24);
		CHECK(ibv_next_poll(b.cq) == ENOENT);
		ibv_end_poll(b.cq);
		CHECK(ibv_start_poll(b.cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT);
		CHECK(!strcmp(b.bytes, "inline") && !strcmp(b.bytes + 100, "wxyzabcdefghijklmnopqrst"));
	}
}

/* Only registered bytes are reached, and only with the access that was given. */
static void keys(void)
{
	struct ibv_mr *middle = ibv_reg_mr(b.pd, b.bytes + 100, 100, ALL), *closed = ibv_reg_mr(b.pd, b.bytes, LEN, 0);
	struct ibv_mr *fixed = ibv_reg_mr(a.pd, a.bytes, LEN, 0), *other = ibv_reg_mr(ibv_alloc_pd(a.context), a.bytes, LEN, ALL);
	struct ibv_mr *renamed = ibv_reg_mr_iova(b.pd, b.bytes + 4096, 100, 0, ALL);
	struct ibv_sge revoked = part(middle, 0, 100);

	memset(a.bytes, 1, LEN);
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(a.mr, 0, 100), part(middle, 1, 100)) == IBV_WC_REM_ACCESS_ERR);
	await_event(&b, IBV_EVENT_QP_ACCESS_ERR);
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(a.mr, 0, 1), part(middle, -1, 1)) == IBV_WC_REM_ACCESS_ERR);
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(a.mr, 0, 8), part(closed, 0, 8)) == IBV_WC_REM_ACCESS_ERR);
	CHECK(outcome(IBV_WR_RDMA_READ, part(a.mr, 0, 8), part(closed, 0, 8)) == IBV_WC_REM_ACCESS_ERR);
	CHECK(outcome(IBV_WR_RDMA_READ, part(fixed, 0, 8), part(b.mr, 0, 8)) == IBV_WC_LOC_PROT_ERR);
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(other, 0, 8), part(b.mr, 0, 8)) == IBV_WC_LOC_PROT_ERR);
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(a.mr, LEN - 4, 8), part(b.mr, 0, 8)) == IBV_WC_LOC_PROT_ERR);

	/* A receive may outlive its region, and then fails. */
	connect_anew(DEPTH);
	receive(&b, 7, revoked);
	CHECK(!post(&a, IBV_WR_RDMA_READ, part(a.mr, 4096, 1), part(b.mr, 0, 1)) && !complete(&a).status);
	CHECK(!ibv_dereg_mr(middle) && !post(&a, IBV_WR_SEND, part(a.mr, 0, 8), revoked));
	CHECK(complete(&b).status == IBV_WC_LOC_PROT_ERR && complete(&a).status == IBV_WC_REM_OP_ERR);
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(a.mr, 0, 100), revoked) == IBV_WC_REM_ACCESS_ERR);
	CHECK(!memchr(b.bytes, 1, LEN) && a.bytes[0] == 1 && ibv_dealloc_pd(b.pd) == EBUSY);

	CHECK(!outcome(IBV_WR_RDMA_WRITE, part(a.mr, 0, 2), (struct ibv_sge){ 10, 2, renamed->rkey }));
	CHECK(!memcmp(b.bytes + 4096 + 9, "\0\1\1\0", 4));
}

static void memory(void)
{
	char *gone = map(PROT_READ | PROT_WRITE), *fixed = map(PROT_READ);
	struct ibv_mr *unmapped = ibv_reg_mr(b.pd, gone, LEN, ALL);

	CHECK(!ibv_reg_mr(b.pd, fixed, LEN, ALL) && errno == EFAULT && ibv_reg_mr(b.pd, fixed, LEN, IBV_ACCESS_REMOTE_READ));
	/* Nothing is mapped between this and the read, or it might take the place. */
	connect_anew(DEPTH);
	CHECK(!munmap(gone, LEN) && !ibv_reg_mr(b.pd, gone, LEN, 0) && errno == EFAULT);
	CHECK(!post(&a, IBV_WR_RDMA_READ, part(a.mr, 0, LEN), part(unmapped, 0, LEN)) && complete(&a).status == IBV_WC_REM_OP_ERR);

	/* A read sees the write before it, and a write sees what the program has stored since the last. */
	connect_anew(DEPTH);
	for (char value = 1; value < 20; value++) {
		memset(a.bytes, value, LEN / 2);
		CHECK(!post(&a, IBV_WR_RDMA_WRITE, part(a.mr, 0, LEN / 2), part(b.mr, 0, 0)));
		CHECK(!post(&a, IBV_WR_RDMA_READ, part(a.mr, LEN / 2, LEN / 2), part(b.mr, 0, 0)));
		CHECK(!complete(&a).status && !complete(&a).status && !memcmp(a.bytes, a.bytes + LEN / 2, LEN / 2));
	}
}

static void lacking(void)
{
	struct ibv_qp_init_attr raw = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RAW_PACKET };

	CHECK(!ibv_alloc_mw(a.pd, IBV_MW_TYPE_1) && errno == EOPNOTSUPP);
	CHECK(!ibv_reg_mr(a.pd, a.bytes, LEN, IBV_ACCESS_ON_DEMAND) && errno == EOPNOTSUPP);
	CHECK(outcome(IBV_WR_SEND_WITH_INV, part(a.mr, 0, 8), part(b.mr, 0, 8)) == IBV_WC_LOC_QP_OP_ERR);
	/* The QP is in ERR, which flushes a receive though no doorbell tells of it. */
	receive(&a, 9, part(a.mr, 0, 8));
	CHECK(complete(&a).status == IBV_WC_WR_FLUSH_ERR);
	raw.send_cq = raw.recv_cq = a.qp->send_cq;
	CHECK(!ibv_create_qp(a.pd, &raw) && errno == EOPNOTSUPP);
	create_qp(&a, DEPTH);
	CHECK(post(&a, IBV_WR_SEND, part(a.mr, 0, 8), part(b.mr, 0, 8)) == EINVAL);
}

static void limits(void)
{
	struct ibv_qp_init_attr qp = { .send_cq = ibv_create_cq(a.context, 1048575, NULL, NULL, 0), .qp_type = IBV_QPT_RC };
	int count = 1;

	CHECK((qp.recv_cq = qp.send_cq) && !ibv_create_cq(a.context, 1048576, NULL, NULL, 0) && errno == EINVAL);
	for (int over = 0; over < 4; over++) {
		qp.cap = (struct ibv_qp_cap){ 32767 + (over == 1), 32767, 16 + (over == 2), 16, 512 + (over == 3) };
		CHECK(over ? !ibv_create_qp(a.pd, &qp) && errno == EINVAL : !!ibv_create_qp(a.pd, &qp));
	}
	while (ibv_create_cq(a.context, 1, NULL, NULL, 0))
		count++;
	CHECK(count == 8192 && errno == ENOMEM);
	qp.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
	for (count = 1; ibv_create_qp(a.pd, &qp); count++)
		;
	CHECK(count == 8192 && errno == ENOMEM);
	for (count = 0; ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } }); count++)
		;
	CHECK(count == 8192 && errno == ENOMEM);
}

static void listeners(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	for (int count = 0; count <= 4096; count++) {
		struct sockaddr_in any = { .sin_family = AF_INET, .sin_port = htons(1024 + count) };

		CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (struct sockaddr *)&any));
		CHECK(count < 4096 ? !rdma_listen(id, 1) : rdma_listen(id, 1) && errno == ENOMEM);
	}
}

static _Atomic long waiter_id;

static void *await_address(void *channel)
{
	struct rdma_cm_event *event;

	waiter_id = syscall(SYS_gettid);
	CHECK(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
	return NULL;
}

static pthread_t start_waiter(struct rdma_event_channel *channel)
{
	pthread_t waiter;
	char command[64];

	waiter_id = 0;
	CHECK(!pthread_create(&waiter, NULL, await_address, channel));
	do
		sprintf(command, "grep -qs sleeping /proc/%ld/status", waiter_id);
	while (system(command));
	return waiter;
}

/* A wait for an event outlasts its descriptor, which rping closes as it ends. One that is cancelled holds nothing. */
static void closing(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel(), copy = { dup(channel->fd) };
	struct sockaddr_in peer = { .sin_family = AF_INET, .sin_addr.s_addr = inet_addr(getenv("A")) };
	struct rdma_cm_id *id;
	pthread_t waiter;

	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (struct sockaddr *)&(struct sockaddr_in){ .sin_family = AF_INET }));
	waiter = start_waiter(&copy);
	CHECK(!close(copy.fd) && !rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 2000) && !pthread_join(waiter, NULL));

	peer = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = rdma_get_src_port(id) };
	waiter = start_waiter(channel);
	CHECK(!pthread_cancel(waiter) && !pthread_join(waiter, NULL));
	rdma_destroy_event_channel(channel);
	CHECK(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	for (time_t end = time(NULL) + TIMEOUT_S; rdma_bind_addr(id, (struct sockaddr *)&peer);)
		CHECK(time(NULL) < end);
}

/* An object's unread events go with it. */
static void events(void)
{
	struct ibv_cq *first, *cq;
	struct ibv_qp *qp;
	void *context;

	for (int round = 0; round < 2; round++) {
		connect_anew(DEPTH);
		CHECK(!ibv_req_notify_cq(a.qp->send_cq, 0) && !post(&a, IBV_WR_RDMA_WRITE, part(a.mr, 0, 8), part(b.mr, LEN, 8)));
		CHECK(complete(&a).status && is_readable(a.channel->fd, TIMEOUT_S) && is_readable(b.context->async_fd, TIMEOUT_S));
		CHECK(!ibv_destroy_qp(b.qp) && !is_readable(b.context->async_fd, 0));
		if (!round)
			first = (qp = a.qp)->send_cq;
	}
	CHECK(ibv_destroy_cq(first) == EBUSY && !ibv_destroy_qp(qp) && !ibv_destroy_cq(first));
	CHECK(!ibv_get_cq_event(a.channel, &cq, &context) && cq == a.qp->send_cq && !is_readable(a.channel->fd, 0));
	ibv_ack_cq_events(cq, 1);
	CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(cq));
}

static void overrun(void)
{
	connect_anew(1);
	for (int i = 0; i < 2; i++)
		CHECK(!post(&a, IBV_WR_RDMA_WRITE, part(a.mr, 0, 8), part(b.mr, 0, 8)));
	await_event(&a, IBV_EVENT_CQ_ERR);
	await_event(&a, IBV_EVENT_QP_FATAL);
}

/* Rings full of noise cost only their own queues. */
static void scribble(void)
{
	FILE *maps;
	char line[512], *start, *end;

	for (int round = 0; round < 30; round++) {
		connect_anew(DEPTH);
		CHECK(maps = fopen("/proc/self/maps", "r"));
		while (fgets(line, sizeof(line), maps))
			if (strstr(line, "hca-sim rings") && sscanf(line, "%p-%p", (void **)&start, (void **)&end) == 2)
				/* The first two words are the provider's own, and small numbers get further than large. */
				for (uint32_t *word = (uint32_t *)start + 2; (char *)word < end; word++)
					*word = rand() % 8 ? rand() % 8 : rand() % 2 ? rand() : (int)a.mr->lkey;
		fclose(maps);
		/* Only the doorbell. */
		ibv_wr_start(ibv_qp_to_qp_ex(a.qp));
		ibv_wr_complete(ibv_qp_to_qp_ex(a.qp));
		for (struct end *it = &a; it; it = it == &a ? &b : NULL)
			CHECK(!ibv_destroy_qp(it->qp) && !ibv_destroy_cq(ibv_cq_ex_to_cq(it->cq)));
	}
	CHECK(!outcome(IBV_WR_RDMA_WRITE, part(a.mr, 0, 8), part(b.mr, 0, 8)));
}

static void migrate(void)
{
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr now;

	connect_anew(DEPTH);
	for (int round = 1; round <= 100; round++) {
		if (round == 50)
			CHECK(!system("hca-sim ctl link-down 'duo mlx5_0' 1"));
		memset(a.bytes, round, LEN);
		receive(&b, round, part(b.mr, 0, LEN));
		CHECK(!post(&a, IBV_WR_SEND, part(a.mr, 0, LEN), part(b.mr, 0, 0)) && !complete(&a).status);
		CHECK(complete(&b).byte_len == LEN && !memcmp(a.bytes, b.bytes, LEN));
	}
	await_event(&a, IBV_EVENT_PATH_MIG);
	await_event(&b, IBV_EVENT_PATH_MIG);
	CHECK(!ibv_query_qp(a.qp, &now, IBV_QP_PORT | IBV_QP_AV, &made) && now.port_num == 2 && now.ah_attr.dlid == b.lids[1]);
}

int main(int count, char **arguments)
{
#define NAMED(check) { #check, check }
	const struct {
		const char *name;
		void (*run)(void);
	} checks[] = { NAMED(provider), NAMED(keys), NAMED(memory), NAMED(lacking), NAMED(events), NAMED(overrun),
		       NAMED(limits), NAMED(listeners), NAMED(closing), NAMED(scribble), NAMED(migrate),
		       { NULL, NULL } }, *check = checks;

	CHECK(count == 2);
	while (strcmp(check->name, arguments[1]))
		CHECK((++check)->name);
	open_end(&a, "mlx5_0");
	open_end(&b, "mlx5_1");
	check->run();
	return 0;
}
