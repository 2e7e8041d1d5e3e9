// Transposes four rows of four floats in registers.
#ifndef ORTCLIP_TRANSPOSE_H
#define ORTCLIP_TRANSPOSE_H

#include "widths.h"

typedef VECTOR_OF(4) Four;

INLINE void transpose_four(const float *const from[4], float *const to[4]) {
    Four a = *(Four *)from[0], b = *(Four *)from[1], c = *(Four *)from[2], d = *(Four *)from[3];
    Four ab01 = {a[0], b[0], a[1], b[1]}, ab23 = {a[2], b[2], a[3], b[3]};
    Four cd01 = {c[0], d[0], c[1], d[1]}, cd23 = {c[2], d[2], c[3], d[3]};
    *(Four *)to[0] = (Four){ab01[0], ab01[1], cd01[0], cd01[1]};
    *(Four *)to[1] = (Four){ab01[2], ab01[3], cd01[2], cd01[3]};
    *(Four *)to[2] = (Four){ab23[0], ab23[1], cd23[0], cd23[1]};
    *(Four *)to[3] = (Four){ab23[2], ab23[3], cd23[2], cd23[3]};
}

#endif
