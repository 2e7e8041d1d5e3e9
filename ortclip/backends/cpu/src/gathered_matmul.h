// Implicit GEMM: a matmul whose three operands are addressed through tables of offsets:
//
//     c[c.rows[i] + c.columns[j]] = bias[j] + sum over k of a[a.rows[i] + a.columns[k]] * b[b.rows[k] + b.columns[j]]
//
// A convolution, its transpose and its weight gradient are all this matmul, with no unfolded copy of the image.
#pragma once

#include "tile.h"

typedef struct {
    void *data;
    ptrdiff_t *rows, *columns;
    ptrdiff_t group_step;
} Gathered;

typedef struct {
    Gathered a, b, c;  // the first two are the tile's words
    Tile tile;
    Format format;  // of c
    const float *bias;  // or NULL
    size_t groups, rows, depth, columns;
} ImplicitGemm;

Status *implicit_gemm(Context *context, const ImplicitGemm *matmul);
