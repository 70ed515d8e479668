// A few of NCCL's functions, which launch their kernels on the GPUs of mock_nvidia.cpp. As in NCCL, a group launches
// for its communicators in the reverse order of their first use, in rounds of one kernel each. A kernel's length in
// milliseconds is 2, plus the number of its stream.
#include <stdint.h>
#include <stdlib.h>

void mock_launch_into(uint32_t device, uintptr_t stream, const char *symbol, int us);

enum { CALLS_A_KERNEL = 2 };
typedef struct { char bytes[128]; } Id;
typedef struct Comm { int rank, size, device, calls; void *stream; struct Comm *next; } Comm;
static int depth;
static Comm *group;

static int make(Comm **comm, int rank, int size, int device) {
    *(*comm = malloc(sizeof(Comm))) = (Comm){.rank = rank, .size = size, .device = device};
    return 0;
}

static int launch_group(void) {
    for (int more = 1; more;) {
        more = 0;
        for (Comm *comm = group; comm; comm = comm->next) {
            uintptr_t stream = (uintptr_t)comm->stream;
            if (comm->calls) mock_launch_into(comm->device, stream, "ncclDevKernel_Generic", 2000 + 1000 * stream);
            comm->calls = comm->calls > CALLS_A_KERNEL ? comm->calls - CALLS_A_KERNEL : 0;
            more |= comm->calls;
        }
    }
    group = NULL;
    return 0;
}

static int enqueue(Comm *comm, void *stream) {
    if (!comm) return 4;
    if (!comm->calls++) comm->next = group, group = comm;
    comm->stream = stream;
    return depth ? 0 : launch_group();
}

int ncclCommInitRank(Comm **comm, int size, Id, int rank) { return make(comm, rank, size, 0); }
int ncclCommInitAll(Comm **comms, int size, const int *devices) {
    for (int rank = 0; rank < size; rank++) make(comms + rank, rank, size, devices[rank]);
    return 0;
}
int ncclCommSplit(Comm *, int, int, Comm **comm, void *) { return make(comm, 0, 2, 0); }
int ncclCommUserRank(Comm *comm, int *rank) { return *rank = comm->rank, 0; }
int ncclCommCount(Comm *comm, int *size) { return *size = comm->size, 0; }
int ncclCommCuDevice(Comm *comm, int *device) { return *device = comm->device, 0; }
int ncclGroupStart(void) { return depth++, 0; }
int ncclGroupEnd(void) { return --depth ? 0 : launch_group(); }
int ncclAllReduce(void *, void *, size_t, int, int, Comm *comm, void *stream) { return enqueue(comm, stream); }
int ncclReduceScatter(void *, void *, size_t, int, int, Comm *comm, void *stream) { return enqueue(comm, stream); }
int ncclBroadcast(void *, void *, size_t, int, int, Comm *comm, void *stream) { return enqueue(comm, stream); }
int ncclBcast(void *both, size_t count, int type, int root, Comm *comm, void *stream) {
    return ncclBroadcast(both, both, count, type, root, comm, stream);
}
int ncclSend(void *, size_t, int, int, Comm *comm, void *stream) { return enqueue(comm, stream); }
int ncclScatterConfig(void *, void *, size_t, int, int, Comm *comm, void *stream, void *config) {
    return config ? enqueue(comm, stream) : 4;
}
int ncclCommShrink(Comm *, int *, int, Comm **comm, void *, int) { return ncclCommSplit(NULL, 0, 0, comm, NULL); }

// RCCL builds this one from its own sends and receives.
int ncclAllToAllv(void *from, size_t *counts, size_t *, void *, size_t *, size_t *, int type, Comm *comm, void *stream) {
    ncclGroupStart();
    for (int peer = 0; peer < comm->size; peer++) ncclSend(from, counts[peer], type, peer, comm, stream);
    return ncclGroupEnd();
}
