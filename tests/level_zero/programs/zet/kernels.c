// Stands in for device code: the simulator takes an ELF file for any processor.
void before(float *values) { values[0] = 1; }

void work(float *values, int count) {
    for (int index = 0; index < count; index++) values[index] *= values[count - index];
}
