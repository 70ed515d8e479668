/* More threads than the saver can keep up with, under a storm of signals whose handler makes calls too.
 * With REGIONS, each call is a region of lanescope.h. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

#ifdef REGIONS
#include "lanescope.h"
enum { THREADS = 12, CALLS = 60000 };
#else
#define LANESCOPE_SCOPE(name)
enum { THREADS = 12, CALLS = 300000 };
#endif

static atomic_int signals;
static __thread volatile sig_atomic_t has_worked;

__attribute__((noipa)) double work(double x) {
    LANESCOPE_SCOPE("work");
    has_worked = 1;
    return x + 0.5;
}

__attribute__((noipa)) void in_handler(void) {
    if (!has_worked) return;
    LANESCOPE_SCOPE("in_handler");
    signals++;
}

static void on_alarm(int number) { (void)number, in_handler(); }

static void *run(void *sum) {
    for (int call = 0; call < CALLS; call++) {
        void *volatile block = malloc(2000);
        *(double *)sum = work(*(double *)sum);
        free(block);
    }
    has_worked = 0;
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    double sums[THREADS] = {0}, total = 0;
    sigset_t alarm;
    signal(SIGALRM, on_alarm);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, run, &sums[i]);
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM), pthread_sigmask(SIG_BLOCK, &alarm, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL), total += sums[i];
    printf("%.0f\n", total);
}
