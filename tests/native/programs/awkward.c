/* Programs that are hard to patch safely. usage: awkward CASE [LIBRARY...] */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRACED __attribute__((noinline, noipa))

#ifdef HUGE
char huge[3UL << 30];
#endif

static atomic_int is_done;
static char **libraries;

TRACED int t_first(int x) { return x * x + 1; }

TRACED static void *who_called(void) { return __builtin_return_address(0); }

TRACED void *t_forwards(void) { return who_called(); }

__attribute__((naked)) void t_spins(__attribute__((unused)) int rounds) { __asm__("1: dec %edi; nop; nop; nop; jnz 1b; ret"); }

static int count(struct dl_phdr_info *object, size_t size, void *total) { return (void)object, (void)size, !++*(int *)total; }

static void *load_and_unload(void *unused) {
    for (int round = 0; round < 30; round++) dlclose(dlopen(libraries[0], RTLD_NOW));
    is_done = 1;
    return unused;
}

/* The loader's own hold on its lock is so short that it catches a child only now and then. */
static int children_mostly_work(void) {
    int children = 0, stuck = 0, status;
    pthread_t loader;
    pthread_create(&loader, NULL, load_and_unload, NULL);
    for (; !is_done && stuck < 4; children++) {
        int objects = 0;
        if (fork() == 0) alarm(1), _exit(dl_iterate_phdr(count, &objects));
        wait(&status);
        stuck += status != 0;
    }
    pthread_join(loader, NULL);
    return children > 0 && stuck < 4;
}

/* What a debugger does at a breakpoint that is not reached. */
static int load_under_a_breakpoint(void) {
    volatile unsigned char *entry = (unsigned char *)t_first, before = *entry;
    mprotect((void *)((size_t)entry & -4096), 8192, PROT_READ | PROT_WRITE | PROT_EXEC);
    *entry = 0xcc;
    dlclose(dlopen(libraries[0], RTLD_NOW));
    dlopen(libraries[0], RTLD_NOW);
    *entry = before;
    return t_first(2);
}

static int call_plugin(void *library) { return ((int (*)(int))dlsym(library, "t_plugin"))(2); }

int main(int argc, char **argv) {
    Dl_info caller, own;
    const char *name = argc > 1 ? argv[1] : "";
    int result;
    libraries = argv + 2;
    if (!strcmp(name, "forks")) {
        result = children_mostly_work();
    } else if (!strcmp(name, "breakpoint")) {
        result = load_under_a_breakpoint();
    } else if (!strcmp(name, "forwards")) {
        result = dladdr(t_forwards(), &caller) && dladdr(main, &own) && caller.dli_fbase == own.dli_fbase;
    } else if (!strcmp(name, "namespace")) {
        result = call_plugin(dlmopen(LM_ID_NEWLM, libraries[0], RTLD_NOW));
    } else if (!strcmp(name, "two_loads")) {
        void *first = dlopen(libraries[0], RTLD_NOW);
        result = call_plugin(dlopen(libraries[1], RTLD_NOW)) + call_plugin(first);
    } else {
        result = t_first(2);
    }
    printf("%d\n", result);
}
