/* Ranges under more names than the agent gives sites to, among other markers, across a fork and into a kill. */
#include <lanescope.h>
#include <roctracer/roctx.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    char name[16];
    roctxRangePush("outer");
    lanescope_region region = lanescope_begin("region");
    roctxRangePush("outer");
    lanescope_end(region);
    for (int step = 0; step < 5000; step++) {
        snprintf(name, sizeof name, "step %d", step);
        roctxRangePush(name);
        roctxRangePush("inner");
        roctxRangePop();
        roctxRangePop();
    }
    if (!fork()) {
        roctxRangePush("inner");
        return roctxRangePop() == 2 && roctxRangePop() == 1 ? 0 : 1;
    }
    wait(NULL);
    raise(SIGKILL);
}
