/* Ends at once, or with "sleep" after 2 s, or with "work" keeps a core busy until it is killed. */
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "sleep") == 0) sleep(2);
    if (argc > 1 && strcmp(argv[1], "work") == 0) for (;;) {}
    return 0;
}
