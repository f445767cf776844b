// Head norms, rotation and the write to the cache.
#include "norm.h"
#include "team.h"

typedef struct {
    Element *qkv;            // [tokens, heads + 2 * kv_heads, head_dim]; queries are left in place
    Element *keys, *values;  // [pages, kv_heads, page_size, head_dim]
    const float *table;      // [positions, head_dim]
    const int32_t *positions, *cache_indices;
    Index tokens, heads, kv_heads, page_size, head_dim, wide_norms;
    const void *query_norm, *key_norm;  // or null
    double eps;
} Rope;

static void rotate(const Rope *a, Element *to, Element *head, const void *norm, Index token) {
    if (norm) normalize(head, head, norm, a->wide_norms, a->head_dim, a->eps);
    const float *angles = a->table + a->positions[token] * a->head_dim;
    Index half = a->head_dim / 2;
    for (Index i = 0; i < half; i += LANES) {
        Index left = half - i;
        Floats cos = load_floats(angles + i, left), sin = load_floats(angles + half + i, left);
        Floats low = load(head + i, left), high = load(head + half + i, left);
        store(to + i, left, low * cos - high * sin);
        store(to + half + i, left, high * cos + low * sin);
    }
}

void rope_and_store(const Rope *a, Team team) {
    Index size = a->head_dim;
    Range tokens = share(team, a->tokens);
    for (Index token = tokens.first; token < tokens.end; token++) {
        Element *head = a->qkv + token * (a->heads + 2 * a->kv_heads) * size;
        for (Index h = 0; h < a->heads; h++, head += size)
            rotate(a, head, head, a->query_norm, token);

        Index index = a->cache_indices[token];
        if (index < 0) continue;
        Index page = index / a->page_size, offset = index % a->page_size;
        for (Index h = 0; h < a->kv_heads; h++, head += size) {
            Index entry = ((page * a->kv_heads + h) * a->page_size + offset) * size;
            rotate(a, a->keys + entry, head, a->key_norm, token);
            memcpy(a->values + entry, head + a->kv_heads * size, size * sizeof(Element));
        }
    }
}

typedef struct {
    Element *cache;          // [pages, kv_heads, page_size, entry_stride]
    const Element *entries;  // [tokens, kv_heads, size]
    const int32_t *cache_indices;
    Index tokens, kv_heads, size, token_stride, head_stride, page_size, entry_stride;
} Store;

void store_entries(const Store *a, Team team) {
    Range tokens = share(team, a->tokens);
    for (Index token = tokens.first; token < tokens.end; token++) {
        Index index = a->cache_indices[token];
        if (index < 0) continue;
        Index page = index / a->page_size, offset = index % a->page_size;
        for (Index h = 0; h < a->kv_heads; h++)
            memcpy(a->cache + ((page * a->kv_heads + h) * a->page_size + offset) * a->entry_stride,
                   a->entries + token * a->token_stride + h * a->head_stride,
                   a->size * sizeof(Element));
    }
}
