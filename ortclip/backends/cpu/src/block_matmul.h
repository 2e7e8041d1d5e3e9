// Blocked matmul on one thread: y = start + factor * a b for any strides, and then perhaps Relu.
//
// The order of each element's additions depends on the depth alone, so a matmul may be cut into blocks in any way.
#pragma once

#include <stddef.h>

// A packed block of b is about the size of the second-level cache, and all rows of a pass by it.
enum { BLOCK_DEPTH = 384, BLOCK_COLUMNS = 384 };

typedef struct {
    float *data;
    ptrdiff_t row_step, column_step;
} Matrix;

typedef struct {
    Matrix a, b, start, y;  // the columns of the last two lie side by side; `start` may have no data
    size_t rows, depth, columns;  // at most BLOCK_COLUMNS
    float factor;
    int rectifies;
} Block;

static inline Matrix from(Matrix m, size_t row, size_t column) {
    if (m.data) m.data += row * m.row_step + column * m.column_step;
    return m;
}

static inline Matrix transposed(Matrix m) { return (Matrix){m.data, m.column_step, m.row_step}; }

// Lays b out as a Strip's panels. The last is filled up with zeros.
void pack_panels(Matrix b, size_t depth, size_t columns, float *to);

// One thread's packed part of b. It serves the next block too, if that has the same part.
typedef struct Scratch Scratch;

// Emptied for a new matmul, or NULL if there is no memory. A thread keeps it: freeing that much is slow.
Scratch *own_scratch(void);
// `next` is the block that this thread is likely to be given next. It has no rows if there is none.
void matmul_block(const Block *block, const Block *next, Scratch *scratch);
