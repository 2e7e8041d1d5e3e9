// Rows of logits with one label each.
//
// As in GatherElements, the labels may cover fewer rows than the logits have, and may count from the end.
#pragma once

#include "kernel.h"

typedef struct {
    Tensor logits, labels;
    size_t rows, classes;
    // Under label smoothing, the loss also reads each row's weighted mean log-probability. Otherwise these are NULL.
    const float *class_weights, *d_each;  // the latter by row: the gradient of each term of that mean
    float *means, weight_sum;
} Labelled;

// Reads the labels, and holds them to the shape of the logits, which is given.
Status *read_labels(Context *context, size_t index, Labelled *x);
Status *read_class_weights(Context *context, size_t index, Labelled *x);
Status *read_gradient_of_terms(Context *context, size_t index, Labelled *x);

// Puts the row's gradient in place of its logits. `dy` is that of the label's log-probability, which it returns.
float differentiate_row(const Labelled *x, ptrdiff_t place, float dy, float *logits);
