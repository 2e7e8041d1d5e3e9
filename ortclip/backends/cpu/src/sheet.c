#include "widths.h"

#include "sheet.h"

#include "kernel.h"
#include "operations.h"

void compute_sheet(int64_t operation, size_t rows, size_t columns, const Sheet x[3], Sheet result) {
    size_t a_step = x[0].is_narrow ? 0 : WHOLE, b_step = x[1].is_narrow ? 0 : WHOLE, c_step = x[2].is_narrow ? 0 : WHOLE;
    for (size_t row = 0; row < rows; row++) {
        const float *a = x[0].data + row * x[0].row_step, *b = x[1].data + row * x[1].row_step;
        const float *c = x[2].data + row * x[2].row_step;
        float *y = result.data + row * result.row_step, *end = y + columns;
        switch (operation) {
// With a block in between, no compiler need fear that a store changes an operand.
#define CASE(name, formula)                                                            \
    case name:                                                                         \
        for (float block[WHOLE]; y < end; y += WHOLE, a += a_step, b += b_step, c += c_step) { \
            _Pragma("omp simd") for (size_t i = 0; i < WHOLE; i++) block[i] = formula; \
            memcpy(y, block, sizeof block);                                            \
        }                                                                              \
        break;
            OPERATIONS(CASE)
        }
    }
}

void fill_sheet(Sheet y, size_t rows, size_t columns, float value) {
    for (size_t row = 0; row < rows; row++, y.data += y.row_step)
        for (size_t first = 0; first < columns; first += WHOLE)
            for (size_t i = 0; i < WHOLE; i++) y.data[first + i] = value;
}
