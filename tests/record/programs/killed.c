// Makes regions for ever on threads that come and go, in processes that fork and end: killed FILE.
// Each writer has a name of its own, and counts in its slot of FILE the regions that it has finished.
#include <fcntl.h>
#include <lanescope.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SLOTS = 4096 };
// The first counts the slots that are taken.
static uint64_t *slots;

static void *work(void *limit) {
    char name[16];
    uint64_t slot = __atomic_add_fetch(slots, 1, __ATOMIC_RELAXED);
    snprintf(name, sizeof name, "%d", (int)slot);
    for (uint64_t count = 1; slot < SLOTS && count <= (uintptr_t)limit; count++) {
        lanescope_end(lanescope_begin(name));
        __atomic_store_n(&slots[slot], count, __ATOMIC_RELEASE);
        if (count % 2000 == 0) usleep(300);
    }
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t lasting, brief;
    slots = mmap(NULL, SLOTS * sizeof *slots, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[argc - 1], O_RDWR), 0);
    pthread_create(&lasting, NULL, work, (void *)-1);
    for (;;) {
        pthread_create(&brief, NULL, work, (void *)3000);
        if (fork() == 0) {
            pthread_create(&brief, NULL, work, (void *)500);
            work((void *)5000);
            pthread_join(brief, NULL);
            return 0;
        }
        pthread_join(brief, NULL);
        wait(NULL);
    }
}
