/* A timer's handler marks regions, and keeps interrupting code that does the same. Prints how often it ran. */
#include <lanescope.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

static volatile sig_atomic_t handled;

static void handle(int signal) {
    LANESCOPE_SCOPE("handler");
    handled += signal == SIGALRM;
}

int main(void) {
    lanescope_mark("start");
    signal(SIGALRM, handle);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
    for (int i = 0; i < 1000000; i++) lanescope_end(lanescope_begin("loop"));
    signal(SIGALRM, SIG_IGN);
    printf("%d\n", handled);
    return 0;
}
