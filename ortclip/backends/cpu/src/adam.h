// The sweeps of Adam and LAMB as plain loops, which keep pace with memory. adam.py recognises them.
#pragma once

#include <stddef.h>

enum { NO_LOOP, ADAM, LAMB_MEASURE, LAMB_DESCEND, LOOP_COUNT };
enum { TENSOR_ROLES = 7, NUMBER_ROLES = 12, ROLES = TENSOR_ROLES + NUMBER_ROLES };

typedef union {
    float *all[TENSOR_ROLES];
    struct {
        float *w, *g, *m, *v, *next_w, *next_m, *next_v;
    };
} Tensors;

typedef union {
    float all[NUMBER_ROLES];
    struct {
        float gradient_factor, l2, beta1, m_gain, beta2, v_gain, m_correction, root_correction, eps, weight_decay, lr,
            ratio;
    };
} Factors;

// For each loop, a bit for each tensor that it uses.
extern const unsigned TENSORS_USED[LOOP_COUNT];

// LAMB_MEASURE adds to two sums: the squares of the weight, and those of the direction.
void run_loop(size_t loop, Factors k, Tensors t, size_t start, size_t end, double *sums);
