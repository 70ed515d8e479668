// Spends CPU time in the caller's own code.
#include <time.h>

#define APART __attribute__((noinline, noclone))

static inline __attribute__((always_inline)) double ms_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// Repeats the next statement for that much CPU time. A read of the CPU clock lets the scheduler switch threads
// between the kernel's ticks, and a thread that kept missing them would have few samples. So it is seldom read.
#define FOR_CPU_MS(ms)                                                                                          \
    for (double left = (ms), cpu_end = ms_on(CLOCK_THREAD_CPUTIME_ID) + left; left > 0;                         \
         left = cpu_end - ms_on(CLOCK_THREAD_CPUTIME_ID))                                                       \
        for (double end = ms_on(CLOCK_MONOTONIC) + left; ms_on(CLOCK_MONOTONIC) < end;)

#define BURN(ms) FOR_CPU_MS(ms) for (int step = 0; step < 200000; step++) __asm__ volatile("")
