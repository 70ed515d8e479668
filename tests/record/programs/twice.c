/* A function that is long enough to patch. */
int twice(int value) {
    volatile int sum = value;
    sum += value;
    return sum;
}
