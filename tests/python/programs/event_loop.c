/* Requests that overlap on one thread. The first outlasts all the others. */
#include <lanescope.h>
#include <unistd.h>

int main(void) {
    lanescope_region requests[4];
    for (int each = 0; each < 4; each++) requests[each] = lanescope_begin("request"), usleep(1000);
    for (int each = 1; each <= 4; each++) lanescope_end(requests[each % 4]), usleep(1000);
}
