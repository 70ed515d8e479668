// The floor for a CUPTI tracer: kernels, copies and fills, the runtime calls that launch, copy, allocate or
// wait, and a flush every 100 ms. It counts the records and keeps nothing.
#include <cupti.h>
#include <x86intrin.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <thread>

static std::atomic<long> records;

static void CUPTIAPI lend(uint8_t **buffer, size_t *size, size_t *max_records) {
  *size = 8 << 20;
  *buffer = static_cast<uint8_t *>(aligned_alloc(64, *size));
  *max_records = 0;
}

static void CUPTIAPI count(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used) {
  CUpti_Activity *record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) records++;
  free(buffer);
}

extern "C" int InitializeInjection() {
  cuptiActivityRegisterTimestampCallback([]() -> uint64_t { return __rdtsc(); });
  cuptiActivityRegisterCallbacks(lend, count);
  for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET})
    cuptiActivityEnable(kind);
  for (uint32_t id = 1; id < CUPTI_RUNTIME_TRACE_CBID_SIZE; id++) {
    const char *name;
    if (cuptiGetCallbackName(CUPTI_CB_DOMAIN_RUNTIME_API, id, &name) != CUPTI_SUCCESS) continue;
    for (auto word : {"Launch", "Memcpy", "Memset", "Synchronize", "Malloc", "Free"})
      if (strstr(name, word)) cuptiActivityEnableRuntimeApi(id, 1);
  }
  std::thread([] {
    for (;;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      cuptiActivityFlushAll(0);
    }
  }).detach();
  atexit([] {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    printf("{\"records\": %ld}\n", records.load());
  });
  return 1;
}
