#include <lanescope.h>

int main(void) {
    LANESCOPE_SCOPE("solve");
    lanescope_parameter_int("rows", -1);
    lanescope_parameter_uint("cells", (uint64_t)1 << 63);
    lanescope_parameter_real("rate", 0.25);
    lanescope_parameter_string("mode", "fast");
}
