/* What client.c needs of libibumad's header, for a machine that lacks it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct umad_reg_attr {
	uint8_t mgmt_class, mgmt_class_version;
	uint32_t flags;
	uint64_t method_mask[2];
	uint32_t oui;
	uint8_t rmpp_version;
};

int umad_open_port(const char *device, int number);
int umad_close_port(int port);
int umad_get_ca_portguids(const char *device, unsigned long long *guids, int room);
int umad_register(int port, int class, int version, uint8_t rmpp_version, long *methods);
int umad_register2(int port, struct umad_reg_attr *wanted, uint32_t *agent);
int umad_unregister(int port, int agent);
int umad_send(int port, int agent, void *buffer, int length, int timeout_ms, int retries);
int umad_recv(int port, void *buffer, int *length, int timeout_ms);
int umad_poll(int port, int timeout_ms);
int umad_get_fd(int port);
size_t umad_size(void);
void *umad_get_mad(void *buffer);
int umad_status(void *buffer);
int umad_set_addr(void *buffer, int lid, int qpn, int service_level, int qkey);
