// The products of a linear layer whose weights change at every step: y = a b + bias, with either operand transposed.
//
// Inputs: the settings, a, b and an optional bias. Untransposed, `a` may have any number of leading axes.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "tile.h"

// A block of rows stays in the second-level cache. Its rows are padded, so that they fall in different cache sets.
enum { MOST_ROWS = 44 * TILE_ROWS, ROW_LENGTH = DEPTH + 16, MOST_PANELS = 96 };

typedef struct {
    int64_t a_transposed, b_transposed, threads;
} Settings;

typedef struct {
    Settings settings;
    const float *a, *b, *bias;
    float *y;
    Tile tile;
    size_t rows, depth, columns, block_rows, block_columns, column_blocks;
    atomic_int starved;
} Work;

typedef struct {
    _Alignas(64) float panel[DEPTH * MOST_COLUMNS];
    float edge[TILE_ROWS * MOST_COLUMNS];
    const float *a[MOST_ROWS];
    ptrdiff_t offsets[DEPTH];
    float block[];
} Buffers;

static void pack_rows(const Work *w, size_t row, size_t rows, size_t k, size_t depth, Buffers *to) {
    if (!w->settings.a_transposed) {
        for (size_t i = 0; i < rows; i++)
            to->a[i] = memcpy(to->block + i * ROW_LENGTH, w->a + (row + i) * w->depth + k, depth * sizeof(float));
    } else {  // each tile's rows are interleaved
        for (size_t d = 0; d < depth; d++) {
            const float *from = w->a + (k + d) * w->rows + row;
            size_t i = 0;
            for (; i + TILE_ROWS <= rows; i += TILE_ROWS) {
                __builtin_prefetch(from + 4 * w->rows + i);
                memcpy(to->block + i * ROW_LENGTH + d * TILE_ROWS, from + i, TILE_ROWS * sizeof(float));
            }
            if (i < rows) memcpy(to->block + i * ROW_LENGTH + d * TILE_ROWS, from + i, (rows - i) * sizeof(float));
        }
        for (size_t i = 0; i < rows; i++) to->a[i] = to->block + (i - i % TILE_ROWS) * ROW_LENGTH + i % TILE_ROWS;
    }
    for (size_t i = rows; i % TILE_ROWS; i++) to->a[i] = to->a[0];  // their sums are not stored
}

static void pack_panel(const Work *w, size_t column, size_t columns, size_t k, size_t depth, float *panel) {
    size_t width = w->tile.width, j = 0;
    if (columns < width) memset(panel, 0, depth * width * sizeof *panel);
    if (!w->settings.b_transposed) {
        for (size_t d = 0; d < depth; d++) {
            const float *from = w->b + (k + d) * w->columns + column;
            for (j = 0; j + 8 <= columns; j += 8) memcpy(panel + d * width + j, from + j, 8 * sizeof *panel);
            for (; j < columns; j++) panel[d * width + j] = from[j];
        }
        return;
    }
    const float *from = w->b + column * w->depth + k;
    for (; j + 4 <= columns; j += 4, from += 4 * w->depth)
        for (size_t d = 0; d < depth; d++) {
            float four[4] = {from[d], from[w->depth + d], from[2 * w->depth + d], from[3 * w->depth + d]};
            memcpy(panel + d * width + j, four, sizeof four);
        }
    for (; j < columns; j++, from += w->depth)
        for (size_t d = 0; d < depth; d++) panel[d * width + j] = from[d];
}

// Asks for a few of the next panel's cache lines, so that they arrive while this panel is multiplied.
static void prefetch_panel(const Work *w, size_t column, size_t k, size_t first, size_t count) {
    size_t per_line = 16, lines_per_row = w->settings.b_transposed ? DEPTH / per_line : parts(w->tile.width, per_line);
    size_t stride = w->settings.b_transposed ? w->depth : w->columns;
    const float *start = w->b + (w->settings.b_transposed ? column * stride + k : k * stride + column);
    size_t shift = __builtin_ctzl(lines_per_row), end = smaller(first + count, DEPTH * parts(w->tile.width, per_line));
    for (size_t line = first; line < end; line++)
        __builtin_prefetch(start + (line >> shift) * stride + (line & (lines_per_row - 1)) * per_line, 0, 2);
}

static void start_sums(const Work *w, float *y, size_t rows, size_t column, size_t columns) {
    for (size_t i = 0; i < rows; i++, y += w->columns)
        if (w->bias) memcpy(y, w->bias + column, columns * sizeof *y);
        else memset(y, 0, columns * sizeof *y);
}

static void add_tile(const Work *w, Buffers *from, size_t first, size_t rows, size_t columns, size_t depth, float *y) {
    size_t width = w->tile.width;
    if (rows >= TILE_ROWS && columns == width) {
        w->tile.add(from->a + first, from->offsets, depth, from->panel, y, w->columns);
        return;
    }
    memset(from->edge, 0, TILE_ROWS * width * sizeof *y);
    w->tile.add(from->a + first, from->offsets, depth, from->panel, from->edge, width);
    for (size_t i = 0; i < smaller(rows, TILE_ROWS); i++)
        for (size_t j = 0; j < columns; j++) y[i * w->columns + j] += from->edge[i * width + j];
}

static void multiply_block(void *work, size_t task) {
    Work *w = work;
    size_t row = task / w->column_blocks * w->block_rows, rows = smaller(w->block_rows, w->rows - row);
    size_t first = task % w->column_blocks * w->block_columns, end = smaller(first + w->block_columns, w->columns);
    Buffers *buffers = aligned_alloc(64, parts(sizeof(Buffers) + w->block_rows * ROW_LENGTH * sizeof(float), 64) * 64);
    if (!buffers) {
        w->starved = 1;
        return;
    }
    for (size_t d = 0; d < DEPTH; d++) buffers->offsets[d] = w->settings.a_transposed ? d * TILE_ROWS : d;
    start_sums(w, w->y + row * w->columns + first, rows, first, end - first);
    for (size_t k = 0; k < w->depth; k += DEPTH) {
        size_t depth = smaller(DEPTH, w->depth - k), lines = w->tile.width / 2;
        pack_rows(w, row, rows, k, depth, buffers);
        for (size_t column = first; column < end; column += w->tile.width) {
            size_t columns = smaller(w->tile.width, end - column);
            pack_panel(w, column, columns, k, depth, buffers->panel);
            for (size_t i = 0; i < rows; i += TILE_ROWS) {
                prefetch_panel(w, column + columns, k, i / TILE_ROWS * lines, lines);
                add_tile(w, buffers, i, rows - i, columns, depth, w->y + (row + i) * w->columns + column);
            }
        }
    }
    free(buffers);
}

// Each block packs its own operands, so blocks are as large as the caches and the number of threads allow.
static size_t cut_into_blocks(Work *w, size_t effort) {
    size_t threads = effort < FEWEST_PARALLEL_ELEMENTS || w->settings.threads < 1 ? 1 : w->settings.threads;
    size_t down = parts(w->rows, MOST_ROWS), across = parts(w->columns, MOST_PANELS * w->tile.width);
    while (down * across % threads && down * across < 8 * threads)
        ++*(w->rows / down > w->columns / across ? &down : &across);
    w->block_rows = parts(parts(w->rows, down), TILE_ROWS) * TILE_ROWS;
    w->block_columns = parts(parts(w->columns, across), w->tile.width) * w->tile.width;
    w->column_blocks = parts(w->columns, w->block_columns);
    return parts(w->rows, w->block_rows) * w->column_blocks;
}

static Status *linear(Context *context) {
    size_t inputs;
    Tensor settings, a, b, bias = {0};
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(read_input(context, 0, &settings));
    TRY(read_input(context, 1, &a));
    TRY(read_input(context, 2, &b));
    if (inputs > 3) TRY(read_input(context, 3, &bias));
    if (settings.size * sizeof(int64_t) != sizeof(Settings)) return invalid("ortclip: a product's settings are invalid");
    Work w = {*(const Settings *)settings.data, a.data, b.data, bias.data, NULL, widest_tile(), 1};
    int flipped = !!w.settings.b_transposed;
    if (b.rank != 2 || a.rank < 2 || (w.settings.a_transposed && a.rank != 2))
        return invalid("ortclip: a product's operands have the wrong rank");
    Tensor y = a;
    if (w.settings.a_transposed) y.dims[0] = a.dims[1], y.dims[1] = a.dims[0];
    w.depth = y.dims[y.rank - 1], w.columns = y.dims[y.rank - 1] = b.dims[!flipped];
    if (w.depth != (size_t)b.dims[flipped] || (inputs > 3 && bias.size != w.columns))
        return invalid("ortclip: the shapes of a product's operands do not fit");
    for (size_t axis = 0; axis + 1 < y.rank; axis++) w.rows *= y.dims[axis];
    TRY(make_output(context, 0, &y));
    w.y = y.data;
    if (!w.rows || !w.columns) return NULL;
    size_t effort = w.rows * w.columns * (1 + w.depth / 16), tasks = cut_into_blocks(&w, effort);
    TRY(parallel_for(context, multiply_block, tasks, effort, &w));
    return w.starved ? out_of_memory() : NULL;
}

const Kernel LINEAR = {"Linear", linear, {ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
