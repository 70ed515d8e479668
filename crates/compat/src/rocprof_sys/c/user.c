/* librocprof-sys-user.so. Its table of callbacks is empty unless the agent is in the process. */
#include "user.h"

#include <stdio.h>

#include "lanescope.h"

__attribute__((weak)) void lanescope_push_named(const char *domain, const char *name);
__attribute__((weak)) void lanescope_pop_named(const char *name);
__attribute__((weak)) void lanescope_mark_named(const char *domain, const char *name);
__attribute__((weak)) void lanescope_pause_thread(void);
__attribute__((weak)) void lanescope_resume_thread(void);

#define MARKER_DOMAIN "rocprofsys"

#define EACH_CALLBACK(X) \
    X(start_trace) X(stop_trace) X(start_thread_trace) X(stop_thread_trace) X(push_region) X(pop_region) \
    X(progress) X(push_annotated_region) X(pop_annotated_region) X(annotated_progress)

static rocprofsys_user_callbacks_t callbacks;

/* The annotations become arguments of the innermost open region. */
static void annotate(const rocprofsys_annotation_t *annotations, size_t count) {
    for (size_t index = 0; annotations && index < count; index++) {
        const char *name = annotations[index].name;
        const void *value = annotations[index].value;
        char address[24];
        switch (name && value ? annotations[index].type : ROCPROFSYS_VALUE_NONE) {
        case ROCPROFSYS_STRING: lanescope_parameter_string(name, value); break;
        case ROCPROFSYS_SIZE_T: lanescope_parameter_uint(name, *(const size_t *)value); break;
        case ROCPROFSYS_INT64: lanescope_parameter_int(name, *(const int64_t *)value); break;
        case ROCPROFSYS_INT32: lanescope_parameter_int(name, *(const int32_t *)value); break;
        case ROCPROFSYS_INT16: lanescope_parameter_int(name, *(const int16_t *)value); break;
        case ROCPROFSYS_UINT64: lanescope_parameter_uint(name, *(const uint64_t *)value); break;
        case ROCPROFSYS_UINT32: lanescope_parameter_uint(name, *(const uint32_t *)value); break;
        case ROCPROFSYS_UINT16: lanescope_parameter_uint(name, *(const uint16_t *)value); break;
        case ROCPROFSYS_FLOAT64: lanescope_parameter_real(name, *(const double *)value); break;
        case ROCPROFSYS_FLOAT32: lanescope_parameter_real(name, *(const float *)value); break;
        case ROCPROFSYS_PTR:
            snprintf(address, sizeof address, "%p", value);
            lanescope_parameter_string(name, address);
        }
    }
}

static int start_thread_trace(void) { return lanescope_resume_thread(), 0; }
static int stop_thread_trace(void) { return lanescope_pause_thread(), 0; }
static int start_trace(void) { return lanescope_resume(), start_thread_trace(); }
static int stop_trace(void) { return lanescope_pause(), 0; }
static int push_region(const char *name) { return lanescope_push_named(MARKER_DOMAIN, name), 0; }
static int pop_region(const char *name) { return lanescope_pop_named(name), 0; }
static int progress(const char *name) { return lanescope_mark_named(MARKER_DOMAIN, name), 0; }

static int push_annotated_region(const char *name, rocprofsys_annotation_t *annotations, size_t count) {
    push_region(name);
    annotate(annotations, count);
    return 0;
}

static int pop_annotated_region(const char *name, rocprofsys_annotation_t *annotations, size_t count) {
    annotate(annotations, count);
    return pop_region(name);
}

static int annotated_progress(const char *name, rocprofsys_annotation_t *annotations, size_t count) {
    annotate(annotations, count);
    return progress(name);
}

__attribute__((constructor)) static void bind(void) {
#define BIND(name) callbacks.name = name;
    if (lanescope_is_recording() && lanescope_push_named) { EACH_CALLBACK(BIND) }
}

#define CALL(name, ...) \
    (!callbacks.name ? ROCPROFSYS_USER_ERROR_NO_BINDING \
     : callbacks.name(__VA_ARGS__) ? ROCPROFSYS_USER_ERROR_INTERNAL : ROCPROFSYS_USER_SUCCESS)

int rocprofsys_user_start_trace(void) { return CALL(start_trace); }
int rocprofsys_user_stop_trace(void) { return CALL(stop_trace); }
int rocprofsys_user_start_thread_trace(void) { return CALL(start_thread_trace); }
int rocprofsys_user_stop_thread_trace(void) { return CALL(stop_thread_trace); }
int rocprofsys_user_push_region(const char *name) { return CALL(push_region, name); }
int rocprofsys_user_pop_region(const char *name) { return CALL(pop_region, name); }
int rocprofsys_user_progress(const char *name) { return CALL(progress, name); }

int rocprofsys_user_push_annotated_region(const char *name, rocprofsys_annotation_t *annotations, size_t count) {
    return CALL(push_annotated_region, name, annotations, count);
}

int rocprofsys_user_pop_annotated_region(const char *name, rocprofsys_annotation_t *annotations, size_t count) {
    return CALL(pop_annotated_region, name, annotations, count);
}

int rocprofsys_user_annotated_progress(const char *name, rocprofsys_annotation_t *annotations, size_t count) {
    return CALL(annotated_progress, name, annotations, count);
}

int rocprofsys_user_get_callbacks(rocprofsys_user_callbacks_t *present) {
    if (!present) return ROCPROFSYS_USER_ERROR_BAD_VALUE;
    *present = callbacks;
    return ROCPROFSYS_USER_SUCCESS;
}

int rocprofsys_user_configure(rocprofsys_user_configure_mode_t mode, rocprofsys_user_callbacks_t given,
                              rocprofsys_user_callbacks_t *former) {
#define UNITE(name) if (given.name) callbacks.name = given.name;
#define INTERSECT(name) if (given.name != callbacks.name) callbacks.name = NULL;
    if (former) *former = callbacks;
    switch (mode) {
    case ROCPROFSYS_USER_UNION_CONFIG: EACH_CALLBACK(UNITE) break;
    case ROCPROFSYS_USER_INTERSECT_CONFIG: EACH_CALLBACK(INTERSECT) break;
    case ROCPROFSYS_USER_REPLACE_CONFIG: callbacks = given; break;
    default: return ROCPROFSYS_USER_ERROR_INVALID_CATEGORY;
    }
    return ROCPROFSYS_USER_SUCCESS;
}

const char *rocprofsys_user_error_string(int error) {
    switch (error) {
    case ROCPROFSYS_USER_SUCCESS: return "success";
    case ROCPROFSYS_USER_ERROR_NO_BINDING: return "nothing is being recorded, or the callback is null";
    case ROCPROFSYS_USER_ERROR_BAD_VALUE: return "an argument is not valid";
    case ROCPROFSYS_USER_ERROR_INVALID_CATEGORY: return "there is no such mode";
    case ROCPROFSYS_USER_ERROR_INTERNAL: return "the callback failed";
    default: return "unknown error";
    }
}
