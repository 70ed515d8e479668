/* Times a call of a small function: by itself (`call`), with a read of the clock and a store on each side (`floor`), or
 * in a region of lanescope.h (`region`). A number before the mode is that of the threads that do so at once.
 * Other tenants of a machine only ever add time, so it prints the least of its tries. It also prints their mean, and
 * the time until the last thread was done. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <x86intrin.h>

#include "lanescope.h"

enum { BATCH = 1000, BATCHES_PER_TRY = 100 };

struct times {
    double least, mean;
};

static __thread volatile long sink;
static char mode;
static int tries;

__attribute__((noinline, noclone)) void measured(long x) { sink = sink * 3 + x; }

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void call_in_regions(void) {
    for (int i = 0; i < BATCH; i++) {
        LANESCOPE_SCOPE("region");
        measured(i);
    }
}

static void *time_tries(void *result) {
    volatile unsigned long words[2 * BATCH];
    const int is_floor = mode == 'f';
    struct times times = {1e9, 0};
    for (int try = 0; try < tries; try++) {
        double start = now_ns();
        for (int batch = 0; batch < BATCHES_PER_TRY; batch++) {
            if (mode == 'r') {
                call_in_regions();
                continue;
            }
            for (int i = 0; i < BATCH; i++) {
                if (is_floor) words[2 * i] = __rdtsc();
                measured(i);
                if (is_floor) words[2 * i + 1] = __rdtsc();
            }
        }
        double ns = (now_ns() - start) / (BATCH * BATCHES_PER_TRY);
        times.least = ns < times.least ? ns : times.least;
        times.mean += ns / tries;
    }
    *(struct times *)result = times;
    return (void *)words[0];
}

int main(int argc, char **argv) {
    mode = argv[argc - 1][0];
    tries = mode == 'r' ? 20 : 100;
    const int threads = argc > 2 ? atoi(argv[1]) : 1, each = BATCH * BATCHES_PER_TRY * tries;
    pthread_t ids[threads];
    struct times times[threads], all = {0, 0};
    double start = now_ns();
    for (int i = 0; i < threads; i++) pthread_create(&ids[i], NULL, time_tries, &times[i]);
    for (int i = 0; i < threads; i++) {
        pthread_join(ids[i], NULL);
        all.least += times[i].least / threads;
        all.mean += times[i].mean / threads;
    }
    printf("{\"ns\": %g, \"mean_ns\": %g, \"last_ns\": %g, \"count\": %d}\n", all.least, all.mean,
           (now_ns() - start) / each, threads * each);
}
