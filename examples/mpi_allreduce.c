/* An ordinary MPI program. Build it with MPICH's compiler, which the mpi extra installs:
 *   mpicc mpi_allreduce.c -o allreduce && rdzv run --mpi --nproc-per-node 3 -- ./allreduce */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int own = rank + 1;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d: the sum is %d\n", rank, size, sum);
    return MPI_Finalize();
}
