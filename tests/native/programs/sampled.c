// Programs whose profiles are known. The first argument chooses one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <lanescope.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "burn.h"

APART void heavy(double ms) { BURN(ms); }
APART void light(double ms) { BURN(ms + 0.001); }

static inline __attribute__((always_inline)) void inlined(void) {
    BURN(100);  // the inlined loop
}

APART void host(void) { inlined(); }

APART void split(void) {
    for (int round = 0; round < 16; round++) {
        double ms = 10 + rand() % 2000 / 100.0;
        heavy(3 * ms);
        light(ms);
    }
}

APART void in_kernel(double ms) {
    static char zeros[1 << 18];
    int file = open("/dev/urandom", O_RDONLY);
    FOR_CPU_MS(ms)
        if (read(file, zeros, sizeof zeros) < 0) abort();
    close(file);
}

APART void kernel(void) {
    for (int round = 0; round < 5; round++) in_kernel(60), heavy(60);
}

APART void *worker(void *ms) {
    pthread_setname_np(pthread_self(), "burner");
    heavy((long)ms);
    return NULL;
}

APART void *brief(void *unused) {
    BURN(0.5);
    return unused;
}

static pthread_t start(void *(*routine)(void *), long argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, routine, (void *)argument);
    return thread;
}

static volatile int raw_is_done;

// It has no thread-local memory, so it stays out of the C library.
APART int raw(void *unused) {
    while (!raw_is_done) __asm__ volatile("");
    return unused != NULL;
}

APART void threads(void) {
    pthread_join(start(worker, 100), NULL);
    pthread_join(start(worker, 200), NULL);
    for (int count = 0; count < 200; count++) pthread_join(start(brief, 0), NULL);
    static char stack[1 << 16];
    static long no_locals[1] = {(long)no_locals};
    int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SETTLS;
    clockid_t raw_clock = ~(unsigned)clone(raw, stack + sizeof stack, flags, NULL, NULL, no_locals) << 3 | 6;
    for (struct timespec used = {0, 0}; used.tv_nsec < 300000000; usleep(5000)) clock_gettime(raw_clock, &used);
    raw_is_done = 1;
}

static char **arguments;

APART void children(void) {
    if (fork() == 0) light(100), _exit(0);
    wait(NULL);
    light(50);
    execl(arguments[0], arguments[0], "host", NULL);
}

APART void on_signal(int number) { heavy(10 * number); }

APART void interrupted(void) {
    signal(SIGUSR1, on_signal);
    raise(SIGUSR1);
    __asm__ volatile("");
}

APART void clocks(void) {
    struct timespec now;
    FOR_CPU_MS(200)
        for (int count = 0; count < 10000; count++) clock_gettime(CLOCK_MONOTONIC, &now);
}

// Each takes the place that the one before has left.
APART void plugins(void) {
    for (char **path = arguments + 2; *path; path++) {
        void *plugin = dlopen(*path, RTLD_NOW);
        ((void (*)(void))dlsym(plugin, "enter"))();
        dlclose(plugin);
    }
}

APART void *late_writer(void *file) {
    usleep(600000);
    return (void *)write((long)file, "", 1);
}

APART void sleeper(void) {
    usleep(300000);
    __asm__ volatile("");
}

APART void reader(int file) {
    char locals[1000];
    if (read(file, locals, 1) != 1) abort();
}

APART void waits(void) {
    int ends[2];
    if (pipe(ends)) abort();
    heavy(100);
    sleeper();
    start(late_writer, ends[1]);
    reader(ends[0]);
}

APART void phases(void) {
    for (int phase = 0; phase < 3; phase++) {
        size_t size = 32 << 20;
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        heavy(150);
        usleep(150000);
    }
}

APART void paused(void) {
    heavy(100);
    lanescope_resume();
    light(200);
    lanescope_pause();
    heavy(100);
}

APART int recurse(int depth) {
    static volatile int sum;
    if (depth == 0) heavy(50);
    return depth ? (sum += recurse(depth - 1)) : 0;
}

APART void deep(void) { recurse(500), recurse(3000); }

APART void roomy(void) {
    volatile char locals[20000];
    locals[0] = 1;
    heavy(400 + !locals[0]);
}

APART void grows(void) { heavy(200), roomy(); }

APART void killed(void) {
    heavy(300);
    usleep(300000);
    raise(SIGKILL);
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    arguments = argv;
#define CASE(name) \
    if (!strcmp(argv[1], #name)) name()
    CASE(split); CASE(host); CASE(kernel); CASE(threads); CASE(children); CASE(interrupted); CASE(clocks);
    CASE(plugins); CASE(waits); CASE(phases); CASE(paused); CASE(deep); CASE(grows); CASE(killed);
    return 0;
}
