// Writes what CUPTI tells a client, untouched, as JSON lines to $CAPTURE: the callbacks of every call and
// graph node, and each activity record with its string. The tests replay these where there is no GPU.
#include <cupti.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <vector>

static FILE *out;

static void CUPTIAPI on_callback(void *, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
  if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
    auto *graph = static_cast<CUpti_GraphData *>(static_cast<const CUpti_ResourceData *>(data)->resourceDescriptor);
    uint64_t node = 0, original = 0;
    cuptiGetGraphNodeId(graph->node, &node);
    if (id == CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED) cuptiGetGraphNodeId(graph->originalNode, &original);
    fprintf(out, "{\"node\": %lu, \"id\": %u, \"original\": %lu}\n", node, id, original);
    return;
  }
  auto *call = static_cast<const CUpti_CallbackData *>(data);
  const char *name = "";
  cuptiGetCallbackName(domain, id, &name);
  int result = call->callbackSite == CUPTI_API_EXIT ? *static_cast<int *>(call->functionReturnValue) : 0;
  fprintf(out, "{\"call\": \"%s\", \"domain\": %d, \"id\": %u, \"site\": %d, \"correlation\": %u, \"result\": %d}\n",
          name, domain, id, call->callbackSite, call->correlationId, result);
}

static void CUPTIAPI lend(uint8_t **buffer, size_t *size, size_t *max_records) {
  *size = 1 << 20;
  *buffer = static_cast<uint8_t *>(calloc(1, *size));
  *max_records = 0;
}

static void CUPTIAPI on_buffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used) {
  std::vector<uint8_t *> starts;
  for (CUpti_Activity *record = nullptr; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;)
    starts.push_back(reinterpret_cast<uint8_t *>(record));
  starts.push_back(buffer + used);
  for (size_t i = 0; i + 1 < starts.size(); i++) {
    auto kind = reinterpret_cast<CUpti_Activity *>(starts[i])->kind;
    size_t text_at = kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL ? offsetof(CUpti_ActivityKernel9, name)
                     : kind == CUPTI_ACTIVITY_KIND_DEVICE          ? offsetof(CUpti_ActivityDevice4, name)
                                                                   : 0;
    fprintf(out, "{\"record\": \"");
    for (uint8_t *byte = starts[i]; byte < starts[i + 1]; byte++) fprintf(out, "%02x", *byte);
    const char *text = text_at ? *reinterpret_cast<const char **>(starts[i] + text_at) : "";
    fprintf(out, "\", \"text_at\": %zu, \"text\": \"%s\"}\n", text_at, text);
  }
  free(buffer);
}

extern "C" int InitializeInjection() {
  out = fopen(getenv("CAPTURE"), "w");
  CUpti_SubscriberHandle subscriber;
  if (!out || cuptiSubscribe(&subscriber, on_callback, nullptr) != CUPTI_SUCCESS) abort();
  cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API);
  cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API);
  for (auto id : {CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED})
    cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, id);
  cuptiActivityRegisterCallbacks(lend, on_buffer);
  for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
                    CUPTI_ACTIVITY_KIND_DEVICE})
    cuptiActivityEnable(kind);
  atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
