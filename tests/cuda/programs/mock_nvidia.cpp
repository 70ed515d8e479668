// Stands in for CUPTI's profiler (beside replay_cupti.c), the CUDA driver and NVML, with two GPUs that behave as
// an H200 was seen to. It is built against NVIDIA's headers, and aborts on any misuse, so it checks our layouts too.
// MOCK_NVIDIA names one trouble to have.
#include <cupti_pmsampling.h>
#include <cupti_profiler_host.h>
#include <cupti_range_profiler.h>
#include <cupti_target.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "mock: not %s\n", #condition), abort()))
#define OFFER(function, type) \
    static CUptiResult do_##function(type##_Params &p); \
    CUptiResult function(type##_Params *p) { \
        REQUIRE(p->structSize == size_of(p, type##_Params_STRUCT_SIZE) && !p->pPriv); \
        std::lock_guard guard(mutex); \
        return do_##function(*p); \
    } \
    static CUptiResult do_##function([[maybe_unused]] type##_Params &p)

extern "C" {
uint64_t replay_clock();
void replay_name(uint32_t domain, uint32_t id, const char *name);
void replay_notify(uint32_t domain, uint32_t id, const void *data);
void replay_record(const void *record, size_t size);
}

namespace {
using namespace std::chrono;
constexpr auto OK = CUPTI_SUCCESS;
constexpr int COUNTERS_A_PASS = 10;

struct Kernel {
    uint32_t device;
    uint64_t start, end;
    double bytes, dram_percent, tensor_percent;
};
struct Counter {
    const char *unit;
    int cost;
    bool is_sampled = true;
};
struct Image {
    size_t count;
    Kernel rows[];
};

std::mutex mutex;
// Never destroyed: the agent's last look comes at exit.
auto &kernels = *new std::vector<Kernel>;
const auto &COUNTERS = *new std::map<std::string, Counter>{
    {"dram__bytes_read", {"byte", 1}},          {"dram__bytes_write", {"byte", 1}},
    {"dram__throughput", {"percent", 1}},       {"sm__cycles_active", {"cycle", 1}},
    {"sm__inst_executed", {"instruction", 1}},  {"sm__warps_active", {"warp", 4}},
    {"sm__warps_active_realtime", {"warp", 1}}, {"sm__pipe_tensor_cycles_active", {"cycle", 1}},
    {"gpu__time_duration", {"nanosecond", 0}},  {"sm__throughput", {"percent", 25}},
    {"lts__t_sectors", {"sector", 6}},          {"sm__sass_inst_executed", {"instruction", 1, false}}};
const char *SUFFIXES[] = {".sum", ".sum.per_second", ".avg.pct_of_peak_sustained_elapsed"};

size_t size_of(const void *, size_t size) { return size; }
// Later versions add a field, and still take the size without it.
size_t size_of(const CUpti_PmSampling_SetConfig_Params *p, size_t) { return (char *)(&p->triggerMode + 1) - (char *)p; }

bool has(const char *trouble) { return getenv("MOCK_NVIDIA") == nullptr ? false : !strcmp(getenv("MOCK_NVIDIA"), trouble); }

double ticks_per_ns() {
    static double rate = [] {
        // A thread that loses its core between the two clocks would spoil the rate, so it reads them again.
        auto read = [] {
            for (;;) {
                auto before = steady_clock::now();
                auto pair = std::pair(replay_clock(), steady_clock::now());
                if (pair.second - before < 20us) return pair;
            }
        };
        auto first = read();
        std::this_thread::sleep_for(100ms);
        auto last = read();
        return (last.first - first.first) / double(nanoseconds(last.second - first.second).count());
    }();
    return rate;
}

CUptiResult access() {
    if (has("forbidden")) return CUPTI_ERROR_INSUFFICIENT_PRIVILEGES;
    return has("busy") ? CUPTI_ERROR_HARDWARE_BUSY : has("mig") ? CUPTI_ERROR_MIG_DEVICE_NOT_SUPPORTED : OK;
}

double value_of(const std::string &name, const Kernel &row) {
    if (name == "gpu__time_duration.sum") return (row.end - row.start) / ticks_per_ns();
    if (name.starts_with("dram__bytes")) return row.bytes;
    if (name.starts_with("dram__throughput")) return row.dram_percent;
    return name.starts_with("sm__pipe_tensor") ? row.tensor_percent : (row.dram_percent + row.tensor_percent) / 2;
}
}  // namespace

struct CUpti_Profiler_Host_Object {
    bool is_for_sampling;
    int cost = 0;
    std::vector<const char *> bases = {};

    const Counter *find(const std::string &name) const {
        size_t dot = std::min(name.find('.'), name.size());
        auto found = COUNTERS.find(name.substr(0, dot));
        bool has_suffix = dot == name.size() || std::ranges::count(SUFFIXES, name.substr(dot));
        return found != COUNTERS.end() && has_suffix && (found->second.is_sampled || !is_for_sampling) ? &found->second : nullptr;
    }
};

struct CUpti_PmSampling_Object {
    uint32_t device;
    uint64_t period = 0, next = 0, stopped = 0;
    bool is_first = true, has_overflowed = false;
};

struct CUpti_RangeProfiler_Object {
    Image *image = nullptr;
    bool is_on = false;
    std::vector<Kernel> seen = {};
};
static CUpti_RangeProfiler_Object *profilers[2];
static int captures;

OFFER(cuptiProfilerInitialize, CUpti_Profiler_Initialize) { return OK; }
OFFER(cuptiDeviceGetChipName, CUpti_Device_GetChipName) { return p.pChipName = has("a100") ? "GA100" : "GH100", OK; }

OFFER(cuptiProfilerHostInitialize, CUpti_Profiler_Host_Initialize) {
    REQUIRE(p.pChipName[0] == 'G');
    return p.pHostObject = new CUpti_Profiler_Host_Object{p.profilerType == CUPTI_PROFILER_TYPE_PM_SAMPLING}, OK;
}
OFFER(cuptiProfilerHostDeinitialize, CUpti_Profiler_Host_Deinitialize) { return delete p.pHostObject, OK; }
OFFER(cuptiProfilerHostGetBaseMetrics, CUpti_Profiler_Host_GetBaseMetrics) {
    auto &bases = p.pHostObject->bases;
    bases.clear();
    for (auto &[name, counter] : COUNTERS)
        if (p.pHostObject->find(name) && p.metricType == (name.ends_with("throughput") ? CUPTI_METRIC_TYPE_THROUGHPUT : CUPTI_METRIC_TYPE_COUNTER))
            bases.push_back(name.c_str());
    return p.ppMetricNames = bases.data(), p.numMetrics = bases.size(), OK;
}
OFFER(cuptiProfilerHostGetSubMetrics, CUpti_Profiler_Host_GetSubMetrics) {
    REQUIRE(p.pHostObject->find(p.pMetricName));
    return p.ppSubMetrics = SUFFIXES, p.numOfSubmetrics = std::size(SUFFIXES), OK;
}
OFFER(cuptiProfilerHostGetMetricProperties, CUpti_Profiler_Host_GetMetricProperties) {
    const Counter *counter = p.pHostObject->find(p.pMetricName);
    if (!counter) return CUPTI_ERROR_INVALID_METRIC_NAME;
    p.pDescription = "what it counts", p.pDimUnit = strstr(p.pMetricName, "pct") ? "percent" : counter->unit;
    return p.metricType = strstr(p.pMetricName, "throughput") ? CUPTI_METRIC_TYPE_THROUGHPUT : CUPTI_METRIC_TYPE_COUNTER, OK;
}
OFFER(cuptiProfilerHostConfigAddMetrics, CUpti_Profiler_Host_ConfigAddMetrics) {
    for (size_t index = 0; index < p.numMetrics; index++) p.pHostObject->cost += p.pHostObject->find(p.ppMetricNames[index])->cost;
    return OK;
}
OFFER(cuptiProfilerHostGetConfigImageSize, CUpti_Profiler_Host_GetConfigImageSize) { return p.configImageSize = 1, OK; }
OFFER(cuptiProfilerHostGetConfigImage, CUpti_Profiler_Host_GetConfigImage) {
    return *p.pConfigImage = 1 + (p.pHostObject->cost - 1) / COUNTERS_A_PASS, OK;
}
OFFER(cuptiProfilerHostGetNumOfPasses, CUpti_Profiler_Host_GetNumOfPasses) { return p.numOfPasses = *p.pConfigImage, OK; }
OFFER(cuptiProfilerHostEvaluateToGpuValues, CUpti_Profiler_Host_EvaluateToGpuValues) {
    auto *image = (const Image *)p.pCounterDataImage;
    REQUIRE(p.rangeIndex < image->count);
    for (size_t index = 0; index < p.numMetrics; index++) p.pMetricValues[index] = value_of(p.ppMetricNames[index], image->rows[p.rangeIndex]);
    return OK;
}

OFFER(cuptiPmSamplingGetCounterAvailability, CUpti_PmSampling_GetCounterAvailability) {
    return p.counterAvailabilityImageSize = 8, p.pCounterAvailabilityImage ? access() : OK;
}
OFFER(cuptiPmSamplingEnable, CUpti_PmSampling_Enable) { return p.pPmSamplingObject = new CUpti_PmSampling_Object{uint32_t(p.deviceIndex)}, OK; }
OFFER(cuptiPmSamplingDisable, CUpti_PmSampling_Disable) { return delete p.pPmSamplingObject, puts("sampler closed"), fflush(stdout), OK; }
OFFER(cuptiPmSamplingSetConfig, CUpti_PmSampling_SetConfig) {
    bool counts_cycles = p.triggerMode == CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL;
    REQUIRE(p.configSize == 1 && *p.pConfig == 1 && p.hardwareBufferSize >= 1 << 20 && counts_cycles == has("a100"));
    return p.pPmSamplingObject->period = p.samplingInterval * ticks_per_ns() / (counts_cycles ? 1.41 : 1), access();
}
OFFER(cuptiPmSamplingStart, CUpti_PmSampling_Start) { return p.pPmSamplingObject->next = replay_clock(), OK; }
OFFER(cuptiPmSamplingStop, CUpti_PmSampling_Stop) { return p.pPmSamplingObject->stopped = replay_clock(), OK; }
OFFER(cuptiPmSamplingGetCounterDataSize, CUpti_PmSampling_GetCounterDataSize) {
    return p.counterDataSize = sizeof(Image) + sizeof(Kernel) * (has("full_image") ? 20 : p.maxSamples), OK;
}
OFFER(cuptiPmSamplingCounterDataImageInitialize, CUpti_PmSampling_CounterDataImage_Initialize) {
    return memset(p.pCounterData, 0, p.counterDataSize), OK;
}
OFFER(cuptiPmSamplingDecodeData, CUpti_PmSampling_DecodeData) {
    static int decodes;
    auto &sampler = *p.pPmSamplingObject;
    auto *image = (Image *)p.pCounterDataImage;
    sampler.has_overflowed |= ++decodes == 3 && has("overflow");
    if (sampler.has_overflowed) return p.overflow = 1, CUPTI_ERROR_OUT_OF_MEMORY;
    if (decodes == 3 && has("dying")) return CUPTI_ERROR_UNKNOWN;
    for (uint64_t until = sampler.stopped ?: replay_clock(); sampler.next + sampler.period <= until; sampler.next += sampler.period) {
        Kernel row{sampler.device, sampler.next, sampler.next + sampler.period, 0, 0, 0};
        for (const Kernel &kernel : kernels) {
            double shared = std::max<int64_t>(0, std::min(row.end, kernel.end) - std::max(row.start, kernel.start)) * (kernel.device == row.device);
            row.bytes += kernel.bytes * shared / (kernel.end - kernel.start);
            row.dram_percent += kernel.dram_percent * shared / sampler.period;
            row.tensor_percent += kernel.tensor_percent * shared / sampler.period;
        }
        if (std::exchange(sampler.is_first, false)) row.start = 0;
        if ((uint8_t *)(image->rows + image->count) < p.pCounterDataImage + p.counterDataImageSize) image->rows[image->count++] = row;
        else p.decodeStopReason = CUPTI_PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL;
    }
    return OK;
}
OFFER(cuptiPmSamplingGetCounterDataInfo, CUpti_PmSampling_GetCounterDataInfo) {
    return p.numCompletedSamples = ((const Image *)p.pCounterDataImage)->count, OK;
}
OFFER(cuptiPmSamplingCounterDataGetSampleInfo, CUpti_PmSampling_CounterData_GetSampleInfo) {
    const Kernel &row = ((const Image *)p.pCounterDataImage)->rows[p.sampleIndex];
    return p.startTimestamp = row.start, p.endTimestamp = row.end, OK;
}

// A context is the address of its device's profiler.
OFFER(cuptiRangeProfilerEnable, CUpti_RangeProfiler_Enable) {
    auto &profiler = *(CUpti_RangeProfiler_Object **)p.ctx;
    REQUIRE(!profiler);
    return p.pRangeProfilerObject = profiler = new CUpti_RangeProfiler_Object, OK;
}
OFFER(cuptiRangeProfilerDisable, CUpti_RangeProfiler_Disable) {
    return *std::ranges::find(profilers, p.pRangeProfilerObject) = nullptr, delete p.pRangeProfilerObject, OK;
}
OFFER(cuptiRangeProfilerGetCounterDataSize, CUpti_RangeProfiler_GetCounterDataSize) {
    REQUIRE(p.maxNumRangeTreeNodes >= p.maxNumOfRanges);
    return p.counterDataSize = sizeof(Image) + sizeof(Kernel) * p.maxNumOfRanges, OK;
}
OFFER(cuptiRangeProfilerCounterDataImageInitialize, CUpti_RangeProfiler_CounterDataImage_Initialize) {
    return memset(p.pCounterData, 0, p.counterDataSize), OK;
}
OFFER(cuptiRangeProfilerSetConfig, CUpti_RangeProfiler_SetConfig) {
    REQUIRE(p.range == CUPTI_AutoRange && p.replayMode == CUPTI_KernelReplay && p.configSize == 1 && p.passIndex == 0);
    REQUIRE(p.numNestingLevels == 1 && p.minNestingLevel == 1 && p.targetNestingLevel == 1);
    return p.pRangeProfilerObject->image = (Image *)p.pCounterDataImage, OK;
}
OFFER(cuptiRangeProfilerStart, CUpti_RangeProfiler_Start) {
    REQUIRE(captures == 0 && !p.pRangeProfilerObject->is_on);
    return p.pRangeProfilerObject->is_on = access() == OK, access();
}
OFFER(cuptiRangeProfilerStop, CUpti_RangeProfiler_Stop) { return p.pRangeProfilerObject->is_on = false, p.isAllPassSubmitted = 1, OK; }
OFFER(cuptiRangeProfilerDecodeData, CUpti_RangeProfiler_DecodeData) {
    auto &[image, is_on, seen] = *p.pRangeProfilerObject;
    REQUIRE(seen.size() <= 1 && image->count == 0);
    for (const Kernel &kernel : std::exchange(seen, {})) image->rows[image->count++] = kernel;
    return p.numOfRangeDropped = has("dropped"), OK;
}
OFFER(cuptiRangeProfilerGetCounterDataInfo, CUpti_RangeProfiler_GetCounterDataInfo) {
    return p.numTotalRanges = ((const Image *)p.pCounterDataImage)->count, OK;
}

namespace {
enum { LAUNCH = 307, BEGIN_CAPTURE = 539, END_CAPTURE = 497, GRAPH_LAUNCH = 514 };

uint32_t last_id;

void call(uint32_t id, uint32_t device, const char *symbol, auto work, uintptr_t stream = 7) {
    uint64_t memo;
    // cuLaunchKernel's stream follows the function and seven sizes. The other calls begin with theirs.
    uintptr_t parameters[8] = {};
    parameters[id == LAUNCH ? 5 : 0] = stream;
    int result = 0;
    struct {
        int site;
        const void *name, *parameters, *result, *symbol, *context;
        uint32_t context_id;
        uint64_t *memo;
        uint32_t correlation;
    } data = {0, nullptr, parameters, &result, symbol, profilers + device, 1, &memo, __atomic_add_fetch(&last_id, 1, __ATOMIC_SEQ_CST)};
    replay_notify(1, id, &data);
    work(data.correlation);
    data.site = 1;
    replay_notify(1, id, &data);
}

void run(Kernel kernel, uint32_t correlation, const char *symbol, uint64_t ns) {
    double rate = ticks_per_ns();
    {
        std::lock_guard guard(mutex);
        kernel.start = replay_clock(), kernel.end = kernel.start + ns * rate;
        kernels.push_back(kernel);
        bool is_counted = profilers[kernel.device] && profilers[kernel.device]->is_on;
        if (is_counted) profilers[kernel.device]->seen.push_back(kernel);
        uint64_t record[20] = {10, 0, is_counted ? 0 : kernel.start, is_counted ? 0 : kernel.end, 0, kernel.device};
        record[11] = uint64_t{correlation} << 32, record[13] = (uintptr_t)strdup(symbol);
        replay_record(record, sizeof record);
    }
    std::this_thread::sleep_for(nanoseconds(ns));
}
}  // namespace

extern "C" {
void mock_start() {
    replay_name(1, LAUNCH, "cuLaunchKernel"), replay_name(1, GRAPH_LAUNCH, "cuGraphLaunch");
    replay_name(1, BEGIN_CAPTURE, "cuStreamBeginCapture_v2"), replay_name(1, END_CAPTURE, "cuStreamEndCapture");
}
void mock_context(uint32_t device, bool is_made) {
    void *resource[3] = {profilers + device};
    replay_notify(3, is_made ? 1 : 2, resource);
    REQUIRE(is_made || !profilers[device]);
}
void mock_launch(uint32_t device, const char *symbol, int us, int megabytes, int dram, int tensor) {
    call(LAUNCH, device, symbol, [&](uint32_t id) { run({device, 0, 0, megabytes * 1e6, double(dram), double(tensor)}, id, symbol, us * 1000ull); });
}
void mock_launch_into(uint32_t device, uintptr_t stream, const char *symbol, int us) {
    call(LAUNCH, device, symbol, [&](uint32_t id) { run({device, 0, 0, 0, 0, 0}, id, symbol, us * 1000ull); }, stream);
}
void mock_capture(bool begins) {
    call(begins ? BEGIN_CAPTURE : END_CAPTURE, 0, nullptr, [&](uint32_t) { captures += begins ? 1 : -1; });
}
void mock_launch_graph() {
    call(GRAPH_LAUNCH, 0, nullptr, [](uint32_t id) {
        REQUIRE(!profilers[0] || !profilers[0]->is_on);
        run({}, id, "in_graph", 1000);
    });
}

int cuptiGetDeviceId(CUpti_RangeProfiler_Object **context, uint32_t *device) { return *device = context - profilers, 0; }

int cuInit(unsigned) { return has("no_device") ? 100 : has("broken_driver") ? 803 : 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 2, 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int) { return *bytes = size_t{80} << 30, 0; }
int cuDeviceGetName(char *name, int room, int) { return snprintf(name, room, "Mock GPU"), 0; }
int cuDeviceGetPCIBusId(char *id, int room, int device) { return snprintf(id, room, "%d:00.0", 4 - device), 0; }

// A device's handle is its bus, and it draws 100 W for each. None has a thermometer, or the newer query for power.
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, size_t *device) { return *device = atoi(id), has("no_nvml") ? 9 : 0; }
int nvmlDeviceGetFieldValues() { return 3; }
int nvmlDeviceGetTemperature() { return 3; }
int nvmlDeviceGetPowerUsage(size_t device, unsigned *milliwatts) { return *milliwatts = device * 100000, 0; }
int nvmlDeviceGetClockInfo(size_t, int clock, unsigned *mhz) { return *mhz = clock * 1000, 0; }
int nvmlDeviceGetUtilizationRates(size_t, unsigned *shares) { return shares[0] = 90, shares[1] = 40, 0; }
int nvmlDeviceGetMemoryInfo_v2(size_t, uint64_t *memory) { return memory[4] = 1 << 30, uint32_t(memory[0]) != 0x2000028; }
}
