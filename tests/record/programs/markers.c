/* Everything in lanescope.h. This is C and C++ alike. */
#include <lanescope.h>
#include <pthread.h>
#include <stdio.h>

static lanescope_region handed_over;

static void *end_it(void *unused) {
    lanescope_end(handed_over);
    return unused;
}

int main(void) {
    pthread_t thread;
    {
        LANESCOPE_SCOPE("outer");
        LANESCOPE_SCOPE("inner");
        lanescope_mark("moment");
        lanescope_counter("queue", 2.5, "MB");
        lanescope_pause();
        lanescope_end(lanescope_begin("hidden"));
        lanescope_counter("queue", 99, "MB");
        lanescope_resume();
    }
    handed_over = lanescope_begin("handed over");
    pthread_create(&thread, NULL, end_it, NULL);
    pthread_join(thread, NULL);
    lanescope_begin("never ended");
    printf("%d\n", lanescope_is_recording());
    /* The agent's thread must not keep the process alive, nor lose what is still in stdout's buffer. */
    pthread_exit(NULL);
}
