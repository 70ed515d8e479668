/* Starts a profiler on CUPTI's second interface while other threads are launching, and prints how many of its ten
 * kernels the profiler saw. The argument names CUPTI. Any failure ends it with status 1. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CALL(library, name, ...) check(((int (*)())dlsym(library, #name))(__VA_ARGS__), #name)
enum { KERNEL = 10, THREADS = 3 };

static void *cuda, *cupti, *context, *kernel, *subscriber;
static atomic_int is_done, kernels_seen;

static void check(int status, const char *name) {
    if (status) fprintf(stderr, "%s failed with %d\n", name, status), _exit(1);
}

static void launch(void) { CALL(cuda, cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0L, NULL, NULL, NULL); }

static void *keep_launching(void *unused) {
    CALL(cuda, cuCtxSetCurrent, context);
    while (!is_done) launch();
    return unused;
}

static void on_request(uint8_t **buffer, size_t *size, size_t *most) { *buffer = malloc(*size = 1 << 20), *most = 0; }

static void on_delivery(uint8_t *buffer, size_t size, size_t used) {
    int (*next)() = dlsym(cupti, "cuptiActivityGetNextRecord_v2");
    for (uint32_t *record = NULL; size && !next(subscriber, buffer, used, &record);) kernels_seen += *record == KERNEL;
}

int main(int argc, char **argv) {
    cuda = dlopen("libcuda.so.1", RTLD_NOW), cupti = dlopen(argv[argc - 1], RTLD_NOW);
    void *module;
    CALL(cuda, cuInit, 0);
    CALL(cuda, cuDevicePrimaryCtxRetain, &context, 0);
    CALL(cuda, cuCtxSetCurrent, context);
    CALL(cuda, cuModuleLoadData, &module, ".version 7.0\n.target sm_75\n.address_size 64\n.entry tick() { ret; }\n");
    CALL(cuda, cuModuleGetFunction, &kernel, module, "tick");
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(threads + i, NULL, keep_launching, NULL);
    usleep(100000);

    struct { size_t size; void *name, *old_name; size_t old_size; uint64_t allows_others; } parameters = {40, 0, 0, 0, 1};
    CALL(cupti, cuptiSubscribe_v2, &subscriber, NULL, NULL, &parameters);
    is_done = 1;
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    CALL(cupti, cuptiActivityRegisterCallbacks_v2, subscriber, on_request, on_delivery);
    CALL(cupti, cuptiActivityEnable_v2, subscriber, KERNEL, NULL);
    for (int i = 0; i < 10; i++) launch();
    CALL(cuda, cuCtxSynchronize);
    CALL(cupti, cuptiActivityFlushAll, 1);
    printf("%d\n", kernels_seen);
}
