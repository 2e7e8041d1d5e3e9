// The innermost loop of every product here: a few rows times a packed panel of columns.
#ifndef ORTCLIP_TILE_H
#define ORTCLIP_TILE_H

#include <stddef.h>

// A tile is TILE_ROWS by two vectors: twelve accumulators, which fit the registers of every processor.
// A panel of DEPTH rows stays in the first-level cache.
enum { TILE_ROWS = 6, MOST_COLUMNS = 32, DEPTH = 256 };

typedef struct {
    // sums[i * stride + j] += a[i][offsets[k]] * panel[k * width + j], over k below `depth`
    void (*add)(const float *const *a, const ptrdiff_t *offsets, size_t depth, const float *panel, float *sums,
                size_t stride);
    size_t width;
} Tile;

Tile widest_tile(void);

#endif
