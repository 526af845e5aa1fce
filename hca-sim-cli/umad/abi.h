/*
 * The structures that programs share with libibumad. They are declared here so that building
 * needs no rdma-core headers. A field marked "be" is big-endian.
 */
#pragma once

#include <stdint.h>

enum { NAME_LEN = 20, MAX_DEVICE_PORTS = 10, MAX_AGENTS = 32 };

struct address {
	uint32_t qpn; /* be */
	uint32_t qkey; /* be */
	uint16_t lid; /* be */
	uint8_t service_level, path_bits;
	uint8_t has_grh, gid_index, hop_limit, traffic_class;
	uint8_t gid[16];
	uint32_t flow_label; /* be */
	uint16_t pkey_index;
	uint8_t reserved[6];
};

/* What stands before every MAD, in a program's buffer and in the rings. */
struct header {
	uint32_t agent, status, timeout_ms, retries;
	uint32_t length; /* with this header */
	struct address address;
};

_Static_assert(sizeof(struct header) == 64, "the header with a P_Key index has 64 bytes");

struct port_info {
	char device[NAME_LEN];
	int number;
	unsigned lid, lmc, sm_lid, sm_service_level, state, physical_state, gigabits;
	uint32_t capabilities; /* be */
	uint64_t gid_prefix, guid; /* be */
	unsigned pkey_count;
	uint16_t *pkeys;
	char link_layer[NAME_LEN];
};

struct device_info {
	char name[NAME_LEN];
	unsigned node_type;
	int last_port;
	char firmware[20], model[40], hardware[20];
	uint64_t node_guid, system_guid; /* be */
	struct port_info *ports[MAX_DEVICE_PORTS];
};

struct device_pair {
	char smi_device[NAME_LEN];
	uint32_t smi_port;
	char gsi_device[NAME_LEN];
	uint32_t gsi_port;
};

struct device_list {
	struct device_list *next;
	const char *name;
};

enum { FLAG_OWN_RMPP = 1 };

struct registration {
	uint8_t class, class_version;
	uint32_t flags;
	uint64_t methods[2];
	uint32_t oui;
	uint8_t rmpp_version;
};
