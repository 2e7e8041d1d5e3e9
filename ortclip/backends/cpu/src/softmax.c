#include "widths.h"

#include "softmax.h"

#include "kernel.h"
#include "vector_math.h"

// Rows go through each pass together: one short row alone would wait for its own results.
enum { TOGETHER = 8, STEP = 32 };

#define ADDED(a, b) ((a) + (b))
// C has no conditional operator for vectors. NaN in `a` is passed over.
#define LARGER(a, b) (__typeof__(a))((((a) > (b)) & (__typeof__((a) > (b)))(a)) | (~((a) > (b)) & (__typeof__((a) > (b)))(b)))

// Running results in whole vectors, which become one vector, then four numbers, then one.
#define DEFINE_FOLD(name, COMBINED, start)                                                                  \
    INLINE float name(float *x, size_t size) {                                                              \
        enum { lanes = VECTOR_LANES };                                                                      \
        Vector parts[STEP / lanes];                                                                         \
        for (size_t j = size; j % STEP; j++) x[j] = start;                                                  \
        for (size_t i = 0; i < STEP / lanes; i++) parts[i] = (Vector){0} + start;                           \
        for (size_t first = 0; first < size; first += STEP)                                                 \
            for (size_t i = 0; i < STEP / lanes; i++) parts[i] = COMBINED(((Vector *)(x + first))[i], parts[i]); \
        Vector all = parts[0];                                                                              \
        for (size_t i = 1; i < STEP / lanes; i++) all = COMBINED(parts[i], all);                            \
        Four four = {all[0], all[1], all[2], all[3]};                                                       \
        for (size_t i = 4; i < lanes; i += 4) four = COMBINED(((Four){all[i], all[i + 1], all[i + 2], all[i + 3]}), four); \
        four = COMBINED(((Four){four[2], four[3], four[0], four[1]}), four);                                \
        return (COMBINED(((Four){four[1], four[0], four[3], four[2]}), four))[0];                           \
    }

DEFINE_FOLD(sum_of_row, ADDED, 0.f)
DEFINE_FOLD(peak_of_row, LARGER, -INFINITY)

static void find_sums(Sheet x, size_t rows, size_t columns, float *sums) {
    for (size_t row = 0; row < rows; row++) sums[row] = sum_of_row(x.data + row * x.row_step, columns);
}

INLINE void weigh(Sheet x, size_t rows, size_t columns, const float *peaks, Sheet y) {
    size_t whole = parts(columns, STEP) * STEP;
    for (size_t row = 0; row < rows; row++, x.data += x.row_step, y.data += y.row_step) {
        float peak = peaks[row];
#pragma omp simd simdlen(WHOLE)
        for (size_t j = 0; j < whole; j++) y.data[j] = vector_weight(x.data[j] - peak);
    }
}

INLINE void divide(Sheet y, size_t rows, size_t columns, const float *sums) {
    for (size_t row = 0; row < rows; row++, y.data += y.row_step) {
        float scale = 1 / sums[row];
        for (size_t first = 0; first < columns; first += STEP)
            for (size_t i = 0; i < STEP; i++) y.data[first + i] *= scale;
    }
}

static void softmax(Sheet x, size_t rows, size_t columns, Sheet y, float *peaks, float *sums) {
    for (size_t row = 0; row < rows; row++) peaks[row] = peak_of_row(x.data + row * x.row_step, columns);
    weigh(x, rows, columns, peaks, y);
    find_sums(y, rows, columns, sums);
    divide(y, rows, columns, sums);
}

void sum_rows(Sheet x, size_t rows, size_t columns, Sheet y) {
    for (size_t first = 0; first < rows; first += TOGETHER) {
        float sums[TOGETHER];
        size_t count = smaller(TOGETHER, rows - first);
        find_sums(sheet_from(x, first, 0), count, columns, sums);
        for (size_t row = 0; row < count; row++)
            for (size_t i = 0; i < WHOLE; i++) sheet_from(y, first + row, 0).data[i] = sums[row];
    }
}

int softmax_rows(Sheet x, size_t rows, size_t columns, float hidden, Sheet y) {
    int holds = 1;
    for (size_t first = 0; first < rows; first += TOGETHER) {
        float peaks[TOGETHER], sums[TOGETHER];
        size_t count = smaller(TOGETHER, rows - first);
        softmax(sheet_from(x, first, 0), count, columns, sheet_from(y, first, 0), peaks, sums);
        for (size_t row = 0; row < count; row++) holds &= sums[row] > 0 && hidden - peaks[row] < LEAST_WEIGHED;
    }
    return holds;
}
