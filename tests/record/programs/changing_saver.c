/* changing_saver MODE STEPS: records steps of a known size while the agent's saver thread loses its footing.
 *
 *   threads  each step has a thread of its own, and so has a new saver thread.
 *   unshare  the same until half way. It then enters a pid namespace, after which no thread can start, so the program's
 *            own thread saves.
 *   move     half way, it renames the run's folder, which must be `run`, to `moved`.
 *
 * It fails if its descriptors change, and prints the least free space that it saw. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "lanescope.h"

enum { NOISE_LETTERS = 8000, DESCRIPTORS = 16 };

static unsigned open_descriptors(void) {
    unsigned mask = 0;
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        mask |= (unsigned)(fcntl(descriptor, F_GETFD) != -1) << descriptor;
    return mask;
}

static void *step(void *number) {
    static char noise[NOISE_LETTERS + 1];
    char name[32];
    snprintf(name, sizeof name, "step %ld", (long)number);
    LANESCOPE_SCOPE(name);
    for (int index = 0; index < NOISE_LETTERS; index++) noise[index] = 'A' + rand() % 58;
    lanescope_mark(noise);
    return NULL;
}

int main(int count, char **arguments) {
    assert(count == 3);
    const char *mode = arguments[1];
    long steps = atol(arguments[2]);
    unsigned descriptors = open_descriptors();
    unsigned long least_free = -1;
    for (long number = 0; number < steps; number++) {
        if (!strcmp(mode, "threads") || (!strcmp(mode, "unshare") && number <= steps / 2)) {
            pthread_t thread;
            assert(!pthread_create(&thread, NULL, step, (void *)number) && !pthread_join(thread, NULL));
        } else {
            step((void *)number);
            usleep(200);
        }
        if (number == steps / 2 && !strcmp(mode, "unshare")) {
            /* A thread that has been joined still counts for a moment. */
            while (unshare(CLONE_NEWUSER | CLONE_NEWPID)) assert(errno == EINVAL);
        }
        if (number == steps / 2 && !strcmp(mode, "move")) {
            /* By then the lane has continued in a part. */
            usleep(300000);
            assert(!rename("run", "moved"));
        }
        assert(open_descriptors() == descriptors);
        struct statvfs space;
        assert(!statvfs(".", &space));
        if (space.f_bavail * space.f_frsize < least_free) least_free = space.f_bavail * space.f_frsize;
    }
    printf("%lu\n", least_free);
}
