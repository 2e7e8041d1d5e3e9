#include "bounds.h"

#include <float.h>

#include "kernel.h"
#include "operations.h"

enum { LANES = 32, RUN = 4096 };

static Bounds just(float x) { return (Bounds){x, x}; }
static Bounds truth(int always, int never) { return (Bounds){!!always, !never}; }
static int holds_zero(Bounds x) { return x.low <= 0 && x.high >= 0; }

Bounds joined(Bounds a, Bounds b) { return (Bounds){lesser(a.low, b.low), greater(a.high, b.high)}; }

#define AT_CORNERS(a, operator, b)                                              \
    joined(joined(just(a.low operator b.low), just(a.low operator b.high)),     \
           joined(just(a.high operator b.low), just(a.high operator b.high)))

Bounds bounds_after(int64_t operation, Bounds a, Bounds b, Bounds c) {
    switch (operation) {
        case IDENTITY: return a;
        case NEG: return (Bounds){-a.high, -a.low};
        case TO_FLOAT16: return (Bounds){rounded_to_float16(a.low), rounded_to_float16(a.high)};
        case TO_BFLOAT16: return (Bounds){rounded_to_bfloat16(a.low), rounded_to_bfloat16(a.high)};
        case ADD: return AT_CORNERS(a, +, b);
        case SUB: return AT_CORNERS(a, -, b);
        case AND:
        case MUL: return (holds_zero(a) && !is_finite(b)) || (holds_zero(b) && !is_finite(a)) ? UNKNOWN : AT_CORNERS(a, *, b);
        case DIV: return holds_zero(b) ? UNKNOWN : AT_CORNERS(a, /, b);
        case TANH:
        case ERF:
        case SIGMOID: return isnan(a.low) ? UNKNOWN : (Bounds){-1, 1};
        case MIN: return isnan(a.low) || isnan(b.low) ? UNKNOWN : (Bounds){fminf(a.low, b.low), fminf(a.high, b.high)};
        case OR:
        case MAX: return isnan(a.low) || isnan(b.low) ? UNKNOWN : (Bounds){fmaxf(a.low, b.low), fmaxf(a.high, b.high)};
        case WHERE: return a.low > 0 ? b : is_zero(a) ? c : joined(b, c);
        case NOT: return (Bounds){1 - a.high, 1 - a.low};
        case IS_NAN: return truth(0, !isnan(a.low));
        case GREATER: return truth(a.low > b.high, a.high <= b.low);
        case LESS: return truth(a.high < b.low, a.low >= b.high);
        case AT_LEAST: return truth(a.low >= b.high, a.high < b.low);
        case AT_MOST: return truth(a.high <= b.low, a.low > b.high);
        case EQUAL: return truth(a.low == b.high && a.high == b.low, a.high < b.low || a.low > b.high);
        default: return UNKNOWN;
    }
}

// Twice as wide, which is far more than the sum's rounding can add.
Bounds bounds_of_sum(double magnitudes) {
    return 2 * magnitudes < FLT_MAX ? (Bounds){-2 * magnitudes, 2 * magnitudes} : UNKNOWN;
}

static Bounds scan(const float *x, ptrdiff_t row_step, size_t rows, size_t columns) {
    float low[LANES], high[LANES];
    size_t used = smaller(LANES, columns);
    for (size_t i = 0; i < LANES; i++) low[i] = high[i] = *x;
    for (size_t row = 0; row < rows; row++, x += row_step) {
        size_t first = 0;
        for (; first + LANES <= columns; first += LANES)
#pragma omp simd
            for (size_t i = 0; i < LANES; i++)
                low[i] = lesser(low[i], x[first + i]), high[i] = greater(high[i], x[first + i]);
        for (size_t i = 0; i < columns - first; i++)
            low[i] = lesser(low[i], x[first + i]), high[i] = greater(high[i], x[first + i]);
    }
    Bounds all = {low[0], high[0]};
    for (size_t i = 1; i < used; i++) all = (Bounds){lesser(all.low, low[i]), greater(all.high, high[i])};
    return all;
}

static Bounds scan_halves(Matrix m, size_t rows, size_t columns) {
    float run[RUN];
    Bounds all = just(widened(*(const uint16_t *)m.data));
    for (size_t row = 0, down = columns < RUN ? RUN / columns : 1; row < rows; row += down)
        for (size_t first = 0; first < columns; first += RUN) {
            size_t height = smaller(down, rows - row), width = smaller(RUN, columns - first);
            as_words(from(m, row, first), height, width, 0, run);
            all = joined(all, scan(run, 0, 1, height * width));
        }
    return all;
}

Bounds bounds_of(Matrix m, size_t rows, size_t columns) {
    if (!rows || !columns) return just(0);
    rows = m.row_step ? rows : 1, columns = m.column_step ? columns : 1;
    if (m.format == BFLOAT16) return m.row_step == 1 ? scan_halves(transposed(m), columns, rows) : scan_halves(m, rows, columns);
    Bounds all = just(*(const float *)m.data);
    if (m.column_step == 1) all = scan(m.data, m.row_step, rows, columns);
    else if (m.row_step == 1) all = scan(m.data, m.column_step, columns, rows);
    else
        for (size_t column = 0; column < columns; column++) all = joined(all, scan(from(m, 0, column).data, m.row_step, rows, 1));
    load_floats(m.format, &all.low, 1, &all.low), load_floats(m.format, &all.high, 1, &all.high);
    return all;
}
