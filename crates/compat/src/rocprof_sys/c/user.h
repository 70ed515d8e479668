/* rocprof-sys's user API, as lanescope offers it. Link with -lrocprof-sys-user. MIT licence.
 *
 * Each function returns a rocprofsys_user_error_t. With no recording under way that is
 * ROCPROFSYS_USER_ERROR_NO_BINDING, and nothing happens.
 */
#ifndef LANESCOPE_ROCPROFSYS_USER_H
#define LANESCOPE_ROCPROFSYS_USER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ROCPROFSYS_USER_ERROR {
    ROCPROFSYS_USER_SUCCESS,
    ROCPROFSYS_USER_ERROR_NO_BINDING,
    ROCPROFSYS_USER_ERROR_BAD_VALUE,
    ROCPROFSYS_USER_ERROR_INVALID_CATEGORY,
    ROCPROFSYS_USER_ERROR_INTERNAL,
    ROCPROFSYS_USER_ERROR_LAST
} rocprofsys_user_error_t;

typedef enum ROCPROFSYS_ANNOTATION_TYPE {
    ROCPROFSYS_VALUE_NONE = 0,
    ROCPROFSYS_VALUE_CSTR = 1, ROCPROFSYS_STRING = 1,
    ROCPROFSYS_VALUE_SIZE_T = 2, ROCPROFSYS_SIZE_T = 2,
    ROCPROFSYS_VALUE_INT64 = 3, ROCPROFSYS_INT64 = 3, ROCPROFSYS_I64 = 3,
    ROCPROFSYS_VALUE_UINT64 = 4, ROCPROFSYS_UINT64 = 4, ROCPROFSYS_U64 = 4,
    ROCPROFSYS_VALUE_FLOAT64 = 5, ROCPROFSYS_FLOAT64 = 5, ROCPROFSYS_FP64 = 5,
    ROCPROFSYS_VALUE_VOID_P = 6, ROCPROFSYS_VOID_P = 6, ROCPROFSYS_PTR = 6,
    ROCPROFSYS_VALUE_INT32 = 7, ROCPROFSYS_INT32 = 7, ROCPROFSYS_I32 = 7,
    ROCPROFSYS_VALUE_UINT32 = 8, ROCPROFSYS_UINT32 = 8, ROCPROFSYS_U32 = 8,
    ROCPROFSYS_VALUE_FLOAT32 = 9, ROCPROFSYS_FLOAT32 = 9, ROCPROFSYS_FP32 = 9,
    ROCPROFSYS_VALUE_INT16 = 10, ROCPROFSYS_INT16 = 10, ROCPROFSYS_I16 = 10,
    ROCPROFSYS_VALUE_UINT16 = 11, ROCPROFSYS_UINT16 = 11, ROCPROFSYS_U16 = 11,
    ROCPROFSYS_VALUE_LAST
} rocprofsys_annotation_type_t;

/* `value` points to a number, or is the string or the pointer itself. One with a null in it is skipped. */
typedef struct rocprofsys_annotation {
    const char *name;
    uintptr_t type;
    void *value;
} rocprofsys_annotation_t;

/* Start and stop the recording, for the whole process or for the calling thread. */
int rocprofsys_user_start_trace(void);
int rocprofsys_user_stop_trace(void);
int rocprofsys_user_start_thread_trace(void);
int rocprofsys_user_stop_thread_trace(void);

/* A pop ends the calling thread's latest region of that name. A region is a latency point too. */
int rocprofsys_user_push_region(const char *name);
int rocprofsys_user_pop_region(const char *name);
int rocprofsys_user_push_annotated_region(const char *name, rocprofsys_annotation_t *annotations, size_t count);
int rocprofsys_user_pop_annotated_region(const char *name, rocprofsys_annotation_t *annotations, size_t count);

/* Records a mark, which is also a throughput point. */
int rocprofsys_user_progress(const char *name);
int rocprofsys_user_annotated_progress(const char *name, rocprofsys_annotation_t *annotations, size_t count);

/* The functions above call through this table, which a program may change. */
typedef int (*rocprofsys_trace_func_t)(void);
typedef int (*rocprofsys_region_func_t)(const char *);
typedef int (*rocprofsys_annotated_region_func_t)(const char *, rocprofsys_annotation_t *, size_t);

typedef struct rocprofsys_user_callbacks {
    rocprofsys_trace_func_t start_trace, stop_trace, start_thread_trace, stop_thread_trace;
    rocprofsys_region_func_t push_region, pop_region, progress;
    rocprofsys_annotated_region_func_t push_annotated_region, pop_annotated_region, annotated_progress;
} rocprofsys_user_callbacks_t;

#define ROCPROFSYS_USER_CALLBACKS_INIT {NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL}

typedef enum ROCPROFSYS_USER_CONFIGURE_MODE {
    ROCPROFSYS_USER_UNION_CONFIG,     /* takes those that are not null */
    ROCPROFSYS_USER_REPLACE_CONFIG,   /* takes all */
    ROCPROFSYS_USER_INTERSECT_CONFIG, /* keeps those that the two tables share */
    ROCPROFSYS_USER_CONFIGURE_MODE_LAST
} rocprofsys_user_configure_mode_t;

/* `former` may be null. */
int rocprofsys_user_configure(rocprofsys_user_configure_mode_t mode, rocprofsys_user_callbacks_t given,
                              rocprofsys_user_callbacks_t *former);
int rocprofsys_user_get_callbacks(rocprofsys_user_callbacks_t *present);
const char *rocprofsys_user_error_string(int error);

#ifdef __cplusplus
}
#endif

#endif
