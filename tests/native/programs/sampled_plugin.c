// A library whose one busy function is called NAME.
#include "burn.h"

static APART void NAME(void) { BURN(100); }

void enter(void) {
    NAME();
    __asm__ volatile("");
}
