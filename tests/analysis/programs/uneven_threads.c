/* Of two threads, the second works for as many times as long as the argument says. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

__attribute__((noinline)) static double seconds_on_cpu(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

__attribute__((noinline)) void *work(void *shares) {
    volatile long sum = 0;
    while (seconds_on_cpu() < 0.15 * (long)shares)
        for (long index = 0; index < 1000000; index++) sum += index;
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t second;
    pthread_create(&second, NULL, work, (void *)atol(argv[argc - 1]));
    work((void *)1);
    return pthread_join(second, NULL);
}
