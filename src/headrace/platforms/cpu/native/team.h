// What a kernel knows of threads.
//
// A kernel is `void name(const Arguments *, Team)`, and every thread of a team calls it. Its
// arguments are a flat record of 8-byte fields, and it neither starts threads nor waits for them.
#pragma once
#include <stdatomic.h>

#include "vector.h"

typedef struct {
    Index rank, size;
    _Atomic Index *tickets;
} Team;

typedef struct {
    void (*kernel)(const void *arguments, Team team);
    Index parallel;  // 0 for work too small to repay waking the other threads
    char arguments[];
} Call;

typedef struct {
    Index first, end;
} Range;

// One of `parts` nearly equal parts.
INLINE Range cut(Range whole, Index part, Index parts) {
    Index count = whole.end - whole.first;
    return (Range){whole.first + count * part / parts, whole.first + count * (part + 1) / parts};
}

// This thread's part of `count` equal tasks.
INLINE Range share(Team team, Index count) { return cut((Range){0, count}, team.rank, team.size); }

// The next task that no thread has taken, for tasks of unequal size.
INLINE Index take_ticket(Team team) {
    return atomic_fetch_add_explicit(team.tickets, 1, memory_order_relaxed);
}

// This thread's working memory, valid until it asks again.
Floats *scratch(Index vectors);
