/* More distinct names than any table keeps, inside a region that stays open. */
#include <lanescope.h>
#include <stdio.h>

int main(void) {
    LANESCOPE_SCOPE("all steps");
    for (int step = 0; step < 400000; step++) {
        char name[32];
        snprintf(name, sizeof name, "step %d", step);
        lanescope_end(lanescope_begin(name));
    }
    return 0;
}
