/* Each of stdio's ways to move bytes, on a file of its own in the working folder. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <unistd.h>
#include <wchar.h>

static char block[100000];
static FILE *left_open;

static void write_in_handler(void) { fputs("from a handler\n", left_open); }
__attribute__((destructor)) static void write_in_destructor(void) { fputs("from a destructor\n", left_open); }

int main(void) {
    FILE *file = fopen("fwrite", "w");
    for (int each = 0; each < 5; each++) fwrite(block, 1, sizeof block, file);
    fclose(file);
    file = fopen64("small", "a");
    for (int each = 0; each < 3000; each++) fprintf(file, "%d", each), putc_unlocked('\n', file);
    fwrite_unlocked(block, 1, 10, file);
    fflush(file);
    if (write(fileno(file), "direct", 6) != 6) return 1;
    fputs("before the stream is reopened", file);
    file = freopen("reopened", "w", file);
    fputs("after", file);
    fclose(file);
    file = fopen("wide", "w");
    fwprintf(file, L"%ls %d", L"wide", 5);
    fclose(file);
    dprintf(creat("dprintf", 0600), "%s %d", "no stream", 1);

    file = fopen("fwrite", "r");
    while (fread(block, 1, sizeof block, file) > 0) {}
    fclose(file);
    file = fopen("small", "r");
    while (fgets(block, sizeof block, file)) {}
    fclose(file);
    if (sendfile(creat("sent", 0600), open("wide", O_RDONLY), NULL, 100) < 0) return 1;
    if (copy_file_range(open("reopened", O_RDONLY), NULL, creat("copied", 0600), NULL, 100, 0) < 0) return 1;

    file = fopen("/dev/full", "w");
    fputs("no room", file);
    printf("%d %m\n", fclose(file));
    printf("%p %m\n", (void *)fopen("missing", "r"));
    left_open = fopen("left open", "w");
    atexit(write_in_handler);
}
