/* With -DLIBRARY, a library whose exit handler runs after the agent's, since it was registered first.
 * Without, a program that links it. */
#include <lanescope.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef LIBRARY
static void after_agent(int status, void *unused) {
    (void)status, (void)unused;
    lanescope_resume();
    lanescope_mark("after");
    /* This is long enough for the saver to save the mark, if there were one. */
    usleep(600000);
    puts("handled");
}

/* The priority puts this before the constructor of lanescope.h, which begins the session. */
__attribute__((constructor(101))) static void register_handler(void) { on_exit(after_agent, NULL); }

void mark_before(void) { lanescope_mark("before"); }
#else
void mark_before(void);

int main(void) { mark_before(); }
#endif
