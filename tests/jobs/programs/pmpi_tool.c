/* Another tool, in front of the MPI library. */
#include <mpi.h>
#include <stdio.h>

int MPI_Ssend(const void *buffer, int count, MPI_Datatype type, int peer, int tag, MPI_Comm communicator) {
    puts("the tool saw it");
    return PMPI_Ssend(buffer, count, type, peer, tag, communicator);
}
