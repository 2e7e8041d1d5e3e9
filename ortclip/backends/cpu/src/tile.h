// The innermost loops of every matmul here: a few rows times packed panels of columns.
#pragma once

#include "formats.h"

// A tile is TILE_ROWS by two vectors: twelve accumulators, which take 12 of x86's registers and 24 of NEON's.
enum { TILE_ROWS = 6, MOST_COLUMNS = 32, CACHE_LINE = 64 };

// Memory that will be read soon: `runs` runs of `length` bytes, `step` bytes apart. Each tile asks for `pace` lines.
typedef struct {
    const char *run;
    size_t runs, length, step, done, pace;
} Upcoming;

// y[i][j] = start[i][j] + factor * (sum over k of a[i][k] * b[k][j]), for one row of tiles. `a` and b are words.
typedef struct {
    const float *a, *panels, *start;
    float *y, *copy;  // if there is a `copy`, the six neighbouring rows of `a` are packed into it on the way
    size_t rows, depth, columns;  // whole panels only
    size_t gap;                   // the words between them, if they are deeper than the strip
    ptrdiff_t a_row_step, a_depth_step, start_step, y_step;
    float factor;
    Upcoming *upcoming;  // two of them
} Strip;

typedef struct {
    // sums[i * stride + j] += a[i][offsets[k]] * panel[k * width + j], over k below `depth`
    void (*add)(const float *const *a, const ptrdiff_t *offsets, size_t depth, const float *panel, float *sums,
                size_t stride);
    void (*matmul)(const Strip *);
    size_t width;
    int in_pairs;
} Tile;

// Whether the processor multiplies bfloat16 itself. Elsewhere such operands are widened, which gives the same products.
EXPORTED int multiplies_bfloat16(void);
// All have the same width.
Tile tile_for(Format a, Format b);
// Begins a strip on these rows. They are copied to `spare`, unless they are the tile's words already.
Strip strip_of(Tile tile, Matrix a, size_t rows, size_t depth, float *spare);
// A strip with any number of rows, whose operands are in the cache already.
void matmul_rows(Tile tile, Strip strip, size_t rows);
