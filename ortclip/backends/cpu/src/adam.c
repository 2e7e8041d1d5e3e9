// The order of operations is that of the portable bodies.
#include "adam.h"

#include <math.h>

#include "kernel.h"
#include "sums.h"

enum { BLOCK = 1 << 10 };
enum { W = 1, G = 2, M = 4, V = 8, NEXT_W = 16, NEXT_M = 32, NEXT_V = 64 };

const unsigned TENSORS_USED[LOOP_COUNT] = {
    [ADAM] = W | G | M | V | NEXT_W | NEXT_M | NEXT_V,
    [LAMB_MEASURE] = W | G | M | V | NEXT_M | NEXT_V,
    [LAMB_DESCEND] = W | M | V | NEXT_W,
};

static inline float true_gradient(const Factors *k, float g, float w) { return g * k->gradient_factor + k->l2 * w; }

static inline float next_m(const Factors *k, float m, float g) { return k->beta1 * m + k->m_gain * g; }

static inline float next_v(const Factors *k, float v, float g) { return k->beta2 * v + k->v_gain * g * g; }

static inline float direction(const Factors *k, float w, float m, float v) {
    return m * k->m_correction / (sqrtf(v) * k->root_correction + k->eps) + k->weight_decay * w;
}

static void adam(Factors k, Tensors t, size_t start, size_t end) {
#pragma omp simd
    for (size_t i = start; i < end; i++) {
        float w = t.w[i], g = true_gradient(&k, t.g[i], w), m = next_m(&k, t.m[i], g), v = next_v(&k, t.v[i], g);
        t.next_m[i] = m;
        t.next_v[i] = v;
        t.next_w[i] = w - k.lr * direction(&k, w, m, v);
    }
}

static void lamb_moments(Factors k, Tensors t, size_t start, size_t end, float *directions) {
#pragma omp simd
    for (size_t i = start; i < end; i++) {
        float w = t.w[i], g = true_gradient(&k, t.g[i], w), m = next_m(&k, t.m[i], g), v = next_v(&k, t.v[i], g);
        t.next_m[i] = m;
        t.next_v[i] = v;
        directions[i - start] = direction(&k, w, m, v);
    }
}

static void lamb_measure(Factors k, Tensors t, size_t start, size_t end, double *sums) {
    float directions[BLOCK];
    for (; start < end; start += BLOCK) {
        size_t size = smaller(BLOCK, end - start);
        lamb_moments(k, t, start, start + size, directions);
        sums[0] += sum_of_squares(t.w + start, size);
        sums[1] += sum_of_squares(directions, size);
    }
}

// Here m and v are the new moments.
static void lamb_descend(Factors k, Tensors t, size_t start, size_t end) {
#pragma omp simd
    for (size_t i = start; i < end; i++) t.next_w[i] = t.w[i] - k.lr * (direction(&k, t.w[i], t.m[i], t.v[i]) * k.ratio);
}

void run_loop(size_t loop, Factors k, Tensors t, size_t start, size_t end, double *sums) {
    if (loop == ADAM) adam(k, t, start, end);
    else if (loop == LAMB_MEASURE) lamb_measure(k, t, start, end, sums);
    else lamb_descend(k, t, start, end);
}
