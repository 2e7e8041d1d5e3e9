// Elementwise operators on a few rows of a kernel's own memory.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Rows are computed in whole vectors of the widest kind, so each needs that much room past its end.
enum { WHOLE = 16 };

typedef struct {
    float *data;
    size_t row_step;
    size_t is_narrow;  // a row is one number, which it holds WHOLE times
} Sheet;

static inline Sheet sheet_from(Sheet x, size_t row, size_t column) {
    x.data += row * x.row_step + (x.is_narrow ? 0 : column);
    return x;
}

// The operation is one of operations.h, and always has three operands. `y` is not narrow.
void compute_sheet(int64_t operation, size_t rows, size_t columns, const Sheet operands[3], Sheet y);
void fill_sheet(Sheet y, size_t rows, size_t columns, float value);
