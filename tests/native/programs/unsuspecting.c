// Programs that a sampler could disturb. Each prints what it saw, and spends time in `work`.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "burn.h"

APART void work(double ms) { BURN(ms); }

static void *working(void *unused) {
    work(100);
    return unused;
}

// None of these calls is restarted after a handler.
static void waits(void) {
    int events = epoll_create1(0), cut_short = 0;
    struct timespec moment = {0, 1000};
    struct epoll_event event;
    FOR_CPU_MS(400) {
        cut_short += nanosleep(&moment, NULL) < 0;
        cut_short += ppoll(NULL, 0, &moment, NULL) < 0;
        for (int count = 0; count < 100; count++) cut_short += (poll(NULL, 0, 0) < 0) + (epoll_wait(events, &event, 1, 0) < 0);
    }
    errno = 1234;
    work(100);
    printf("cut short: %d, errno: %d\n", cut_short, errno);
}

static volatile int own_ticks, foreign_ticks;

static void on_profile(int number, siginfo_t *info, void *context) {
    (void)number, (void)context;
    *(info->si_code == SI_KERNEL ? &own_ticks : &foreign_ticks) += 1;
}

static void own_profiler(void) {
    struct sigaction action = {.sa_sigaction = on_profile, .sa_flags = SA_SIGINFO}, before;
    int taken = 0;
    for (int number = 1; number <= SIGRTMAX; number++)
        taken += !sigaction(number, NULL, &before) && before.sa_handler != SIG_DFL && before.sa_handler != SIG_IGN;
    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
    work(200);
    printf("taken: %d, own: %d, foreign: %d\n", taken, own_ticks > 0, foreign_ticks);
}

static void blocked(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    for (int number = 1; number <= SIGRTMAX; number++) signal(number, SIG_DFL);
    work(100);
    printf("pending: %d\n", sigtimedwait(&all, NULL, &(struct timespec){0, 0}));
}

static void blocked_raw(void) {
    unsigned long all = -1;
    work(300);
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &all, NULL, sizeof all);
    work(800);
}

static void descriptors(void) {
    int surprises = 0;
    pthread_t thread;
    pthread_create(&thread, NULL, working, NULL);
    closefrom(3);
    FOR_CPU_MS(200) {
        int first = open("/dev/null", O_RDONLY);
        surprises += first != 3 || fcntl(4, F_GETFD) != -1;
        close(first);
    }
    pthread_join(thread, NULL);
    printf("surprises: %d\n", surprises);
}

static void coroutine(void) { work(100); }

// With less room than the kernel needs for a signal.
static void small_stacks(void) {
    static ucontext_t caller, callee;
    static char memory[16384];
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
    pthread_create(&thread, &attributes, working, NULL);
    pthread_join(thread, NULL);
    work(1);
    getcontext(&callee);
    callee.uc_link = &caller;
    callee.uc_stack = (stack_t){.ss_sp = memory + sizeof memory - 512, .ss_size = 512};
    makecontext(&callee, coroutine, 0);
    swapcontext(&caller, &callee);
    printf("untouched: %d\n", !memcmp(memory, memory + 1, sizeof memory - 513));
}

static void signal_stacks(void) {
    static char memory[1 << 16];
    size_t sizes[] = {sizeof memory, 2048, 0};
    for (int index = 0; index < 3; index++) {
        stack_t seen, next = {.ss_sp = memory, .ss_size = sizes[index], .ss_flags = sizes[index] ? 0 : SS_DISABLE};
        int result = sigaltstack(&next, &seen);
        printf("%d: %zu bytes, flags %d, own: %d\n", result, seen.ss_size, seen.ss_flags, seen.ss_sp == memory);
        work(50);
    }
}

static void *cancelled(void *unused) {
    for (;;) work(1), pthread_testcancel();
    return unused;
}

// The C library has every thread make the call, by a signal of its own.
static void credentials(void) {
    pthread_t thread;
    void *result;
    int failures = 0;
    pthread_create(&thread, NULL, cancelled, NULL);
    for (int count = 0; count < 20; count++) failures += setgid(getgid()) != 0, work(5);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    printf("failures: %d, cancelled: %d\n", failures, result == PTHREAD_CANCELED);
}

static void first_thread_exits(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, working, NULL);
    printf("flushed by the last thread\n");
    pthread_exit(NULL);
}

static void namespace(void) {
    work(20);
    printf("threads in the way: %d\n", unshare(CLONE_THREAD));
    work(100);
}

static void forks(void) {
    int failures = 0, status;
    for (int count = 0; count < 30; count++) {
        if (fork() == 0) work(count % 3), execl("/bin/true", "true", NULL);
        failures += wait(&status) < 0 || status != 0;
    }
    work(100);
    printf("failures: %d, other children: %d\n", failures, wait(NULL));
}

int main(int argc, char **argv) {
#define CASE(name) \
    if (argc > 1 && !strcmp(argv[1], #name)) name()
    CASE(waits); CASE(own_profiler); CASE(blocked); CASE(blocked_raw); CASE(descriptors); CASE(small_stacks);
    CASE(signal_stacks); CASE(credentials); CASE(first_thread_exits); CASE(namespace); CASE(forks);
    return 0;
}
