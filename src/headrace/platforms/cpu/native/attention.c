// Causal attention over the paged cache, with a running softmax.
//
// A row's queries for one KV head are ordered (token, head in the group) and cut into blocks. A
// block walks its keys a tile at a time, and only ever reads entries that have been written.
// A key's position fixes its tile and its lane, and each query is summed by itself. So a token's
// result is the same to the bit whether it is decoded, verified, or in any chunk of a prompt.
#include <float.h>
#include <math.h>

#include "element.h"
#include "team.h"

enum {
    WIDE = 4,                        // vectors of keys, or of dimensions...
    TALL = REGISTERS == 32 ? 6 : 3,  // ...and queries, whose sums share the registers
    KEY_TILE = WIDE * LANES,
    BLOCK = 48,  // queries
};

typedef struct {
    Element *output;               // [tokens, heads, value_dim]
    const Element *query;          // [tokens, heads, head_dim]
    Index query_stride;            // between tokens
    const Element *keys, *values;  // [pages, kv_heads, page_size, head_dim or value_dim]
    const float *sinks;            // [heads], or null
    const int32_t *slots, *query_starts, *context_lens, *page_table;
    Index table_stride, rows, heads, kv_heads, page_size, head_dim, value_dim;
    Index value_stride;     // between entries: head_dim if the values lie within the keys
    Index window, chunked;  // a window of 0 is none
    double scale, softcap;  // a cap of 0 is none
} Attention;

typedef Floats PerKey[WIDE];

typedef struct {
    Floats total;  // of the weights so far, in each lane
    float peak;    // the highest score so far
    int32_t oldest, newest;  // the positions that it sees
    Element *output;
} Query;

// The part of one tile that a block sees.
typedef struct {
    Index start, first, end;  // the tile's first position, and the lanes that are seen
    Index entries[KEY_TILE];  // in the cache. An unseen lane repeats the nearest that is seen
} Tile;

static void find_tile(Tile *tile, const Attention *a, const int32_t *pages, Index kv_head,
                      Index start, Range visible) {
    tile->start = start;
    tile->first = max(visible.first - start, 0), tile->end = min(visible.end - start, KEY_TILE);
    if (tile->end <= 0) return;
    Index first = start + tile->first, page = first / a->page_size, offset = first % a->page_size;
    for (Index j = 0; j < KEY_TILE; j++) {
        tile->entries[j] = (pages[page] * a->kv_heads + kv_head) * a->page_size + offset;
        if (j >= tile->first && j + 1 < tile->end && ++offset == a->page_size) page++, offset = 0;
    }
}

INLINE void prefetch(const Element *entry, Index size) {
    for (Index d = 0; d < size; d += CACHE_LINE / sizeof(Element))
        __builtin_prefetch(entry + d, 0, 2);
}

#ifdef ELEMENT_bfloat16
enum { PACKED = 2 };  // dimensions that a lane carries through the transpose
INLINE Floats load_packed(const Element *at, Index left) { return (Floats)load_pairs(at, left); }
INLINE Floats unpack(Floats packed, int i) { return widen_half((Bits)packed, i); }
#else
enum { PACKED = 1 };
INLINE Floats load_packed(const Element *at, Index left) { return load(at, left); }
INLINE Floats unpack(Floats packed, int i) { return packed; }
#endif

// Widens a tile's keys into [head_dim] rows with a lane for each, and prefetches its values.
static void gather_keys(PerKey *to, const Attention *a, const Tile *tile) {
    for (Index v = 0; v < WIDE; v++) {
        const Index *entries = tile->entries + v * LANES;
        if (v * LANES >= tile->end || (v + 1) * LANES <= tile->first) {
            for (Index d = 0; d < a->head_dim; d++) to[d][v] = splat(0);
            continue;
        }
        for (Index d = 0; d < a->head_dim; d += PACKED * LANES) {
            Floats square[LANES];
            ROLLED (int i = 0; i < LANES; i++) {
                square[i] = load_packed(a->keys + entries[i] * a->head_dim + d, a->head_dim - d);
                __builtin_prefetch(a->values + entries[i] * a->value_stride + d, 0, 2);
            }
            transpose(square);
            UNROLLED (int i = 0; i < PACKED * LANES; i++)
                to[d + i][v] = unpack(square[i / PACKED], i % PACKED);
        }
    }
}

// Widens the values that are seen into rows `width` apart, and prefetches the next tile's keys.
static void gather_values(Floats *to, Index width, const Attention *a, const Tile *tile,
                          const Tile *next) {
    for (Index j = tile->first; j < tile->end; j++, to += width) {
        if (next->end > j) prefetch(a->keys + next->entries[j] * a->head_dim, a->head_dim);
        widen_row(to, a->values + tile->entries[j] * a->value_stride, a->value_dim);
        for (Index d = ceil_div(a->value_dim, LANES); d < width; d++) to[d] = splat(0);
    }
}

// to = to * decays + left @ right, over WIDE vectors of columns. No `decays` means zeros.
typedef struct {
    Floats *to;           // [rows, width]
    const float *decays;  // [rows]
    const float *left;    // [rows, stride]
    const Floats *right;  // [depth, width]
    Index width, stride, depth;
} Product;

INLINE void multiply_rows(const Product *p, Index first, const int rows) {
    Floats sums[TALL][WIDE], *to = p->to + first * p->width;
    const float *left = p->left + first * p->stride;
    const Floats *right = p->right;
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < WIDE; v++)
            sums[r][v] = p->decays ? to[r * p->width + v] * p->decays[first + r] : splat(0);
    ROLLED (Index k = 0; k < p->depth; k++, right += p->width)
        UNROLLED (int v = 0; v < WIDE; v++)
            UNROLLED (int r = 0; r < rows; r++) sums[r][v] += left[r * p->stride + k] * right[v];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < WIDE; v++) to[r * p->width + v] = sums[r][v];
}

__attribute__((noinline))
static void multiply(Product p, Index rows) {
    Index first = 0;
    for (; first + TALL <= rows; first += TALL) multiply_rows(&p, first, TALL);
    if (TALL > 3 && first + 3 <= rows) multiply_rows(&p, first, 3), first += 3;
    if (rows - first == 2) multiply_rows(&p, first, 2);
    if (rows - first == 1) multiply_rows(&p, first, 1);
}

// Turns one query's scores for a tile into weights. Returns the factor for its sums so far.
INLINE float soften(const Attention *a, Query *query, PerKey scores, int32_t start) {
    static const int32_t COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    float cap = a->softcap;
    if (cap)  // cap * tanh
        for (int v = 0; v < WIDE; v++)
            scores[v] = cap - 2 * cap / (exponential(scores[v] * (2 / cap)) + 1);
    if (start < query->oldest || start + KEY_TILE - 1 > query->newest)
        for (int v = 0; v < WIDE; v++) {
            Ints at;
            memcpy(&at, COUNTING, sizeof at);
            at += start + v * LANES;
            Ints hidden = (at < query->oldest) | (at > query->newest);
            scores[v] = where(hidden, splat(-INFINITY), scores[v]);
        }
    Floats highest = splat(query->peak), total = splat(0);
    UNROLLED (int v = 0; v < WIDE; v++) highest = larger(scores[v], highest);
    float peak = largest_lane(highest);
    float decay = peak == query->peak ? 1 : exponential(splat(query->peak - peak))[0];
    UNROLLED (int v = 0; v < WIDE; v++) total += scores[v] = exponential(scores[v] - peak);
    query->peak = peak, query->total = query->total * decay + total;
    return decay;
}

static Index oldest_seen(const Attention *a, Index position) {
    if (!a->window) return 0;
    return a->chunked ? position - position % a->window : max(0, position + 1 - a->window);
}

// Also writes the query, scaled, to `widened`.
static Query start_query(const Attention *a, Index row, Index token, Index head, Floats *widened) {
    const Element *query = a->query + token * a->query_stride + head * a->head_dim;
    for (Index d = 0; d < a->head_dim; d += LANES)
        *widened++ = load(query + d, a->head_dim - d) * (float)a->scale;
    Index position = a->context_lens[row] - (a->query_starts[row + 1] - token);
    int sinks = a->sinks && a->sinks[head] > -FLT_MAX;
    return (Query){
        .total = {sinks},
        .peak = sinks ? a->sinks[head] : -FLT_MAX,
        .oldest = oldest_seen(a, position),
        .newest = position,
        .output = a->output + (token * a->heads + head) * a->value_dim,
    };
}

static void attend_block(const Attention *a, Index row, Index kv_head, Index first, Index count) {
    Index group = a->heads / a->kv_heads;
    Index key_width = ceil_div(a->head_dim, PACKED * LANES) * PACKED;  // in vectors
    Index width = ceil_div(a->value_dim, KEY_TILE) * WIDE;
    Floats *widened = scratch(count * (key_width + width) + KEY_TILE * max(key_width, width));
    Floats *sums = widened + count * key_width, *gathered = sums + count * width;
    Query queries[BLOCK];
    memset(sums, 0, count * width * sizeof(Floats));
    for (Index q = 0; q < count; q++)
        queries[q] = start_query(a, row, a->query_starts[row] + (first + q) / group,
                                 kv_head * group + (first + q) % group, widened + q * key_width);

    const int32_t *pages = a->page_table + a->slots[row] * a->table_stride;
    Range visible = {queries[0].oldest, queries[count - 1].newest + 1};
    Tile tile, next;
    find_tile(&next, a, pages, kv_head, visible.first / KEY_TILE * KEY_TILE, visible);
    while (next.end > 0) {
        PerKey scores[BLOCK];
        float decays[BLOCK];
        tile = next;
        find_tile(&next, a, pages, kv_head, tile.start + KEY_TILE, visible);
        gather_keys((PerKey *)gathered, a, &tile);
        multiply((Product){*scores, NULL, (float *)widened, gathered, WIDE, key_width * LANES,
                           a->head_dim}, count);
        for (Index q = 0; q < count; q++) decays[q] = soften(a, queries + q, scores[q], tile.start);
        gather_values(gathered, width, a, &tile, &next);
        for (Index d = 0; d < width; d += WIDE)
            multiply((Product){sums + d, decays, (float *)scores + tile.first, gathered + d, width,
                               KEY_TILE, tile.end - tile.first}, count);
    }

    for (Index q = 0; q < count; q++) {
        float inverse = 1 / sum_lanes(queries[q].total);
        for (Index d = 0; d < a->value_dim; d += LANES)
            store(queries[q].output + d, a->value_dim - d, sums[q * width + d / LANES] * inverse);
    }
}

void attend(const Attention *a, Team team) {
    Index task = 0, mine = take_ticket(team);
    for (Index row = 0; row < a->rows; row++) {
        Index count = (a->query_starts[row + 1] - a->query_starts[row]) * (a->heads / a->kv_heads);
        for (Index kv_head = 0; kv_head < a->kv_heads; kv_head++)
            for (Index first = 0; first < count; first += BLOCK)
                if (task++ == mine) {
                    attend_block(a, row, kv_head, first, min(BLOCK, count - first));
                    mine = take_ticket(team);
                }
    }
}
