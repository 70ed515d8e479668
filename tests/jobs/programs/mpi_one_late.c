/* Rank 0 is late to each of three barriers. */
#include <mpi.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 3; round++) {
        if (rank == 0) usleep(300000);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
