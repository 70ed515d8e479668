// Control flow and calling conventions that trouble a function tracer. Each case prints what it computed.
#include <dlfcn.h>
#include <execinfo.h>
#include <immintrin.h>
#include <limits.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <complex>
#include <stdexcept>

// Not noipa: callers are to rely on the registers that their callees leave alone.
#define TRACED __attribute__((noinline, noclone, used))
#define KEEP_FRAME() asm volatile("")

static volatile long sink;

extern "C" {

TRACED long t_leaf(long x) { return sink = x * 3 + 1; }

struct Guard {
    ~Guard() { t_leaf(7); }
};

TRACED void t_thrower(int depth) {
    Guard guard;
    if (depth == 0) throw std::runtime_error("thrown");
    t_thrower(depth - 1);
}

TRACED void t_rethrower() {
    try {
        t_thrower(2);
    } catch (...) {
        throw;
    }
}

TRACED void t_after() { sink = sink + 1; }

TRACED void t_exceptions() {
    int caught = 0;
    for (int i = 0; i < 100; i++) {
        try {
            t_rethrower();
        } catch (const std::exception &error) {
            caught += strlen(error.what());
        }
        t_after();
    }
    printf("%d\n", caught);
}

static jmp_buf landing;

TRACED void t_jumper(int depth) {
    if (depth == 0) longjmp(landing, 1);
    if (depth > 0) t_jumper(depth - 1);
    KEEP_FRAME();
}

TRACED void t_longjmp() {
    volatile int jumps = 0;
    while (jumps < 100) {
        if (setjmp(landing) == 0) t_jumper(3);
        jumps = jumps + 1;
        t_after();
    }
    printf("%d\n", jumps);
}

TRACED long t_odd(long n);
TRACED long t_even(long n) { return n == 0 ? 1 : t_odd(n - 1); }
TRACED long t_odd(long n) { return n == 0 ? 0 : t_even(n - 1); }
TRACED long t_forwarder(long x) { return t_leaf(x + 1); }

TRACED void t_tail_calls() {
    // As real calls, these would overflow the stack.
    sink = 1000000;
    printf("%ld\n", t_even(sink));
    printf("%ld\n", t_forwarder(sink));
    t_after();
    KEEP_FRAME();
}

static ucontext_t scheduler, tasks[2];

TRACED void t_yield(int task) {
    swapcontext(&tasks[task], &scheduler);
    KEEP_FRAME();
}

TRACED void t_task(int task) {
    for (int i = 0; i < 50; i++) {
        printf("%ld ", t_leaf(task * 100 + i));
        t_yield(task);
    }
}

TRACED void t_resume(int task) {
    swapcontext(&scheduler, &tasks[task]);
    KEEP_FRAME();
}

static char stacks[2][1 << 16];

TRACED void *t_schedule(void *memory) {
    for (int task = 0; task < 2; task++) {
        getcontext(&tasks[task]);
        tasks[task].uc_stack = {static_cast<char *>(memory) + task * sizeof stacks[0], 0, sizeof stacks[0]};
        tasks[task].uc_link = &scheduler;
        makecontext(&tasks[task], reinterpret_cast<void (*)()>(t_task), 1, task);
    }
    for (int turn = 0; turn < 102; turn++) t_resume(turn % 2);
    return nullptr;
}

static void in_thread(void *(*work)(void *), void *argument, size_t stack_bytes = 1 << 20) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    pthread_t thread;
    if (pthread_create(&thread, &attributes, work, argument)) abort();
    pthread_join(thread, nullptr);
}

// The tasks' stacks lie below the scheduler's own, and then above it.
static void contexts() {
    char above[sizeof stacks];
    t_schedule(stacks);
    in_thread(t_schedule, above);
}

static std::atomic<int> waiting;

TRACED void t_blocked() {
    Guard guard;
    waiting++;
    for (;;) pause();
}

TRACED void t_leaver() {
    Guard guard;
    pthread_exit(nullptr);
}

TRACED void *t_worker(void *leaves) {
    Guard guard;
    leaves ? t_leaver() : t_blocked();
    return nullptr;
}

static void cancellation() {
    for (int i = 0; i < 20; i++) {
        pthread_t thread;
        void *result;
        pthread_create(&thread, nullptr, t_worker, nullptr);
        while (waiting <= i) sched_yield();
        pthread_cancel(thread);
        pthread_join(thread, &result);
        printf("%d %ld ", result == PTHREAD_CANCELED, sink);
        in_thread(t_worker, &result);
    }
}

static volatile sig_atomic_t handled;
static sigjmp_buf way_out;

TRACED void t_in_handler() { handled = handled + 1; }

TRACED void t_handler(int) {
    if (handled < 500) t_in_handler();
    KEEP_FRAME();
}

static void every_few_microseconds(void (*handler)(int), int flags) {
    struct sigaction action = {};
    action.sa_handler = handler;
    action.sa_flags = flags;
    sigaction(SIGALRM, &action, nullptr);
    itimerval timer = {{0, 100}, {0, 100}};
    setitimer(ITIMER_REAL, &timer, nullptr);
}

// Most signals land in the tracer itself. The signal stack is part of an outer frame.
TRACED void t_interrupted() {
    long calls = 0;
    while (handled < 500) t_leaf(calls++);
    signal(SIGALRM, SIG_IGN);
    fprintf(stderr, "t_leaf %ld\n", calls);
}

static void signals() {
    char memory[1 << 16];
    stack_t stack = {memory, 0, sizeof memory};
    sigaltstack(&stack, nullptr);
    every_few_microseconds(t_handler, SA_ONSTACK);
    t_interrupted();
    printf("%d\n", handled);
}

TRACED void t_escape(int) {
    t_in_handler();
    if (handled == 200) signal(SIGALRM, SIG_IGN);
    siglongjmp(way_out, 1);
}

TRACED void t_escapes() {
    if (sigsetjmp(way_out, 1) == 0) every_few_microseconds(t_escape, 0);
    while (handled < 200) t_leaf(1);
    for (int i = 0; i < 1000; i++) t_after();
    printf("%d\n", handled);
}

TRACED void t_exec(int status) {
    execl("/bin/sh", "sh", "-c", status % 2 ? "exit 1" : "exit 2", nullptr);
    _exit(9);
}

TRACED int t_spawn(int status) {
    pid_t child = vfork();
    if (child == 0) t_exec(status);
    waitpid(child, &status, 0);
    t_after();
    return WEXITSTATUS(status);
}

TRACED int t_fork() {
    fflush(stdout);
    int status = fork();
    if (status) wait(&status);
    else status = -1;
    return status;
}

static void children() {
    for (int i = 0; i < 10; i++) printf("%d ", t_spawn(i));
    if (t_fork() < 0) _exit(t_leaf(0) - 1);
}

static const char *plugin_path;

// It ends in a tail call of dlsym, which asks who called it.
TRACED void *t_next(const char *name) { return dlsym(RTLD_NEXT, name); }

static void plugin() {
    for (int round = 0; round < 2; round++) {
        void *library = dlopen(plugin_path, RTLD_NOW);
        auto work = reinterpret_cast<int (*)(int)>(dlsym(library, "t_plugin"));
        for (int i = 0; i < 10; i++) printf("%d ", work(i));
        dlclose(library);
        printf("%d\n", dlopen(plugin_path, RTLD_NOW | RTLD_NOLOAD) == nullptr);
    }
}

TRACED void t_empty() { KEEP_FRAME(); }
TRACED int t_same(int x) { return x; }
TRACED int t_zero() {
    KEEP_FRAME();
    return 0;
}

TRACED const char *t_loop_at_entry(const char *volatile const *text) {
    while (*text) text++;
    return reinterpret_cast<const char *>(const_cast<const char *const *>(text));
}

TRACED int t_call_at_entry(int (*callee)()) { return callee() + 1; }

static void tiny() {
    const char *words[] = {"a", "b", "c", nullptr};
    int (*volatile zero)() = t_zero;
    long sum = 0;
    for (int i = 0; i < 100; i++) {
        t_empty();
        sum += t_same(i) + t_call_at_entry(zero) + (t_loop_at_entry(words) - reinterpret_cast<char *>(words));
    }
    printf("%ld\n", sum);
}

TRACED void *t_on_small_stack(void *) {
    for (int i = 0; i < 100000; i++) t_leaf(i);
    return nullptr;
}

// The second stack has room for a few hundred bytes of the tracer's, and a fence below.
static void small_stacks() {
    in_thread(t_on_small_stack, nullptr, PTHREAD_STACK_MIN);
    memset(stacks[0], 0x5a, sizeof stacks[0]);
    getcontext(&tasks[0]);
    tasks[0].uc_stack = {stacks[0] + 32768, 0, 512};
    tasks[0].uc_link = &scheduler;
    makecontext(&tasks[0], reinterpret_cast<void (*)()>(t_on_small_stack), 0);
    swapcontext(&scheduler, &tasks[0]);
    printf("%ld %d\n", sink, strspn(stacks[0], "\x5a") >= 32768);
}

TRACED long t_deep(long depth) {
    long below = depth ? t_deep(depth - 1) : 0;
    sink = below;
    return below + 1;
}

static void *deep(void *) {
    sink = 99999;
    printf("%ld\n", t_deep(sink));
    return nullptr;
}

#define AVX __attribute__((target("avx")))

TRACED AVX __m256d t_vectors(__m256d a, __m256d b, __m256d c, __m256d d, __m256d e, __m256d f, __m256d g,
                             __m256d h) {
    return a + b * c - d + e * f - g + h;
}

TRACED long double t_long_double(long double x, long double y) { return x / y; }

TRACED __complex__ long double t_complex(long double x) {
    __complex__ long double both = x / 3;
    __imag__ both = x / 7;
    return both;
}

TRACED double t_variadic(int count, ...) {
    va_list list;
    va_start(list, count);
    double sum = 0;
    while (count--) sum += va_arg(list, double) * va_arg(list, int);
    va_end(list);
    return sum;
}

TRACED __int128 t_wide(long a, long b, long c, long d, long e, long f, long g) {
    return static_cast<__int128>(a + b + c) * (d + e + f + g) << 40;
}

// There are enough calls for some to be the one that finds the buffer full.
AVX static void arguments() {
    __m256d v = {1, 2, 3, 4}, total = v;
    long double sum = 0;
    __int128 wide = 0;
    for (int i = 1; i <= 30000; i++) {
        __m256d w = v * i;
        total += t_vectors(v, w, v + 1, w + 2, v + 3, w + 4, v + 5, w + 6);
        __complex__ long double both = t_complex(i);
        sum += t_long_double(i, sum + 3) + __real__ both - __imag__ both + t_variadic(3, .5, i, 1.5, 2, 2.5, i);
        wide += t_wide(i, i + 1, i + 2, i + 3, i + 4, i + 5, i + 6);
    }
    printf("%a %a %a %a %La %lx\n", total[0], total[1], total[2], total[3], sum, static_cast<long>(wide >> 64));
}

// Hand-written code may pass anything in any register, and in the flags.
long t_keeps_all();
long every_register();
asm(R"(
.intel_syntax noprefix
.pushsection .text
.type t_keeps_all, @function
t_keeps_all:
    cmc
    nop dword ptr [rax + rax + 1]
    ret
.size t_keeps_all, . - t_keeps_all
every_register:
    .set value, 1
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    mov \register, value
    .set value, value * 4
    .endr
    movq xmm15, r11
    clc
    call t_keeps_all
    .irp register, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    adc rax, \register
    .endr
    movq rcx, xmm15
    add rax, rcx
    ret
.popsection
.att_syntax
)");

static void registers() {
    long sum = 0;
    for (int i = 0; i < 100000; i++) sum += every_register();
    printf("%ld\n", sum);
}

TRACED void *t_who_called() { return __builtin_return_address(0); }

TRACED int t_backtrace() {
    void *frames[32];
    int count = backtrace(frames, 32), own = 0;
    Dl_info here, there;
    dladdr(reinterpret_cast<void *>(t_backtrace), &here);
    while (count--) own += dladdr(frames[count], &there) && there.dli_fbase == here.dli_fbase;
    return own;
}

static void return_addresses() {
    Dl_info caller, own;
    dladdr(t_who_called(), &caller);
    dladdr(reinterpret_cast<void *>(t_who_called), &own);
    printf("%d %d ", caller.dli_fbase == own.dli_fbase, t_backtrace());
    printf("%d\n", t_next("_exit") == dlsym(RTLD_NEXT, "_exit"));
}

}  // extern "C"

namespace ns {
struct Grid {
    TRACED long step(int by) const { return t_leaf(by) + 1; }
    TRACED long step(double by) const { return t_leaf(by) + 2; }
    TRACED long stepped() const { return t_leaf(0) + 3; }
};
}  // namespace ns

int main(int, char **words) {
    plugin_path = words[2];
    const struct {
        const char *name;
        void (*run)();
    } cases[] = {
        {"exceptions", t_exceptions},
        {"longjmp", t_longjmp},
        {"tail_calls", t_tail_calls},
        {"contexts", contexts},
        {"cancellation", cancellation},
        {"signals", signals},
        {"escapes", t_escapes},
        {"children", children},
        {"plugin", plugin},
        {"tiny", tiny},
        {"small_stacks", small_stacks},
        {"deep", [] { in_thread(deep, nullptr, 64 << 20); }},
        {"arguments", arguments},
        {"registers", registers},
        {"return_addresses", return_addresses},
        {"names", [] { printf("%ld\n", ns::Grid().step(1) + ns::Grid().step(2.) + ns::Grid().stepped()); }},
    };
    for (auto &each : cases) {
        if (strcmp(each.name, words[1]) == 0) return each.run(), 0;
    }
    return 2;
}
