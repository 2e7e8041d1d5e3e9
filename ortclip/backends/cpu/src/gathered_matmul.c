#include "gathered_matmul.h"

#include <string.h>

#include "transpose.h"
#include "vector_math.h"

// A panel of DEPTH rows stays in the first-level cache.
enum { DEPTH = 256, MOST_ROWS = 64 * TILE_ROWS, FEWEST_TASKS = 8 };

typedef struct {
    const ImplicitGemm *matmul;
    size_t block_rows, row_blocks, panels;
} Plan;

// Whether the next four of so many offsets are neighbours. Those move as one vector.
static int run_of_four(const ptrdiff_t *offsets, size_t count) {
    return count >= 4 && offsets[1] == offsets[0] + 1 && offsets[2] == offsets[0] + 2 && offsets[3] == offsets[0] + 3;
}

// Four columns at a time, from top to bottom. A whole row's elements may all fall in one cache set.
static void pack(const float *b, const ptrdiff_t *rows, size_t depth, const ptrdiff_t *columns, size_t count,
                 size_t width, float *panel) {
    size_t runs[DEPTH], singles[DEPTH], run_count = 0, single_count = 0, j = 0;
    for (size_t k = 0; k < depth;)
        if (run_of_four(rows + k, depth - k)) runs[run_count++] = k, k += 4;
        else singles[single_count++] = k++;
    for (; j + 4 <= count; j += 4) {
        const float *x[] = {b + columns[j], b + columns[j + 1], b + columns[j + 2], b + columns[j + 3]};
        for (size_t i = 0; i < run_count; i++) {
            ptrdiff_t at = rows[runs[i]];
            float *y = panel + runs[i] * width + j;
            if (j + 8 <= count) __builtin_prefetch(b + columns[j + 4 + i % 4] + at);
            transpose_four((const float *[]){x[0] + at, x[1] + at, x[2] + at, x[3] + at},
                           (float *[]){y, y + width, y + 2 * width, y + 3 * width});
        }
        for (size_t i = 0; i < single_count; i++) {
            ptrdiff_t at = rows[singles[i]];
            *(Four *)(panel + singles[i] * width + j) = (Four){x[0][at], x[1][at], x[2][at], x[3][at]};
        }
    }
    for (; j < count; j++)
        for (size_t k = 0; k < depth; k++) panel[k * width + j] = b[rows[k] + columns[j]];
}

// The numbers have been rounded.
INLINE void put(Format format, void *c, ptrdiff_t at, const float *x, size_t count) {
    for (size_t i = 0; format == BFLOAT16 && i < count; i++) ((uint16_t *)c)[at + i] = bits_of(x[i]) >> 16;
    if (format != BFLOAT16) memcpy((float *)c + at, x, count * sizeof *x);
}

// Of the columns from one on, four if there are as many. Returns their number.
INLINE size_t store(const float *sums, size_t width, const ptrdiff_t *rows, size_t row_count, Format format, void *c,
                    const ptrdiff_t *columns, size_t count) {
    count = count < 4 ? 1 : 4;
    for (size_t i = 0, height; i < row_count; i += height, sums += height * width) {
        float y[4][4];
        height = count == 4 && run_of_four(rows + i, row_count - i) ? 4 : 1;
        if (height == 4) {
            transpose_four((const float *[]){sums, sums + width, sums + 2 * width, sums + 3 * width},
                           (float *[]){y[0], y[1], y[2], y[3]});
            for (size_t j = 0; j < 4; j++) put(format, c, rows[i] + columns[j], y[j], 4);
        } else {
            for (size_t j = 0; j < count; j++) put(format, c, rows[i] + columns[j], sums + j, 1);
        }
    }
    return count;
}

static void run_block(void *work, size_t task) {
    const Plan *plan = work;
    const ImplicitGemm *p = plan->matmul;
    size_t width = p->tile.width, group = task / plan->panels / plan->row_blocks;
    size_t row = task / plan->panels % plan->row_blocks * plan->block_rows, column = task % plan->panels * width;
    size_t rows = smaller(plan->block_rows, p->rows - row), columns = smaller(width, p->columns - column);
    _Alignas(64) float panel[DEPTH * MOST_COLUMNS], sums[MOST_ROWS * MOST_COLUMNS];
    const float *a[MOST_ROWS], *b = (const float *)p->b.data + group * p->b.group_step;
    // A last tile that is not full repeats the last row, and those sums are not stored.
    for (size_t i = 0; i < plan->block_rows; i++)
        a[i] = (const float *)p->a.data + group * p->a.group_step + p->a.rows[row + smaller(i, rows - 1)];
    memset(sums, 0, plan->block_rows * width * sizeof *sums);
    if (columns < width) memset(panel, 0, smaller(DEPTH, p->depth) * width * sizeof *panel);

    for (size_t k = 0; k < p->depth; k += DEPTH) {
        size_t depth = smaller(DEPTH, p->depth - k);
        pack(b, p->b.rows + k, depth, p->b.columns + column, columns, width, panel);
        for (size_t i = 0; i < rows; i += TILE_ROWS)
            p->tile.add(a + i, p->a.columns + k, depth, panel, sums + i * width, width);
    }
    for (size_t i = 0; p->bias && i < rows; i++)
        for (size_t j = 0; j < columns; j++) sums[i * width + j] += p->bias[group * p->columns + column + j];
    store_floats(p->format == BFLOAT16 ? AS_BFLOAT16 : p->format, sums, rows * width, sums);
    void *c = element(p->c.data, p->format, group * p->c.group_step);
    const ptrdiff_t *c_rows = p->c.rows + row, *c_columns = p->c.columns + column;
    for (size_t j = 0; j < columns;)
        j += p->format == BFLOAT16 ? store(sums + j, width, c_rows, rows, BFLOAT16, c, c_columns + j, columns - j)
                                   : store(sums + j, width, c_rows, rows, FLOAT32, c, c_columns + j, columns - j);
}

Status *implicit_gemm(Context *context, const ImplicitGemm *p) {
    if (!p->rows || !p->columns) return NULL;
    Plan plan = {p};
    plan.panels = parts(p->columns, p->tile.width);
    // Long blocks spread the cost of packing; but a small matmul is cut finer, so that every thread has work.
    size_t blocks = parts(p->rows, MOST_ROWS), wanted = parts(FEWEST_TASKS, p->groups * plan.panels);
    plan.block_rows = parts(parts(p->rows, blocks > wanted ? blocks : wanted), TILE_ROWS) * TILE_ROWS;
    plan.row_blocks = parts(p->rows, plan.block_rows);
    size_t effort = p->groups * p->rows * p->columns * (1 + p->depth / 16);
    return parallel_for(context, run_block, p->groups * plan.row_blocks * plan.panels, effort, &plan);
}
