// Prints its peak address space in kB, after threads that never call malloc have worked and recorded.
#include <lanescope.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

enum { THREADS = 12 };
static pthread_barrier_t all_started;

static void *work(void *unused) {
    pthread_barrier_wait(&all_started);
    for (int round = 0; round < 10000; round++) {
        lanescope_end(lanescope_begin("work"));
        for (volatile int spin = 0; spin < 1000; spin++) {}
    }
    usleep(300000);
    return unused;
}

int main(void) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&all_started, NULL, THREADS);
    for (int index = 0; index < THREADS; index++)
        if (pthread_create(&threads[index], NULL, work, NULL)) return 1;
    for (int index = 0; index < THREADS; index++) pthread_join(threads[index], NULL);
    char line[256];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);) {
        long peak;
        if (sscanf(line, "VmPeak: %ld", &peak) == 1) printf("%ld\n", peak);
    }
}
