/* Every kind of MPI call, on three ranks. Each message has a tag of its own, and as many ints as its tag. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int rank, out[4096], in[4096];
#define WORLD MPI_COMM_WORLD

static void blocking(void) {
    MPI_Status status;
    int count;
    if (rank == 0) {
        MPI_Send(out, 1, MPI_INT, 1, 1, WORLD);
        MPI_Ssend(out, 2, MPI_INT, 1, 2, WORLD);
        MPI_Send(out, 3, MPI_INT, 1, 3, WORLD);
    } else if (rank == 1) {
        MPI_Message message;
        MPI_Recv(in, 99, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in, 99, MPI_INT, 0, 2, WORLD, &status);
        MPI_Get_count(&status, MPI_INT, &count);
        assert(count == 2 && status.MPI_TAG == 2);
        MPI_Mprobe(0, 3, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(in, 3, MPI_INT, &message, MPI_STATUS_IGNORE);
    }
    MPI_Sendrecv(out, 4, MPI_INT, (rank + 1) % 3, 4, in, 9, MPI_INT, (rank + 2) % 3, 4, WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv_replace(in, 5, MPI_INT, (rank + 1) % 3, 5, (rank + 2) % 3, 5, WORLD, &status);
    MPI_Send(out, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Recv(in, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
}

static void non_blocking(void) {
    MPI_Request requests[2];
    int flag, index, done, indices[2];
    for (int way = 0; way < 7 && rank < 2; way++) {
        for (int each = 0, tag = 10 + 2 * way; each < 2; each++, tag++) {
            if (rank == 0) MPI_Isend(out, tag, MPI_INT, 1, tag, WORLD, &requests[each]);
            if (rank == 1) MPI_Irecv(in + 99 * each, 99, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, &requests[each]);
        }
        while (requests[0] != MPI_REQUEST_NULL || requests[1] != MPI_REQUEST_NULL) {
            MPI_Request *next = &requests[requests[0] == MPI_REQUEST_NULL];
            if (way == 0) MPI_Wait(next, MPI_STATUS_IGNORE);
            if (way == 1) MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
            if (way == 2) MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
            if (way == 3) MPI_Waitsome(2, requests, &done, indices, MPI_STATUSES_IGNORE);
            if (way == 4) MPI_Test(next, &flag, MPI_STATUS_IGNORE);
            if (way == 5) MPI_Testall(2, requests, &flag, MPI_STATUSES_IGNORE);
            if (way == 6) MPI_Testany(2, requests, &index, &flag, MPI_STATUS_IGNORE);
            if (way >= 4) usleep(100);
        }
    }
    if (rank == 0) MPI_Send_init(out, 30, MPI_INT, 2, 30, WORLD, requests);
    if (rank == 2) MPI_Recv_init(in, 99, MPI_INT, 0, 30, WORLD, requests);
    if (rank != 1) {
        for (int round = 0; round < 3; round++) MPI_Start(requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
        MPI_Wait(requests, MPI_STATUS_IGNORE);
        MPI_Request_free(requests);
    }
    if (rank == 0) MPI_Isend(out, 31, MPI_INT, 2, 31, WORLD, requests), MPI_Request_free(requests);
    if (rank == 2) MPI_Recv(in, 99, MPI_INT, 0, 31, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) {
        MPI_Irecv(in, 99, MPI_INT, 0, 32, WORLD, requests);
        MPI_Cancel(requests);
        MPI_Wait(requests, MPI_STATUS_IGNORE);
    }
}

/* What has no meaning on a rank is null there. */
static void collectives(void) {
    int counts[] = {1, 2, 3}, places[] = {0, 4, 8}, own[] = {rank + 1, rank + 1, rank + 1}, is_root = rank == 1;
    MPI_Datatype at_root = is_root ? MPI_INT : MPI_DATATYPE_NULL, types[] = {MPI_INT, MPI_INT, MPI_INT};
    MPI_Request request;
    MPI_Barrier(WORLD);
    MPI_Bcast(in, 5, MPI_DOUBLE, 1, WORLD);
    MPI_Reduce(out, in, 2, MPI_INT, MPI_SUM, 1, WORLD);
    MPI_Gather(is_root ? MPI_IN_PLACE : out, 2, is_root ? MPI_DATATYPE_NULL : MPI_INT, in, 2, at_root, 1, WORLD);
    MPI_Gatherv(out, rank + 1, MPI_INT, in, is_root ? counts : NULL, places, at_root, 1, WORLD);
    MPI_Scatter(out, 2, at_root, in, 2, MPI_INT, 1, WORLD);
    MPI_Scatterv(out, is_root ? counts : NULL, places, at_root, in, rank + 1, MPI_INT, 1, WORLD);
    MPI_Allgather(out, 2, MPI_INT, in, 2, MPI_INT, WORLD);
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, counts, places, MPI_INT, WORLD);
    MPI_Alltoall(out, 2, MPI_INT, in, 2, MPI_INT, WORLD);
    MPI_Alltoallv(out, counts, places, MPI_INT, in, own, places, MPI_INT, WORLD);
    MPI_Alltoallw(out, counts, (int[]){0, 16, 32}, types, in, own, (int[]){0, 16, 32}, types, WORLD);
    MPI_Reduce_scatter(out, in, counts, MPI_INT, MPI_SUM, WORLD);
    MPI_Reduce_scatter_block(out, in, 2, MPI_INT, MPI_SUM, WORLD);
    MPI_Scan(out, in, 2, MPI_INT, MPI_SUM, WORLD);
    MPI_Exscan(out, in, 2, MPI_INT, MPI_SUM, WORLD);
    MPI_Iallreduce(&rank, in, 1, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    assert(in[0] == 3);
}

static void communicators(void) {
    MPI_Comm reversed, twin, side, inter;
    MPI_Comm_split(WORLD, rank == 1 ? MPI_UNDEFINED : 0, -rank, &reversed);
    if (rank != 1) {
        MPI_Comm_dup(reversed, &twin);
        if (rank == 0) MPI_Send(out, 40, MPI_INT, 0, 40, reversed), MPI_Send(out, 41, MPI_INT, 0, 41, twin);
        if (rank == 2) {
            MPI_Recv(in, 99, MPI_INT, 1, 40, reversed, MPI_STATUS_IGNORE);
            MPI_Recv(in, 99, MPI_INT, MPI_ANY_SOURCE, 41, twin, MPI_STATUS_IGNORE);
        }
        MPI_Comm_free(&twin), MPI_Comm_free(&reversed);
    }
    MPI_Comm_split(WORLD, rank == 0, 0, &side);
    MPI_Intercomm_create(side, 0, WORLD, rank == 0, 7, &inter);
    if (rank == 0) MPI_Send(out, 42, MPI_INT, 1, 42, inter);
    if (rank == 2) MPI_Recv(in, 99, MPI_INT, 0, 42, inter, MPI_STATUS_IGNORE);
    MPI_Comm_set_errhandler(side, MPI_ERRORS_RETURN);
    assert(MPI_Send(out, 1, MPI_INT, 77, 0, side) != MPI_SUCCESS);
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    MPI_Comm_rank(WORLD, &rank);
    if (count > 1 && !strcmp(words[1], "hang")) {
        if (rank == 0) MPI_Recv(in, 1, MPI_INT, 1, 5, WORLD, MPI_STATUS_IGNORE);
        sleep(1);
        MPI_Abort(WORLD, 3);
    }
    blocking(), non_blocking(), collectives(), communicators();
    if (rank == 0) puts("done");
    MPI_Finalize();
}
