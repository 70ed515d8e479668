/* One-sided calls and MPI-IO. Each rank puts its number into its neighbour's window, and saves what it got. */
#include <mpi.h>
#include <stdio.h>

int main(int count, char **arguments) {
    int rank, size, *got, old, zero = 0;
    MPI_Win window;
    MPI_File file;
    MPI_Request request;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Win_allocate(64, sizeof *got, MPI_INFO_NULL, MPI_COMM_WORLD, &got, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&rank, 1, MPI_INT, (rank + 1) % size, 0, 1, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
    MPI_Rget_accumulate(&zero, 1, MPI_INT, &old, 1, MPI_INT, rank, 0, 1, MPI_INT, MPI_SUM, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_unlock(rank, window);
    MPI_File_open(MPI_COMM_WORLD, arguments[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_write_at_all(file, rank * sizeof old, &old, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    MPI_Win_free(&window);
    MPI_Finalize();
}
