// y = start + factor * a b for matrices with any strides, and then perhaps Relu, on one thread.
//
// The order of each element's additions depends on the depth alone, so a product may be cut into blocks in any way.
#ifndef ORTCLIP_BLOCK_PRODUCT_H
#define ORTCLIP_BLOCK_PRODUCT_H

#include <stddef.h>

// A packed block of b stays in the second-level cache while all rows of a pass by.
#ifndef KC
#define KC 192
#define NC 384
#endif
#ifndef SPLIT
#define SPLIT 2
#endif
enum { BLOCK_DEPTH = KC, BLOCK_COLUMNS = NC };

typedef struct {
    float *data;
    ptrdiff_t row_step, column_step;
} Matrix;

typedef struct {
    Matrix a, b, start, y;  // the columns of the last two lie side by side; `start` may have no data
    size_t rows, depth, columns;
    float factor;
    int rectifies;
} Block;

static inline Matrix from(Matrix m, size_t row, size_t column) {
    if (m.data) m.data += row * m.row_step + column * m.column_step;
    return m;
}

// How many floats of scratch memory a block needs at most. It must start at a cache line.
size_t scratch_size(size_t depth, size_t columns);
// `next` is the block that this thread is likely to be given next, or NULL.
void multiply_block(const Block *block, const Block *next, float *scratch);

#endif
