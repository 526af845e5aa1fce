/* What the real library reads from sysfs. A process sees one device: its node. */

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

#define DEVICE_NAME "hcasim0"

enum { NODE_SWITCH = 2, STATE_ACTIVE = 4, PHYSICAL_DISABLED = 3, PHYSICAL_LINK_UP = 5 };

/* Fills in all but the ports. */
static int read_device(const char *name, struct device_info *device)
{
	char reply[REPLY_LEN];
	uint64_t node_guid, system_guid;
	unsigned model;
	int result;

	if (name && strcmp(name, DEVICE_NAME))
		return fail(ENODEV);
	result = server_request_port(-1, "device", 0, reply, NULL);
	if (result)
		return result;
	*device = (struct device_info){ .name = DEVICE_NAME, .hardware = "0" };
	if (sscanf(reply, "%u %d %" SCNu64 " %" SCNu64 " %u %19s", &device->node_type,
		   &device->last_port, &node_guid, &system_guid, &model, device->firmware) != 6)
		return fail(EPROTO);
	if (device->last_port >= MAX_DEVICE_PORTS)
		device->last_port = MAX_DEVICE_PORTS - 1;
	snprintf(device->model, sizeof(device->model), "hca-sim %u", model);
	device->node_guid = htobe64(node_guid);
	device->system_guid = htobe64(system_guid);
	return 0;
}

static int first_port(const struct device_info *device)
{
	return device->node_type == NODE_SWITCH ? 0 : 1;
}

static int read_port(int number, struct port_info *port)
{
	char reply[REPLY_LEN], *rest;
	int length, result = server_request_port(-1, "port", number, reply, NULL);

	if (result)
		return result;
	*port = (struct port_info){ .device = DEVICE_NAME, .number = number, .link_layer = "InfiniBand" };
	if (sscanf(reply, "%u %u %u %u %u %u %u %" SCNu32 " %" SCNu64 " %" SCNu64 " %u%n", &port->lid,
		   &port->lmc, &port->sm_lid, &port->sm_service_level, &port->state,
		   &port->physical_state, &port->gigabits, &port->capabilities, &port->gid_prefix,
		   &port->guid, &port->pkey_count, &length) != 11)
		return fail(EPROTO);
	port->capabilities = htobe32(port->capabilities);
	port->gid_prefix = htobe64(port->gid_prefix);
	port->guid = htobe64(port->guid);
	port->pkeys = calloc(port->pkey_count, sizeof(*port->pkeys));
	if (!port->pkeys)
		return fail(ENOMEM);
	rest = reply + length;
	for (unsigned i = 0; i < port->pkey_count; i++)
		port->pkeys[i] = strtoul(rest, &rest, 10);
	return 0;
}

int umad_release_port(struct port_info *port)
{
	if (!port)
		return -ENODEV;
	free(port->pkeys);
	port->pkeys = NULL;
	return 0;
}

int umad_release_ca(struct device_info *device)
{
	if (!device)
		return -ENODEV;
	for (int number = 0; number <= device->last_port; number++) {
		umad_release_port(device->ports[number]);
		free(device->ports[number]);
		device->ports[number] = NULL;
	}
	return 0;
}

int umad_get_ca(const char *name, struct device_info *device)
{
	int result = read_device(name, device);

	if (result)
		return result;
	for (int number = first_port(device); !result && number <= device->last_port; number++) {
		device->ports[number] = calloc(1, sizeof(struct port_info));
		result = device->ports[number] ? read_port(number, device->ports[number]) : fail(ENOMEM);
	}
	if (result)
		umad_release_ca(device);
	return result;
}

static int fitness(const struct port_info *port)
{
	if (port->state == STATE_ACTIVE)
		return 3;
	return port->physical_state == PHYSICAL_LINK_UP ? 2 : port->physical_state != PHYSICAL_DISABLED;
}

int choose_port(const char *name, int number)
{
	struct device_info device;
	int result = umad_get_ca(name, &device), best;

	if (result)
		return result;
	best = first_port(&device);
	for (int other = best + 1; other <= device.last_port; other++)
		if (fitness(device.ports[other]) > fitness(device.ports[best]))
			best = other;
	umad_release_ca(&device);
	if (!number || device.node_type == NODE_SWITCH)
		return best;
	return number > 0 && number <= device.last_port ? number : fail(EINVAL);
}

int umad_get_port(const char *name, int number, struct port_info *port)
{
	number = choose_port(name, number);
	return number < 0 ? number : read_port(number, port);
}

int umad_get_ca_portguids(const char *name, uint64_t *guids, int room)
{
	struct device_info device;
	int count = 0, result = umad_get_ca(name, &device);

	if (result)
		return result;
	if (guids)
		count = device.last_port < room ? device.last_port + 1 : fail(ENOMEM);
	for (int number = 0; number < count; number++)
		guids[number] = device.ports[number] ? device.ports[number]->guid : 0;
	umad_release_ca(&device);
	return count;
}

int umad_get_issm_path(const char *name, int number, char *path, int room)
{
	char reply[REPLY_LEN];
	int result;

	number = choose_port(name, number);
	result = number < 0 ? number : server_request_port(-1, "issm", number, reply, NULL);
	if (result)
		return result;
	return room > 0 && snprintf(path, room, "%s", reply) < room ? 0 : fail(ENAMETOOLONG);
}

static bool has_device(void)
{
	struct device_info device;

	return !read_device(NULL, &device);
}

int umad_get_cas_names(char names[][NAME_LEN], int room)
{
	if (room < 1 || !has_device())
		return 0;
	strcpy(names[0], DEVICE_NAME);
	return 1;
}

struct device_list *umad_get_ca_device_list(void)
{
	struct device_list *list = has_device() ? calloc(1, sizeof(*list)) : NULL;

	if (list) {
		list->name = DEVICE_NAME;
		errno = 0;
	}
	return list;
}

void umad_free_ca_device_list(struct device_list *list)
{
	while (list) {
		struct device_list *next = list->next;

		free(list);
		list = next;
	}
}

/* A program may bring a list of its own making. A `count` of 0 leaves the counting to us. */
int umad_sort_ca_device_list(struct device_list **list, size_t count)
{
	struct device_list *entry, *unsorted = *list, **place;
	size_t found = 0;

	for (entry = unsorted; entry; entry = entry->next)
		found++;
	if (count > 1 && count != found)
		return EINVAL;
	*list = NULL;
	while ((entry = unsorted)) {
		unsorted = entry->next;
		for (place = list; *place && strcmp((*place)->name, entry->name) <= 0;)
			place = &(*place)->next;
		entry->next = *place;
		*place = entry;
	}
	return 0;
}

/* Every port has both QP0 and QP1, so the device is paired with itself. */
int umad_get_smi_gsi_pairs(struct device_pair *pairs, size_t room)
{
	memset(pairs, 0, room * sizeof(*pairs));
	if (!room || !has_device())
		return 0;
	pairs[0] = (struct device_pair){ DEVICE_NAME, 0, DEVICE_NAME, 0 };
	return 1;
}

int umad_get_smi_gsi_pair_by_ca_name(const char *name, uint8_t number, struct device_pair *pair,
				     unsigned needs_smi)
{
	int chosen = choose_port(name, number);

	(void)needs_smi;
	if (!pair)
		return -1;
	if (chosen < 0)
		return fail(ENODEV);
	*pair = (struct device_pair){ DEVICE_NAME, chosen, DEVICE_NAME, chosen };
	return 0;
}
