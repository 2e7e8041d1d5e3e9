// One element of Adam and LAMB, in the order of operations of their portable bodies.
#ifndef ORTCLIP_UPDATE_MATH_H
#define ORTCLIP_UPDATE_MATH_H

#include <math.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define PER_ELEMENT static inline __host__ __device__
#else
#define PER_ELEMENT static inline
#endif

// In the order of the operators' scalar inputs.
typedef struct {
    float gradient_factor, l2, beta1, m_gain, beta2, v_gain, m_correction, root_correction, eps, weight_decay, lr;
} Scalars;

enum { SCALAR_COUNT = sizeof(Scalars) / sizeof(float) };

PER_ELEMENT float true_gradient(Scalars k, float scaled, float w) { return scaled * k.gradient_factor + k.l2 * w; }

PER_ELEMENT float next_m(Scalars k, float m, float g) { return k.beta1 * m + k.m_gain * g; }

PER_ELEMENT float next_v(Scalars k, float v, float g) { return k.beta2 * v + k.v_gain * g * g; }

PER_ELEMENT float direction(Scalars k, float w, float m, float v) {
    return m * k.m_correction / (sqrtf(v) * k.root_correction + k.eps) + k.weight_decay * w;
}

PER_ELEMENT float trust_ratio(double weight_squares, double direction_squares) {
    if (!(weight_squares > 0 && direction_squares > 0)) return 1;
    return (float)fmin(sqrt(weight_squares) / sqrt(direction_squares), (double)3e38f);
}

#endif
