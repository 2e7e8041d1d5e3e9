// Mixed precision: how numbers lie in memory, and their way to and from the float32 in which kernels compute.
#pragma once

#include "kernel.h"

// The two in the middle are floats that are rounded to 16 bits whenever a kernel reads or writes them.
typedef enum { FLOAT32, AS_FLOAT16, AS_BFLOAT16, BFLOAT16 } Format;

// `rounding` is ONNX's number for a 16-bit type, or 0.
static inline Format format_of(int type, int64_t rounding) {
    if (type == ELEMENT_BFLOAT16) return BFLOAT16;
    return rounding == ELEMENT_BFLOAT16 ? AS_BFLOAT16 : rounding == ELEMENT_FLOAT16 ? AS_FLOAT16 : FLOAT32;
}

static inline int holds_floats(const Tensor *x) { return x->type == ELEMENT_FLOAT || x->type == ELEMENT_BFLOAT16; }
static inline ptrdiff_t bytes_of(Format format) { return format == BFLOAT16 ? 2 : 4; }
static inline void *element(const void *data, Format format, ptrdiff_t index) {
    return (char *)data + index * bytes_of(format);
}

typedef struct {
    void *data;
    ptrdiff_t row_step, column_step;
    Format format;
} Matrix;

static inline Matrix from(Matrix m, size_t row, size_t column) {
    if (m.data) m.data = element(m.data, m.format, row * m.row_step + column * m.column_step);
    return m;
}

static inline Matrix transposed(Matrix m) { return (Matrix){m.data, m.column_step, m.row_step, m.format}; }

void load_floats(Format format, const void *source, size_t count, float *to);
// If the format has floats, this may be done in place.
void store_floats(Format format, const float *source, size_t count, void *to);

// A tile multiplies words of 32 bits. A word is a float, or a pair of bfloat16 numbers whose products it adds up.
static inline size_t words_for(size_t depth, int in_pairs) { return in_pairs ? parts(depth, 2) : depth; }
// With no `second`, zeros take its place.
void pair_up(Format format, const void *first, const void *second, size_t count, float *words);
// The matrix as a tile reads it, with neighbouring rows as pairs. It is copied to `spare`, unless it lies so already.
Matrix as_words(Matrix m, size_t depth, size_t columns, int in_pairs, float *spare);
