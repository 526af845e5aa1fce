/* Gives the port a P_Key table of one key, as a host's administrator could: set_pkey KEY */
#include <infiniband/umad.h>
#include <stdint.h>
#include <stdlib.h>

int main(int count, char **words)
{
	int port = umad_open_port(NULL, 0), len = 256;
	int agent = umad_register(port, 0x81, 1, 0, NULL);
	void *umad = calloc(1, umad_size() + len);
	uint8_t *smp = umad_get_mad(umad);
	long key = count == 2 ? strtol(words[1], NULL, 16) : 0;

	/* A Set of P_KeyTable, by a directed route of no hops. */
	smp[0] = smp[2] = smp[15] = 1;
	smp[1] = 0x81;
	smp[3] = 2;
	smp[17] = 0x16;
	smp[32] = smp[33] = smp[34] = smp[35] = 0xff;
	smp[64] = key >> 8;
	smp[65] = key;
	umad_set_addr(umad, 0xffff, 0, 0, 0);
	return umad_send(port, agent, umad, len, 10000, 0) || umad_recv(port, umad, &len, -1) < 0 ||
	       umad_status(umad);
}
