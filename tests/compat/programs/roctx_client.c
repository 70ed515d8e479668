/* Uses the ROCTx functions that both of AMD's libraries have, and prints what they return. */
#include <pthread.h>
#include <roctracer/roctx.h>
#include <stdio.h>

static void *on_another_thread(void *range) {
    printf("%d ", roctxRangePush("worker"));
    roctxRangeStop(*(roctx_range_id_t *)range);
    printf("%d ", roctxRangePop());
    return NULL;
}

int main(void) {
    pthread_t thread;
    printf("%d ", roctxRangePush("outer"));
    printf("%d ", roctxRangePush("inner"));
    roctxMark("mark");
    roctx_range_id_t first = roctxRangeStart("first"), second = roctxRangeStart("second");
    printf("%d %d ", (int)first, (int)second);
    pthread_create(&thread, NULL, on_another_thread, &first);
    pthread_join(thread, NULL);
    for (int i = 0; i < 3; i++) printf("%d ", roctxRangePop());
    roctxRangeStop(second);
    printf("%u.%u\n", roctx_version_major(), roctx_version_minor());
}
