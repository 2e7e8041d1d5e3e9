// Blocked matmul on one thread: y = start + factor * a b for any strides, then perhaps Relu, and the rounding of y.
//
// The order of each element's additions depends on the depth alone, so a matmul may be cut into blocks in any way.
#pragma once

#include "tile.h"

// A packed block of b is about the size of the second-level cache, and all rows of a pass by it.
enum { BLOCK_DEPTH = 384, BLOCK_COLUMNS = 384 };
// Of a block that is deeper than that, in words, and whose result is bfloat16. Its sums wait in a thread's own memory.
enum { MOST_WAITING_ROWS = 128 * TILE_ROWS };

typedef struct {
    Matrix a, b, start, y;  // the columns of the last two lie side by side; `start` has floats or no data
    size_t rows, depth, columns;  // at most BLOCK_COLUMNS
    float factor;
    int rectifies;
} Block;

// Lays b out as a Strip's panels. The last is filled up with zeros.
void pack_panels(Tile tile, Matrix b, size_t depth, size_t columns, float *to);

// One thread's packed part of b. It serves the next block too, if that has the same part.
typedef struct Scratch Scratch;

// Emptied for a new matmul, or NULL if there is no memory. A thread keeps it: freeing that much is slow.
Scratch *own_scratch(void);
// `next` is the block that this thread is likely to be given next. It has no rows if there is none.
void matmul_block(const Block *block, const Block *next, Scratch *scratch);
