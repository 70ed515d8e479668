/* Progress points for rocprof-sys-causal. Define ROCPROFSYS_CAUSAL_ENABLED as 0 to compile them away. MIT licence. */
#ifndef LANESCOPE_ROCPROFSYS_CAUSAL_H
#define LANESCOPE_ROCPROFSYS_CAUSAL_H

#ifndef ROCPROFSYS_CAUSAL_ENABLED
#define ROCPROFSYS_CAUSAL_ENABLED 1
#endif

#if ROCPROFSYS_CAUSAL_ENABLED > 0
#include "user.h"
#define ROCPROFSYS_CAUSAL_CALL_(function, label) rocprofsys_user_##function(label);
#else
#define ROCPROFSYS_CAUSAL_CALL_(function, label)
#endif

#define ROCPROFSYS_CAUSAL_QUOTE_(text) #text
#define ROCPROFSYS_CAUSAL_TEXT_(macro) ROCPROFSYS_CAUSAL_QUOTE_(macro)
#ifndef ROCPROFSYS_CAUSAL_LABEL
#define ROCPROFSYS_CAUSAL_LABEL __FILE__ ":" ROCPROFSYS_CAUSAL_TEXT_(__LINE__)
#endif

#define ROCPROFSYS_CAUSAL_PROGRESS ROCPROFSYS_CAUSAL_CALL_(progress, ROCPROFSYS_CAUSAL_LABEL)
#define ROCPROFSYS_CAUSAL_PROGRESS_NAMED(label) ROCPROFSYS_CAUSAL_CALL_(progress, label)
#define ROCPROFSYS_CAUSAL_BEGIN(label) ROCPROFSYS_CAUSAL_CALL_(push_region, label)
#define ROCPROFSYS_CAUSAL_END(label) ROCPROFSYS_CAUSAL_CALL_(pop_region, label)

#endif
