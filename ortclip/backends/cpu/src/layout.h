// Where the elements of a tensor lie, if it is read with its axes in another order.
#pragma once

#include "kernel.h"

// Last axis first. A leading axis that is broadcast has no stride.
typedef struct {
    size_t sizes[RANK];
    ptrdiff_t strides[RANK];
} Layout;

// As matmul.py writes it: what a tensor is rounded to, and where each axis is stored, both counted from the last.
typedef struct {
    int64_t rounding, places[RANK];
} View;

static inline int is_order(const int64_t *places, size_t rank) {
    unsigned seen = 0;
    for (size_t axis = 0; axis < RANK; axis++)
        if (axis < rank ? (size_t)places[axis] < rank : (size_t)places[axis] == axis) seen |= 1u << places[axis];
    return rank <= RANK && seen == (1u << RANK) - 1;
}

static inline Layout layout_of(const Tensor *x, const int64_t *places) {
    Layout stored, layout;
    for (size_t axis = 0, stride = 1; axis < RANK; stride *= stored.sizes[axis++])
        stored.sizes[axis] = size_from_end(x, axis), stored.strides[axis] = stride;
    for (size_t axis = 0; axis < RANK; axis++) {
        layout.sizes[axis] = stored.sizes[places[axis]];
        layout.strides[axis] = axis < 2 || layout.sizes[axis] != 1 ? stored.strides[places[axis]] : 0;
    }
    return layout;
}
