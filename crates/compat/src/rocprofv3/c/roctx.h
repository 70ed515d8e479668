/* ROCTx, as lanescope provides it in place of AMD's library. MIT licence. */
#ifndef LANESCOPE_ROCTX_H
#define LANESCOPE_ROCTX_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef uint64_t roctx_range_id_t;
typedef uint64_t roctx_thread_id_t;
struct hsa_agent_s;
struct ihipStream_t;

#define roctxMark(message) roctxMarkA(message)
#define roctxRangePush(message) roctxRangePushA(message)
#define roctxRangeStart(message) roctxRangeStartA(message)

void roctxMarkA(const char *message);

/* Ranges that nest on their thread. Both return the range's level, from 0; a pop with none open returns -1. */
int roctxRangePushA(const char *message);
int roctxRangePop(void);

/* Ranges that any thread may stop, in any order. Ids count from 1. */
roctx_range_id_t roctxRangeStartA(const char *message);
void roctxRangeStop(roctx_range_id_t id);

/* Each of the rest returns 0. A pause holds for the whole process, whatever the thread. */
int roctxProfilerPause(roctx_thread_id_t thread);
int roctxProfilerResume(roctx_thread_id_t thread);
int roctxGetThreadId(roctx_thread_id_t *thread);
int roctxNameOsThread(const char *name);
int roctxNameHsaAgent(const char *name, const struct hsa_agent_s *agent);
int roctxNameHipDevice(const char *name, int device);
int roctxNameHipStream(const char *name, const struct ihipStream_t *stream);

uint32_t roctx_version_major(void);
uint32_t roctx_version_minor(void);

#ifdef __cplusplus
}
#endif

#endif
