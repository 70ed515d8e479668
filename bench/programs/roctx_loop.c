/* Times a ROCTx push and pop (`range`), or the same with a read of the clock and a store at each (`floor`).
 * Other tenants of a machine only ever add time, so it prints the least of its tries. */
#include <roctracer/roctx.h>
#include <stdio.h>
#include <time.h>
#include <x86intrin.h>

enum { BATCH = 1000, BATCHES_PER_TRY = 20, TRIES = 500 };

static double now_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv) {
    static volatile uint64_t words[2 * BATCH];
    const int is_floor = argv[argc - 1][0] == 'f', count = BATCH * BATCHES_PER_TRY * TRIES;
    double least = 1e9, cpu_start = now_ns(CLOCK_PROCESS_CPUTIME_ID);
    for (int try = 0; try < TRIES; try++) {
        double start = now_ns(CLOCK_MONOTONIC);
        for (int batch = 0; batch < BATCHES_PER_TRY; batch++) {
            for (int i = 0; i < BATCH; i++) {
                if (is_floor) words[2 * i] = __rdtsc();
                roctxRangePush("inner loop");
                if (is_floor) words[2 * i + 1] = __rdtsc();
                roctxRangePop();
            }
        }
        double ns = (now_ns(CLOCK_MONOTONIC) - start) / (BATCH * BATCHES_PER_TRY);
        least = ns < least ? ns : least;
    }
    double cpu_ns = (now_ns(CLOCK_PROCESS_CPUTIME_ID) - cpu_start) / count;
    printf("{\"ns\": %g, \"cpu_ns\": %g, \"count\": %d}\n", least, cpu_ns, count);
}
