/* More regions that another thread ends than a reader keeps the times of. */
#include <lanescope.h>
#include <pthread.h>

enum { BATCH = 10000 };
static lanescope_region regions[BATCH];

static void *end_all(void *unused) {
    for (int each = BATCH; each-- > 0;) lanescope_end(regions[each]);
    return unused;
}

int main(void) {
    for (int batch = 0; batch < 26; batch++) {
        pthread_t thread;
        for (int each = 0; each < BATCH; each++) regions[each] = lanescope_begin("item");
        pthread_create(&thread, NULL, end_all, NULL);
        pthread_join(thread, NULL);
    }
}
