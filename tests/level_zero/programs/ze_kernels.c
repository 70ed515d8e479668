/* Stands for device code: the simulator takes an ELF file's functions for kernels, and runs through each once. */
void first(void) {
    __asm__(".fill 1024, 1, 0x90"); /* a quarter of first */
    __asm__(".fill 3072, 1, 0x90"); /* the rest of first */
}

void second(void) {
    __asm__(".fill 4096, 1, 0x90"); /* all of second */
}
