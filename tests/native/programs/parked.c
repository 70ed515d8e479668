/* Many threads that were busy once and now sleep, each on its chunk, beside one that still is. */
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include "lanescope.h"

enum { SLEEPERS = 70 };

static sem_t asleep;

static void work(int regions) {
    for (int i = 0; i < regions; i++) lanescope_end(lanescope_begin("work"));
}

static void *work_and_sleep(void *nothing) {
    work(300);
    sem_post(&asleep);
    pause();
    return nothing;
}

int main(void) {
    sem_init(&asleep, 0, 0);
    for (int i = 0; i < SLEEPERS; i++) {
        pthread_create(&(pthread_t){0}, NULL, work_and_sleep, NULL);
        sem_wait(&asleep);
    }
    work(200000);
}
