/* Starts a program from a signal handler on a stack of 16 KiB, with its environment cleared. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STACK = 16 << 10, GUARD = 64 << 10 };

static void handle(int signal) {
    execlp("echo", "echo", "handled", (char *)NULL);
    _exit(signal);
}

int main(void) {
    char *memory = mmap(NULL, GUARD + STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory + GUARD, STACK, PROT_READ | PROT_WRITE);
    sigaltstack(&(stack_t){.ss_sp = memory + GUARD, .ss_size = STACK}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK}, NULL);
    clearenv();
    return raise(SIGUSR1);
}
