// The router of a mixture of experts. `route` in ops/experts.py states the rule.
#include <float.h>
#include <math.h>

#include "element.h"
#include "team.h"

typedef struct {
    int32_t *experts;           // [tokens, top_k]
    float *shares;              // [tokens, top_k]
    const Element *x;           // [tokens, hidden]
    const void *matrix, *bias;  // [count, hidden], and [count] or null
    const float *correction;    // [count], or null
    Index wide_matrix, wide_bias, tokens, count, hidden;
    Index top_k, sigmoid, normalize, groups, top_groups;
    double scale;
} Router;

enum { CHAINS = 4 };  // sums in flight

// `x` is padded with zeros to whole vectors.
static float logit(const Router *a, const Floats *x, Index expert) {
    Floats sums[CHAINS] = {0};
    for (Index first = 0; first < a->hidden; first += CHAINS * LANES)
        UNROLLED (int i = 0; i < CHAINS; i++) {
            Index k = first + i * LANES, at = expert * a->hidden + k;
            if (k < a->hidden)
                sums[i] += x[k / LANES] * load_either(a->matrix, a->wide_matrix, at, a->hidden - k);
        }
    float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    return a->bias ? sum + load_either(a->bias, a->wide_bias, expert, 1)[0] : sum;
}

// `logits` is padded with -inf to whole vectors.
static void score(const Router *a, Floats *scores, const Floats *logits, Index width) {
    if (a->sigmoid) {
        for (Index v = 0; v < width; v++) scores[v] = 1 / (1 + exponential(-logits[v]));
        return;
    }
    Floats highest = splat(-INFINITY), total = splat(0);
    for (Index v = 0; v < width; v++) highest = larger(logits[v], highest);
    float peak = largest_lane(highest);
    for (Index v = 0; v < width; v++) total += scores[v] = exponential(logits[v] - peak);
    for (Index v = 0; v < width; v++) scores[v] /= sum_lanes(total);
}

// The first of the highest, which then drops out. No merit is NaN, and only those out are -inf.
static Index take_best(float *merits, Index count) {
    Index best = 0;
    for (Index i = 1; i < count; i++) best = merits[i] > merits[best] ? i : best;
    merits[best] = -INFINITY;
    return best;
}

INLINE float ranked(float merit) { return merit > -FLT_MAX ? merit : -FLT_MAX; }

static void bar_groups(const Router *a, float *merits) {
    Index size = a->count / a->groups;
    float standings[a->groups];
    for (Index g = 0; g < a->groups; g++) {
        float best = -INFINITY, second = -INFINITY;
        for (float *merit = merits + g * size; merit < merits + (g + 1) * size; merit++)
            if (*merit > best) second = best, best = *merit;
            else if (*merit > second) second = *merit;
        standings[g] = ranked(a->correction ? best + second : best);
    }
    for (Index i = 0; i < a->top_groups; i++) take_best(standings, a->groups);
    for (Index e = 0; e < a->count; e++)
        if (standings[e / size] != -INFINITY) merits[e] = -INFINITY;
}

void route(const Router *a, Team team) {
    Index width = ceil_div(a->count, LANES);
    Floats *logits = scratch(2 * width + ceil_div(a->hidden, LANES)), *x = logits + 2 * width;
    float *merits = (float *)logits, *scores = (float *)(logits + width);
    Range tokens = share(team, a->tokens);
    for (Index token = tokens.first; token < tokens.end; token++) {
        widen_row(x, a->x + token * a->hidden, a->hidden);
        for (Index e = 0; e < width * LANES; e++)
            merits[e] = e < a->count ? logit(a, x, e) : -INFINITY;
        score(a, logits + width, logits, width);
        for (Index e = 0; e < a->count; e++)
            merits[e] = ranked(a->correction ? scores[e] + a->correction[e] : merits[e]);
        if (a->top_groups < a->groups) bar_groups(a, merits);

        int32_t *experts = a->experts + token * a->top_k;
        float total = 0;
        for (Index k = 0; k < a->top_k; k++) {
            experts[k] = take_best(merits, a->count);
            total += scores[experts[k]];
        }
        float factor = a->normalize ? a->scale / (total + 1e-20f) : a->scale;
        for (Index k = 0; k < a->top_k; k++)
            a->shares[token * a->top_k + k] = scores[experts[k]] * factor;
    }
}
