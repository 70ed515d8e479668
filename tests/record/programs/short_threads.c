// Only short threads have anything to record.
#include <lanescope.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *work(void *nothing) {
    lanescope_mark("here");
    return nothing;
}

int main(void) {
    for (int round = 0;; round++) {
        pthread_t thread;
        pthread_create(&thread, NULL, work, NULL);
        pthread_join(thread, NULL);
        if (round == 3) puts("ready"), fflush(stdout);
        usleep(20000);
    }
}
