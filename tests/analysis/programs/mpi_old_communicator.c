/* Rank 0 waits for ever on a communicator that both ranks last used thousands of communicators ago. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int count, char **words) {
    int rank;
    MPI_Comm old, fresh;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &old);
    MPI_Barrier(old);
    for (int round = 0; round < 4200; round++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &fresh);
        MPI_Barrier(fresh);
        MPI_Comm_free(&fresh);
    }
    if (rank == 1) pause();
    puts("waiting");
    fflush(stdout);
    MPI_Barrier(old);
}
