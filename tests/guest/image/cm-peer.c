/*
 * One end of an RC connection through Linux's CM, addressed by GID. It carries out the steps that
 * it is given, in order, and prints a line for each.
 *
 *   cm-peer OWN-GID SERVICE-ID STEP...
 *
 * Private data is four zero bytes, then the address and the key of the sender's buffer. Linux looks
 * for an IP header in a REQ's, and takes the zeros to mean that there is none.
 */

#include <arpa/inet.h>
#include <endian.h>
#include <err.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATIENCE_MS 60000
#define MUST(call) ((call) ? err(1, "%s", #call) : (void)0)

struct offer {
	uint32_t zeros;
	uint64_t address;
	uint32_t key;
} __attribute__((packed));

static struct rdma_event_channel *channel;
static struct rdma_cm_id *id;
static struct sockaddr_ib own_address;
static struct offer own_offer, peer_offer;
static struct ibv_mr *region;
static char buffer[5000];

static struct sockaddr_ib address_of(const char *gid, uint64_t service)
{
	struct sockaddr_ib address = {
		.sib_family = AF_IB,
		.sib_pkey = 0xffff,
		.sib_sid = service,
		.sib_sid_mask = ~0ull,
	};

	if (inet_pton(AF_INET6, gid, &address.sib_addr) != 1)
		errx(2, "%s is not a GID", gid);
	return address;
}

/* Events are never acknowledged, so they stay valid. The kernel cleans up at the exit. */
static struct rdma_cm_event *await(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(rdma_get_cm_event(channel, &event));
	if (event->event != type)
		errx(1, "%s (%d) came instead of %s", rdma_event_str(event->event), event->status,
		     rdma_event_str(type));
	return event;
}

/* Makes the QP, with a receive posted, and gives this side's terms. */
static struct rdma_conn_param prepare(void)
{
	struct ibv_qp_init_attr qp = {
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = 2, .max_recv_wr = 2, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_all = 1,
	};

	MUST(rdma_create_qp(id, NULL, &qp));
	MUST(!(region = rdma_reg_read(id, buffer, sizeof(buffer))));
	MUST(rdma_post_recv(id, NULL, buffer, sizeof(buffer), region));
	own_offer.address = htobe64((uintptr_t)buffer);
	own_offer.key = htobe32(region->rkey);
	return (struct rdma_conn_param){
		.private_data = &own_offer,
		.private_data_len = sizeof(own_offer),
		.responder_resources = 2,
		.initiator_depth = 1,
		.retry_count = 7,
		.rnr_retry_count = 7,
	};
}

static void connect_to(const char *gid)
{
	struct sockaddr_ib peer = address_of(gid, own_address.sib_sid), own = own_address;
	struct rdma_conn_param terms;

	own.sib_sid = own.sib_sid_mask = 0;
	MUST(rdma_resolve_addr(id, (struct sockaddr *)&own, (struct sockaddr *)&peer, PATIENCE_MS));
	await(RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(rdma_resolve_route(id, PATIENCE_MS));
	await(RDMA_CM_EVENT_ROUTE_RESOLVED);
	terms = prepare();
	MUST(rdma_connect(id, &terms));
}

static void take_request(void)
{
	struct rdma_cm_event *event = await(RDMA_CM_EVENT_CONNECT_REQUEST);

	id = event->id;
	memcpy(&peer_offer, event->param.conn.private_data, sizeof(peer_offer));
}

/* Prints the QP as Linux's CM has set it up. */
static void await_established(void)
{
	struct rdma_cm_event *event = await(RDMA_CM_EVENT_ESTABLISHED);
	struct ibv_qp_init_attr unused;
	struct ibv_qp_attr qp;

	if (event->param.conn.private_data && !peer_offer.key)
		memcpy(&peer_offer, event->param.conn.private_data, sizeof(peer_offer));
	MUST(ibv_query_qp(id->qp, &qp, IBV_QP_STATE, &unused));
	printf(" qpn=%u peer=%u lid=%u mtu=%u retries=%u rnr_retries=%u", id->qp->qp_num,
	       qp.dest_qp_num, qp.ah_attr.dlid, 128 << qp.path_mtu, qp.retry_cnt, qp.rnr_retry);
}

static void await_rejection(void)
{
	struct rdma_cm_event *event = await(RDMA_CM_EVENT_REJECTED);

	printf(" reason=%d data=%.20s", event->status, (const char *)event->param.conn.private_data);
}

static void complete(int (*get)(struct rdma_cm_id *, struct ibv_wc *))
{
	struct ibv_wc completion;

	MUST(get(id, &completion) != 1);
	if (completion.status)
		errx(1, "%s", ibv_wc_status_str(completion.status));
}

/* Linux tells no program of a LAP, but from then on it gives other attributes for RTS. */
static void await_alternate_path(void)
{
	struct ibv_qp_attr qp;
	struct ibv_ah_attr *path = &qp.alt_ah_attr;
	char gid[INET6_ADDRSTRLEN];
	int mask;

	do {
		usleep(100000);
		qp.qp_state = IBV_QPS_RTS;
		MUST(rdma_init_qp_attr(id, &qp, &mask));
	} while (!(mask & IBV_QP_ALT_PATH));
	printf(" mask=%#x port=%u lid=%u sl=%u rate=%u timeout=%u gid=%s flow=%#x class=%#x hops=%u",
	       mask, qp.alt_port_num, path->dlid, path->sl, path->static_rate, qp.alt_timeout,
	       inet_ntop(AF_INET6, &path->grh.dgid, gid, sizeof(gid)), path->grh.flow_label,
	       path->grh.traffic_class, path->grh.hop_limit);
	MUST(ibv_modify_qp(id->qp, &qp, mask));
}

static void carry_out(const char *step)
{
	if (!strcmp(step, "listen")) {
		MUST(rdma_bind_addr(id, (struct sockaddr *)&own_address));
		MUST(rdma_listen(id, 1));
	} else if (!strcmp(step, "accept")) {
		take_request();
		struct rdma_conn_param terms = prepare();
		MUST(rdma_accept(id, &terms));
	} else if (!strcmp(step, "reject")) {
		take_request();
		MUST(rdma_reject(id, "not now", 8));
	} else if (!strncmp(step, "connect=", 8)) {
		connect_to(step + 8);
	} else if (!strcmp(step, "established")) {
		await_established();
	} else if (!strcmp(step, "rejected")) {
		await_rejection();
	} else if (!strcmp(step, "read")) {
		MUST(rdma_post_read(id, NULL, buffer, sizeof(buffer), region, 0,
				    be64toh(peer_offer.address), be32toh(peer_offer.key)));
		complete(rdma_get_send_comp);
	} else if (!strcmp(step, "send")) {
		MUST(rdma_post_send(id, NULL, buffer, sizeof(buffer), region, 0));
		complete(rdma_get_send_comp);
	} else if (!strcmp(step, "receive")) {
		complete(rdma_get_recv_comp);
	} else if (!strcmp(step, "repost")) {
		MUST(rdma_post_recv(id, NULL, buffer, sizeof(buffer), region));
	} else if (!strcmp(step, "alternate")) {
		await_alternate_path();
	} else if (!strcmp(step, "pause")) {
		/* Until a line is typed. */
		MUST(!fgets((char[80]){ 0 }, 80, stdin));
	} else if (!strcmp(step, "disconnect")) {
		MUST(rdma_disconnect(id));
	} else if (!strcmp(step, "disconnected")) {
		printf(" status=%d", await(RDMA_CM_EVENT_DISCONNECTED)->status);
	} else {
		errx(2, "there is no step %s", step);
	}
}

int main(int count, char **words)
{
	if (count < 4)
		errx(2, "usage: cm-peer OWN-GID SERVICE-ID STEP...");
	own_address = address_of(words[1], htobe64(strtoull(words[2], NULL, 0)));
	MUST(!(channel = rdma_create_event_channel()));
	MUST(rdma_create_id(channel, &id, NULL, RDMA_PS_IB));
	for (int at = 3; at < count; at++) {
		printf("%s", words[at]);
		carry_out(words[at]);
		printf("\n");
		fflush(stdout);
	}
	return 0;
}
