// LoRA deltas, in two kernels: rows are shrunk to each part's rank, and then expanded into `y`.
//
// Rows stay where they are. Neighbours of one group share each load of its factors, and a row's
// sums have the same order with or without them.
#include "element.h"
#include "team.h"

enum { ROWS = 4, RANKS = REGISTERS / 8, COLUMNS = 16 * LANES };

typedef struct {
    Element *y;             // [rows, edges[parts]]
    const Element *x;       // [rows / sharing, inputs]
    float *low;             // [rows, parts, max_rank]
    const int32_t *groups;  // [rows]
    const Element *pool;
    const Index *table, *edges;
    Index rows, sharing, inputs, parts, max_rank, experts, pool_stride, table_stride;
} Lora;

typedef struct {
    const Element *a, *b;  // [rank, inputs] and [rank, outputs]
    Index rank, outputs;
} Factors;

INLINE Factors factors_of(const Lora *a, Index row, Index part) {
    if (a->groups[row] < 0) return (Factors){0};
    Index place = a->groups[row] / a->experts, expert = a->groups[row] % a->experts;
    const Index *entry = a->table + place * a->table_stride + 2 * part;
    Index rank = entry[1], outputs = a->edges[part + 1] - a->edges[part];
    const Element *own = a->pool + place * a->pool_stride + entry[0];
    own += expert * rank * (a->inputs + outputs);
    return (Factors){own, own + rank * a->inputs, rank, outputs};
}

INLINE float *low_of(const Lora *a, Index row, Index part) {
    return a->low + (row * a->parts + part) * a->max_rank;
}

// Whether the ROWS rows from this one on are all there, and of one group.
INLINE int is_tile(const Lora *a, Index row) {
    int same = row + ROWS <= a->rows;
    for (int i = 1; same && i < ROWS; i++) same = a->groups[row + i] == a->groups[row];
    return same;
}

// RANKS rows of A, from `first` on. Those past the last repeat it.
INLINE void shrink(const Lora *a, Index row, const int count, Index part, Index first) {
    Factors f = factors_of(a, row, part);
    if (first >= f.rank) return;
    const Element *x[ROWS], *factor[RANKS];
    UNROLLED (int i = 0; i < count; i++) x[i] = a->x + (row + i) / a->sharing * a->inputs;
    UNROLLED (int r = 0; r < RANKS; r++) factor[r] = f.a + min(first + r, f.rank - 1) * a->inputs;
    Floats sums[ROWS][RANKS] = {0};
    for (Index k = 0; k < a->inputs; k += LANES) {
        Floats weights[RANKS];
        UNROLLED (int r = 0; r < RANKS; r++) weights[r] = load(factor[r] + k, a->inputs - k);
        UNROLLED (int i = 0; i < count; i++) {
            Floats given = load(x[i] + k, a->inputs - k);
            UNROLLED (int r = 0; r < RANKS; r++) sums[i][r] += given * weights[r];
        }
    }
    UNROLLED (int i = 0; i < count; i++)
        UNROLLED (int r = 0; r < RANKS; r++)
            if (first + r < f.rank) low_of(a, row + i, part)[first + r] = sum_lanes(sums[i][r]);
}

void shrink_lora(const Lora *a, Team team) {
    Index blocks = ceil_div(a->max_rank, RANKS), each = a->parts * blocks;
    Range tasks = share(team, ceil_div(a->rows, ROWS) * each);
    for (Index task = tasks.first; task < tasks.end; task++) {
        Index row = task / each * ROWS, part = task % each / blocks, first = task % blocks * RANKS;
        if (is_tile(a, row)) shrink(a, row, ROWS, part, first);
        else
            for (Index i = row; i < min(row + ROWS, a->rows); i++) shrink(a, i, 1, part, first);
    }
}

// `columns` count from the part's first.
INLINE void expand(const Lora *a, Index row, const int count, Index part, Range columns) {
    Factors f = factors_of(a, row, part);
    if (!f.rank) return;
    Index stride = a->edges[a->parts];
    for (Index column = columns.first; column < columns.end; column += LANES) {
        Index left = columns.end - column;
        Floats sums[ROWS] = {0};
        for (Index r = 0; r < f.rank; r++) {
            Floats weights = load(f.b + r * f.outputs + column, left);
            UNROLLED (int i = 0; i < count; i++) sums[i] += low_of(a, row + i, part)[r] * weights;
        }
        UNROLLED (int i = 0; i < count; i++) {
            Element *y = a->y + (row + i) * stride + a->edges[part] + column;
            store(y, left, load(y, left) + sums[i]);
        }
    }
}

void expand_lora(const Lora *a, Team team) {
    Index each = ceil_div(a->edges[a->parts], COLUMNS);
    Range tasks = share(team, ceil_div(a->rows, ROWS) * each);
    for (Index task = tasks.first; task < tasks.end; task++) {
        Index row = task / each * ROWS, first = task % each * COLUMNS;
        for (Index part = 0; part < a->parts; part++) {
            Index edge = a->edges[part], end = min(first + COLUMNS, a->edges[part + 1]);
            Range own = {max(first, edge) - edge, end - edge};
            if (own.first >= own.end) continue;
            if (is_tile(a, row)) expand(a, row, ROWS, part, own);
            else
                for (Index i = row; i < min(row + ROWS, a->rows); i++) expand(a, i, 1, part, own);
        }
    }
}
