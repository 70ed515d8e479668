// Rounds of a ring of messages and, unless told otherwise, an allreduce: mpi_rounds ROUNDS [MODE].
// In `ring` there is no allreduce. In the last round of the other modes, rank 1 hangs (`skip`), does so while rank 0
// waits for it on a communicator of their own (`pair`), or calls a barrier (`mismatch`).
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, value = 0, received, rounds = atoi(argv[1]);
    const char *mode = argc > 2 ? argv[2] : "";
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm pair = MPI_COMM_NULL;
    if (!strcmp(mode, "pair")) MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &pair);
    for (int round = 0; round < rounds; round++) {
        usleep(5000);
        MPI_Sendrecv(&value, 1, MPI_INT, (rank + 1) % size, 0, &received, 1, MPI_INT, (rank + size - 1) % size, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (round == rounds - 1 && *mode && strcmp(mode, "ring")) {
            if (rank == 1) puts("stuck"), fflush(stdout), strcmp(mode, "mismatch") ? pause() : MPI_Barrier(MPI_COMM_WORLD);
            if (pair != MPI_COMM_NULL) MPI_Barrier(pair);
        }
        if (strcmp(mode, "ring")) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
