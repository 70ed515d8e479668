/* ROCTx with no recording. Under one, the agent takes these functions' place, as it does in AMD's libraries.
 * This is C because the older library's symbols carry a version, which rustc cannot give them. */
#define _GNU_SOURCE
#include "roctx.h"

#include <sys/syscall.h>
#include <unistd.h>

static __thread int depth;
static roctx_range_id_t last_range;

void roctxMarkA(const char *message) {}
int roctxRangePushA(const char *message) { return depth++; }
int roctxRangePop(void) { return depth > 0 ? --depth : -1; }
roctx_range_id_t roctxRangeStartA(const char *message) { return __atomic_add_fetch(&last_range, 1, __ATOMIC_RELAXED); }
void roctxRangeStop(roctx_range_id_t id) {}
int roctxProfilerPause(roctx_thread_id_t thread) { return 0; }
int roctxProfilerResume(roctx_thread_id_t thread) { return 0; }
int roctxNameOsThread(const char *name) { return 0; }
int roctxNameHsaAgent(const char *name, const struct hsa_agent_s *agent) { return 0; }
int roctxNameHipDevice(const char *name, int device) { return 0; }
int roctxNameHipStream(const char *name, const struct ihipStream_t *stream) { return 0; }
uint32_t roctx_version_major(void) { return 4; }
uint32_t roctx_version_minor(void) { return 1; }

int roctxGetThreadId(roctx_thread_id_t *thread) {
    if (thread) *thread = (roctx_thread_id_t)syscall(SYS_gettid);
    return 0;
}

/* AMD's older tracer looks this up. It is never called back. */
void roctxRegisterTracerCallback(int (*callback)(int domain, uint32_t operation, void *data)) {}
