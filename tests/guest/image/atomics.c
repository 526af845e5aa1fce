/* Serves one RC connection on a port. It tells the peer of a counter, adds 3 to the peer's, and
 * prints what was there and, once the peer has sent, what its own has become. */
#include <endian.h>
#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <string.h>

struct place {
	uint64_t address;
	uint32_t key;
} __attribute__((packed));

int main(int argc, char **argv)
{
	static uint64_t numbers[2] = { 100 };
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP }, *own;
	struct ibv_qp_init_attr shape = { .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
	struct rdma_cm_id *listener, *id;
	struct ibv_send_wr *refused;
	struct place theirs;
	struct ibv_wc done;

	if (argc != 3 || rdma_getaddrinfo(argv[1], argv[2], &hints, &own) ||
	    rdma_create_ep(&listener, own, NULL, &shape) || rdma_listen(listener, 1))
		err(1, "listen");
	puts("listening");
	if (rdma_get_request(listener, &id))
		err(1, "request");
	memcpy(&theirs, id->event->param.conn.private_data, sizeof(theirs));

	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_mr *region = ibv_reg_mr(id->pd, numbers, sizeof(numbers), access);
	if (!region || rdma_post_recv(id, NULL, numbers, 0, region))
		err(1, "memory");
	struct place ours = { htobe64((uintptr_t)numbers), htobe32(region->rkey) };
	struct rdma_conn_param terms = { .private_data = &ours, .private_data_len = sizeof(ours),
		.responder_resources = 1, .initiator_depth = 1, .rnr_retry_count = 7 };
	struct ibv_sge old = { (uintptr_t)&numbers[1], 8, region->lkey };
	struct ibv_send_wr add = { .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sg_list = &old, .num_sge = 1,
		.wr.atomic = { be64toh(theirs.address), 3, 0, be32toh(theirs.key) } };

	if (rdma_accept(id, &terms) || ibv_post_send(id->qp, &add, &refused) ||
	    rdma_get_send_comp(id, &done) != 1 || done.status ||
	    rdma_get_recv_comp(id, &done) != 1 || done.status)
		errx(1, "the exchange failed");
	printf("theirs was %lu, ours is %lu\n", numbers[1], numbers[0]);
	return rdma_disconnect(id);
}
