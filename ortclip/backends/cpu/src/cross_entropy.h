// Rows of logits with one label each.
//
// As in GatherElements, the labels may cover fewer rows than the logits have, and may count from the end.
#ifndef ORTCLIP_CROSS_ENTROPY_H
#define ORTCLIP_CROSS_ENTROPY_H

#include "kernel.h"

typedef struct {
    Tensor logits, labels;
    size_t rows, classes;
} Labelled;

// Reads the labels, and holds them to the shape of the logits, which is given.
Status *read_labels(Context *context, size_t index, Labelled *x);
// The row's place among the labels, or -1.
ptrdiff_t place_of(const Labelled *x, size_t row);
// Puts the row's gradient in place of its logits. `dy` is that of the label's log-probability, which it returns.
float differentiate_row(const Labelled *x, ptrdiff_t place, float dy, float *logits);

#endif
