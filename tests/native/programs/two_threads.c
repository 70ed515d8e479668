/* Two threads that meet after each round, so that the longer one alone limits progress.
 * usage: two_threads POINT ROUNDS LONGER SHORTER, with each thread's work in thousands of steps */
#include <coz.h>
#include <lanescope.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

int roctxRangePushA(const char *name) __attribute__((weak));
int roctxRangePop(void) __attribute__((weak));

static pthread_barrier_t barrier;
static long rounds, steps[2];

#define WORK(count) for (unsigned long step = (count) * 1000, x = 1; step--;) __asm__ volatile("imul %0, %0" : "+r"(x))

__attribute__((noinline)) static void longer(void) {
    WORK(steps[0]);
}

__attribute__((noinline)) static void shorter(void) {
    WORK(steps[1]);
}

static void *helper(void *unused) {
    for (long round = 0; round < rounds; round++) {
        shorter();
        pthread_barrier_wait(&barrier);
    }
    return unused;
}

int main(int count, char **words) {
    if (count != 5) return 2;
    const char *point = words[1];
    rounds = atol(words[2]), steps[0] = atol(words[3]), steps[1] = atol(words[4]);
    struct timespec start, end;
    pthread_t thread;
    clock_gettime(CLOCK_MONOTONIC, &start);
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&thread, NULL, helper, NULL);
    for (long round = 0; round < rounds; round++) {
        if (!strcmp(point, "roctx")) roctxRangePushA("round");
        longer();
        pthread_barrier_wait(&barrier);
        if (!strcmp(point, "roctx")) roctxRangePop();
        if (!strcmp(point, "mark")) lanescope_mark("round");
        if (!strcmp(point, "coz")) COZ_PROGRESS_NAMED("round");
    }
    pthread_join(thread, NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("{\"ns\": %ld}\n", (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec);
}
