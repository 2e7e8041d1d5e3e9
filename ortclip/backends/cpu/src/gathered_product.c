#include "gathered_product.h"

#include <string.h>

#include "tile.h"

// A panel of DEPTH rows stays in the first-level cache.
enum { DEPTH = 256, MOST_ROWS = 64 * TILE_ROWS, FEWEST_TASKS = 8 };

typedef struct {
    const Product *product;
    Tile tile;
    size_t block_rows, row_blocks, panels;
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
    size_t width = plan->tile.width, group = task / plan->panels / plan->row_blocks;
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
        for (size_t i = 0; i < rows; i += TILE_ROWS)
            plan->tile.add(a + i, p->a.columns + k, depth, panel, sums + i * width, width);
    }
    for (size_t j = 0; j < columns; j++) {
        float *c = p->c.data + group * p->c.group_step + p->c.columns[column + j];
        float bias = p->bias ? p->bias[group * p->columns + column + j] : 0;
        for (size_t i = 0; i < rows; i++) c[p->c.rows[row + i]] = sums[i * width + j] + bias;
    }
}

Status *multiply(Context *context, const Product *p) {
    if (!p->rows || !p->columns) return NULL;
    Plan plan = {p, widest_tile()};
    plan.panels = parts(p->columns, plan.tile.width);
    // Long blocks spread the cost of packing; but a small product is cut finer, so that every thread has work.
    size_t blocks = parts(p->rows, MOST_ROWS), wanted = parts(FEWEST_TASKS, p->groups * plan.panels);
    plan.block_rows = parts(parts(p->rows, blocks > wanted ? blocks : wanted), TILE_ROWS) * TILE_ROWS;
    plan.row_blocks = parts(p->rows, plan.block_rows);
    size_t effort = p->groups * p->rows * p->columns * (1 + p->depth / 16);
    return parallel_for(context, multiply_block, p->groups * plan.row_blocks * plan.panels, effort, &plan);
}
