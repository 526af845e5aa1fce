/* Sums a short vector and a long one over all ranks, and checks the sums. */

#include <mpi.h>
#include <stdio.h>

enum { LEN = 100000 };

int main(int argc, char **argv)
{
	static long own[LEN], sum[LEN];
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (long i = 0; i < LEN; i++)
		own[i] = i * (rank + 1);
	for (int len = 10; len <= LEN; len *= 100) {
		MPI_Allreduce(own, sum, len, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		for (long i = 0; i < len; i++)
			if (sum[i] != i * ranks * (ranks + 1) / 2)
				MPI_Abort(MPI_COMM_WORLD, 1);
	}
	printf("rank %d of %d has the sums\n", rank, ranks);
	return MPI_Finalize();
}
