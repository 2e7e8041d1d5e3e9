#include "gathered_product.h"

#include <string.h>

// A tile is TILE_ROWS by two vectors: twelve accumulators, which fit the registers of every processor.
enum { TILE_ROWS = 6, MOST_COLUMNS = 32, MOST_ROWS = 64 * TILE_ROWS, DEPTH = 256, FEWEST_TASKS = 8 };

typedef void Tile(const float *const *a, const ptrdiff_t *offsets, size_t depth, const float *panel, float *sums);

#if defined(__clang__)
#pragma STDC FP_CONTRACT ON
#define CONTRACTED
#else
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#endif

#define EACH_ROW(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5)
#define START_ROW(i) const float *row##i = a[i]; Vector left##i = {0}, right##i = {0};
#define ADD_TO_ROW(i) left##i += row##i[at] * left, right##i += row##i[at] * right;
#define STORE_ROW(i) ((Vector *)sums)[2 * i] += left##i, ((Vector *)sums)[2 * i + 1] += right##i;
#define DEFINE_TILE(name, lanes, attributes)                                                                    \
    attributes CONTRACTED static void name(const float *const *a, const ptrdiff_t *offsets, size_t depth,      \
                                           const float *panel, float *sums) {                                  \
        typedef float Vector __attribute__((vector_size(lanes * sizeof(float)), may_alias));                   \
        EACH_ROW(START_ROW)                                                                                     \
        for (size_t k = 0; k < depth; k++) {                                                                    \
            Vector left = ((const Vector *)panel)[2 * k], right = ((const Vector *)panel)[2 * k + 1];           \
            ptrdiff_t at = offsets[k];                                                                          \
            EACH_ROW(ADD_TO_ROW)                                                                                \
        }                                                                                                       \
        EACH_ROW(STORE_ROW)                                                                                     \
    }

DEFINE_TILE(tile_of_4, 4, )
#ifdef __x86_64__
DEFINE_TILE(tile_of_8, 8, __attribute__((target("avx2,fma"))))
DEFINE_TILE(tile_of_16, 16, __attribute__((target("avx512f"))))
#endif

typedef struct {
    const Product *product;
    Tile *tile;
    size_t width, block_rows, row_blocks, panels;
} Plan;

static void pack(const float *b, const Gathered *of, size_t first, size_t depth, const ptrdiff_t *columns,
                 size_t count, size_t width, float *panel) {
    const ptrdiff_t *rows = of->rows + first;
    size_t j = 0;
    for (; j + 4 <= count; j += 4) {
        const float *b0 = b + columns[j], *b1 = b + columns[j + 1], *b2 = b + columns[j + 2], *b3 = b + columns[j + 3];
        for (size_t k = 0; k < depth; k++) {
            float four[4] = {b0[rows[k]], b1[rows[k]], b2[rows[k]], b3[rows[k]]};
            memcpy(panel + k * width + j, four, sizeof four);
        }
    }
    for (; j < count; j++)
        for (size_t k = 0; k < depth; k++) panel[k * width + j] = b[columns[j] + rows[k]];
}

static void multiply_block(void *work, size_t task) {
    const Plan *plan = work;
    const Product *p = plan->product;
    size_t width = plan->width, group = task / plan->panels / plan->row_blocks;
    size_t row = task / plan->panels % plan->row_blocks * plan->block_rows, column = task % plan->panels * width;
    size_t rows = smaller(plan->block_rows, p->rows - row), columns = smaller(width, p->columns - column);
    _Alignas(64) float panel[DEPTH * MOST_COLUMNS], sums[MOST_ROWS * MOST_COLUMNS];
    const float *a[MOST_ROWS];
    // A last tile that is not full repeats the last row, and those sums are not stored.
    for (size_t i = 0; i < plan->block_rows; i++)
        a[i] = p->a.data + group * p->a.group_step + p->a.rows[row + smaller(i, rows - 1)];
    memset(sums, 0, plan->block_rows * width * sizeof *sums);
    if (columns < width) memset(panel, 0, smaller(DEPTH, p->depth) * width * sizeof *panel);

    for (size_t k = 0; k < p->depth; k += DEPTH) {
        size_t depth = smaller(DEPTH, p->depth - k);
        pack(p->b.data + group * p->b.group_step, &p->b, k, depth, p->b.columns + column, columns, width, panel);
        for (size_t i = 0; i < rows; i += TILE_ROWS) plan->tile(a + i, p->a.columns + k, depth, panel, sums + i * width);
    }
    for (size_t j = 0; j < columns; j++) {
        float *c = p->c.data + group * p->c.group_step + p->c.columns[column + j];
        float bias = p->bias ? p->bias[group * p->columns + column + j] : 0;
        for (size_t i = 0; i < rows; i++) c[p->c.rows[row + i]] = sums[i * width + j] + bias;
    }
}

Status *multiply(Context *context, const Product *p) {
    if (!p->rows || !p->columns) return NULL;
    Plan plan = {p, tile_of_4, 8};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) plan = (Plan){p, tile_of_16, 32};
    else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) plan = (Plan){p, tile_of_8, 16};
#endif
    plan.panels = parts(p->columns, plan.width);
    // Long blocks spread the cost of packing; but a small product is cut finer, so that every thread has work.
    size_t blocks = parts(p->rows, MOST_ROWS), wanted = parts(FEWEST_TASKS, p->groups * plan.panels);
    plan.block_rows = parts(parts(p->rows, blocks > wanted ? blocks : wanted), TILE_ROWS) * TILE_ROWS;
    plan.row_blocks = parts(p->rows, plan.block_rows);
    size_t effort = p->groups * p->rows * p->columns * (1 + p->depth / 16);
    return parallel_for(context, multiply_block, p->groups * plan.row_blocks * plan.panels, effort, &plan);
}
