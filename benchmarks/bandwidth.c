// Prints the bytes a second that so many threads can read from memory: the best of several passes
// over a buffer far larger than any cache, on huge pages, with 1 to 8 prefetched streams a thread.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 1 << 30, LINE = 64, AHEAD = 1024, MOST_STREAMS = 8, PASSES = 5 };

typedef struct {
    const char *start;
    long bytes, streams, sum;
} Part;

// One byte brings its whole line from memory.
static void *read_part(void *argument) {
    Part *part = argument;
    long run = part->bytes / part->streams, sum = 0;
    for (long at = 0; at < run; at += LINE)
        for (long stream = 0; stream < part->streams; stream++) {
            const char *line = part->start + stream * run + at;
            __builtin_prefetch(line + AHEAD, 0, 2);
            sum += *line;
        }
    part->sum = sum;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **words) {
    long threads = count > 1 ? atol(words[1]) : 1;
    long each = BYTES / threads / (MOST_STREAMS * LINE) * (MOST_STREAMS * LINE);
    char *buffer = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) return perror("mmap"), 1;
#ifdef MADV_HUGEPAGE
    madvise(buffer, BYTES, MADV_HUGEPAGE);
#endif
    memset(buffer, 1, BYTES);
    double best = 0;
    for (int pass = 0; pass < PASSES; pass++)
        for (long streams = 1; streams <= MOST_STREAMS; streams *= 2) {
            pthread_t ids[threads];
            Part parts[threads];
            double started = now();
            for (long t = 0; t < threads; t++) {
                parts[t] = (Part){buffer + t * each, each, streams};
                pthread_create(ids + t, NULL, read_part, parts + t);
            }
            for (long t = 0; t < threads; t++) pthread_join(ids[t], NULL);
            double speed = threads * each / (now() - started);
            best = speed > best ? speed : best;
        }
    printf("%.0f\n", best);
}
