// Experts, on any of the linear kernels.
//
// A *pair* is a token and one of its experts. The pairs are sorted by expert, each expert's layers
// run on its own rows, and each token then sums its pairs in the order of its routes.
#include "linear.h"

typedef struct {
    Element *sorted;      // [pairs, hidden]
    int32_t *places;      // [pairs]: rows of `sorted`, or -1 where there is no such expert
    int32_t *starts;      // [count + 1]: each expert's first row
    const Element *x;     // [pairs / top_k, hidden]
    const void *experts;  // [pairs], of 64 bits if `wide` and else of 32
    Index wide, pairs, top_k, hidden, count;
} Sort;

// `count` stands for any that does not exist.
INLINE Index expert_of(const Sort *a, Index pair) {
    Index expert = a->wide ? ((int64_t *)a->experts)[pair] : ((int32_t *)a->experts)[pair];
    return expert < 0 ? a->count : min(expert, a->count);
}

// Every thread counts all the pairs, which is little work, and moves its share of them.
void sort_routes(const Sort *a, Team team) {
    int32_t next[a->count + 2];
    memset(next, 0, sizeof next);
    for (Index pair = 0; pair < a->pairs; pair++) next[expert_of(a, pair) + 1]++;
    for (Index e = 0; e < a->count; e++) next[e + 1] += next[e];
    if (team.rank == 0) memcpy(a->starts, next, (a->count + 1) * sizeof *next);
    Range mine = share(team, a->pairs);
    for (Index pair = 0; pair < mine.end; pair++) {
        Index expert = expert_of(a, pair), place = next[expert]++;
        if (pair < mine.first) continue;
        a->places[pair] = expert < a->count ? place : -1;
        memcpy(a->sorted + place * a->hidden, a->x + pair / a->top_k * a->hidden,
               a->hidden * sizeof(Element));
    }
}

typedef struct {
    Element *y;
    const Element *x;
    const int32_t *starts;
    const char *calls;  // [count, call_bytes]: each expert's linear layer, lacking y, x and rows
    Index count, call_bytes;
} Groups;

enum { TASKS_A_THREAD = 4 };

// An expert is cut into as many parts as its share of the rows deserves.
void run_groups(const Groups *a, Team team) {
    Index record[a->call_bytes / sizeof(Index)], task = 0, mine = take_ticket(team);
    Index tasks = team.size > 1 ? TASKS_A_THREAD * team.size : 1;
    Call *call = (Call *)record;
    Operands *layer = (Operands *)call->arguments;
    for (Index e = 0; e < a->count; e++) {
        Index first = a->starts[e], rows = a->starts[e + 1] - first;
        if (!rows) continue;
        Index parts = min(team.size, ceil_div(rows * tasks, a->starts[a->count]));
        for (; mine < task + parts; mine = take_ticket(team)) {
            memcpy(record, a->calls + e * a->call_bytes, a->call_bytes);
            layer->y = a->y + first * (layer->outputs >> layer->gated);
            layer->x = a->x + first * layer->inputs;
            layer->rows = rows;
            call->kernel(layer, (Team){mine - task, parts});
        }
        task += parts;
    }
}

typedef struct {
    Element *y;             // [rows, inner]
    const Element *joined;  // [rows, (gate, up), inner]
    Index rows, inner;
    double slope, cubic, shift, limit;
} Gating;

void apply_gating(const Gating *a, Team team) {
    float slope = a->slope, cubic = a->cubic, shift = a->shift, limit = a->limit;
    Range rows = share(team, a->rows);
    for (Index row = rows.first; row < rows.end; row++)
        for (Index i = 0; i < a->inner; i += LANES) {
            const Element *joined = a->joined + 2 * row * a->inner + i;
            Floats gate = load(joined, a->inner - i), up = load(joined + a->inner, a->inner - i);
            gate = where(gate > limit, splat(limit), gate);
            up = where(up > limit, splat(limit), larger(splat(-limit), up));
            Floats opened = gate / (1 + exponential(-gate * (slope + cubic * gate * gate)));
            store(a->y + row * a->inner + i, a->inner - i, opened * (up + shift));
        }
}

typedef struct {
    Element *y;              // [tokens, hidden]
    const Element *outputs;  // [pairs, hidden], sorted
    const int32_t *places;
    const void *shares;     // [pairs]
    const Element *shared;  // [tokens, hidden], or null
    Index wide, tokens, top_k, hidden;
} Mix;

void mix_experts(const Mix *a, Team team) {
    Range tokens = share(team, a->tokens);
    for (Index token = tokens.first; token < tokens.end; token++) {
        const int32_t *places = a->places + token * a->top_k;
        float shares[a->top_k];
        for (Index k = 0; k < a->top_k; k++)
            shares[k] = load_either(a->shares, a->wide, token * a->top_k + k, 1)[0];
        for (Index i = 0; i < a->hidden; i += LANES) {
            Index left = a->hidden - i, at = token * a->hidden + i;
            Floats sum = a->shared ? load(a->shared + at, left) : splat(0);
            for (Index k = 0; k < a->top_k; k++)
                if (places[k] >= 0)
                    sum += shares[k] * load(a->outputs + places[k] * a->hidden + i, left);
            store(a->y + at, left, sum);
        }
    }
}
