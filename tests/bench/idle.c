/* idle PORTS: opens the port so often, each time with an agent, and waits for its input to end. */

#include <err.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: idle PORTS");
	for (int left = atoi(argv[1]); left > 0; left--) {
		int port = umad_open_port(NULL, 0);

		if (port < 0 || umad_register(port, UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1, 0, NULL) < 0)
			errx(1, "cannot open another port");
	}
	puts("ready");
	fflush(stdout);
	return getchar() != EOF;
}
