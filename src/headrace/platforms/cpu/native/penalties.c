// Repetition, frequency and presence penalties: one pass over the tokens, and one over the logits.
#include "team.h"

typedef struct {
    float *result;        // [rows, vocab]
    const float *logits;  // the same
    const float *repetition, *frequency, *presence;  // by slot
    const int32_t *tokens, *lengths, *prompt_lens, *slots;
    Index tokens_stride, rows, vocab, longest;
} Penalize;

// A token's mark is 1 if the prompt has it, and gains 2 for each time that the answer does.
static void mark(int32_t *marks, const Penalize *a, Index slot) {
    const uint32_t *tokens = (const uint32_t *)a->tokens + slot * a->tokens_stride;
    Index end = min(a->lengths[slot], a->longest), prompt = min(a->prompt_lens[slot], end);
    Index vocab = a->vocab;  // a token beyond it has no logit
    if (a->repetition[slot] != 1)
        UNROLLED (Index i = 0; i < prompt; i++)
            if (tokens[i] < vocab) marks[tokens[i]] = 1;
    for (Index i = prompt; i < end; i++)
        if (tokens[i] < vocab) marks[tokens[i]] += 2;
}

INLINE void apply(const Penalize *a, Index slot, Index at, Index count, Ints marks) {
    Floats x = splat(0), counts = __builtin_convertvector(marks >> 1, Floats);
    memcpy(&x, a->logits + at, count * sizeof(float));
    x = where(marks > 0, where(x > 0, x / a->repetition[slot], x * a->repetition[slot]), x);
    x = where(marks > 1, x - a->frequency[slot] * counts - a->presence[slot], x);
    memcpy(a->result + at, &x, count * sizeof(float));
}

void penalize(const Penalize *a, Team team) {
    Index whole = a->vocab / LANES, rest = a->vocab % LANES;
    Ints *marks = (Ints *)scratch(whole + 1);
    for (Index row; (row = take_ticket(team)) < a->rows;) {
        Index slot = a->slots[row], first = row * a->vocab;
        memset(marks, 0, (whole + 1) * sizeof(Ints));
        mark((int32_t *)marks, a, slot);
        for (Index v = 0; v < whole; v++) apply(a, slot, first + v * LANES, LANES, marks[v]);
        apply(a, slot, first + whole * LANES, rest, marks[whole]);
    }
}
