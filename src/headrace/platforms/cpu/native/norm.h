// The RMS norm of one row, rounded where the reference rounds.
#pragma once
#include "element.h"

// `y` may be `x`. `weight` holds floats if `wide`, and else Elements.
INLINE void normalize(Element *y, const Element *x, const void *weight, Index wide, Index size,
                      float eps) {
    Floats squares = {0};
    for (Index i = 0; i < size; i += LANES) {
        Floats part = load(x + i, size - i);
        squares += part * part;
    }
    float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
    for (Index i = 0; i < size; i += LANES) {
        Index left = size - i;
        Floats normed = load(x + i, left) * scale;
        if (wide) store(y + i, left, normed * load_floats((const float *)weight + i, left));
        else store(y + i, left, rounded(normed) * load((const Element *)weight + i, left));
    }
}
