// Runs a call, or a recorded list of them, on PyTorch's OpenMP threads.
//
// The runtime's entry points are handed in, not linked: a compiler's own OpenMP library may differ
// from PyTorch's, and two pools would spin against each other.
#include "team.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

struct {
    void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
    int (*rank)(void);
    int (*size)(void);
} openmp;

typedef struct {
    const Call *call;
    _Atomic Index tickets;
} Job;

static void join(void *data) {
    Job *job = data;
    job->call->kernel(job->call->arguments, (Team){openmp.rank(), openmp.size(), &job->tickets});
}

void run(const Call *call) {
    Job job = {call, 0};
    if (call->parallel) openmp.parallel(join, &job, 0, 0);
    else call->kernel(call->arguments, (Team){0, 1, &job.tickets});
}

// How far one call of a replay has got. It starts as zeros.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic Index claimed;
    _Atomic Index done, tickets;
} Progress;

typedef struct {
    const Call *const *calls;
    Progress *progress;
    Index count;
} Replay;

enum { SPINS = 1 << 12, NAP_NANOSECONDS = 20000 };

// Spins briefly and then sleeps, so that a thread which has lost its core can have this one.
static void await(_Atomic Index *counter, Index wanted) {
    for (Index spins = 0; atomic_load_explicit(counter, memory_order_acquire) < wanted; spins++) {
        if (spins > SPINS) nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
}

// Ranks are claimed, not owned. So a call waits for its work and never for a thread, and on a
// crowded machine those that are running carry on without the others.
static void join_replay(void *data) {
    const Replay *replay = data;
    Index threads = openmp.size();
    for (Index i = 0; i < replay->count; i++) {
        const Call *call = replay->calls[i];
        Progress *progress = replay->progress + i;
        Team team = {0, call->parallel ? threads : 1, &progress->tickets};
        while ((team.rank = atomic_fetch_add(&progress->claimed, 1)) < team.size) {
            call->kernel(call->arguments, team);
            atomic_fetch_add_explicit(&progress->done, 1, memory_order_release);
        }
        await(&progress->done, team.size);
    }
}

void replay(const Call *const *calls, Index count) {
    Progress progress[count];
    memset(progress, 0, sizeof progress);
    openmp.parallel(join_replay, &(Replay){calls, progress, count}, 0, 0);
}

Floats *scratch(Index vectors) {
    static _Thread_local void *memory;
    static _Thread_local Index capacity;
    if (vectors > capacity) {
        free(memory);
        if (posix_memalign(&memory, CACHE_LINE, vectors * sizeof(Floats))) {
            fputs("headrace: no memory is left for a CPU kernel\n", stderr);
            abort();
        }
        capacity = vectors;
    }
    return memory;
}
