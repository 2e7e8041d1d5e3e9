#include "widths.h"

#include "block_matmul.h"

#include <pthread.h>
#include <string.h>

#include "transpose.h"

// Rows of a transposed a that are fetched together: a whole number of tiles and of cache lines.
enum { BAND = 8 * TILE_ROWS };
// A part of b that is converted at once has this many words in each row or in each column.
enum { PART = MOST_COLUMNS };

struct Scratch {
    Block packed;
    _Alignas(CACHE_LINE) float rows[TILE_ROWS * BLOCK_DEPTH], panels[BLOCK_DEPTH * BLOCK_COLUMNS];
    // In 16 bits: a band of a as words, a strip of y before it is rounded, and the sums that wait.
    float band[BAND * BLOCK_DEPTH], strip[TILE_ROWS * BLOCK_COLUMNS], sums[MOST_WAITING_ROWS * BLOCK_COLUMNS];
};

static const float ZEROS[BLOCK_COLUMNS];

// to[k * width + j] = m[k][j] for a panel as wide as a tile, which has `group` words, then the next panel.
static void pack(Matrix m, size_t depth, size_t columns, size_t group, float *to) {
    enum { width = 2 * VECTOR_LANES };
    size_t whole = columns / width * width, packed = 0;
    const float *data = m.data;
    if (m.column_step == 1) {
        for (size_t first = 0; first < depth; first += 8)  // row by row, all writes might fall in one cache set
            for (size_t j = 0; j < whole; j += width)
                for (size_t k = first; k < smaller(first + 8, depth); k++) {
                    if (k + 8 < depth) __builtin_prefetch(data + (k + 8) * m.row_step + j);
                    memcpy(to + j / width * group + k * width, data + k * m.row_step + j, width * sizeof *to);
                }
        packed = depth;
    } else if (m.row_step == 1) {
        packed = depth / 4 * 4;
        for (size_t j = 0; j < whole; j += 4)
            for (size_t k = 0; k < packed; k += 4) {
                const float *x = data + j * m.column_step + k;
                if (j + 8 <= whole) __builtin_prefetch(x + (4 + k / 4 % 4) * m.column_step);
                float *y = to + j / width * group + j % width + k * width;
                transpose_four((const float *[]){x, x + m.column_step, x + 2 * m.column_step, x + 3 * m.column_step},
                               (float *[]){y, y + width, y + 2 * width, y + 3 * width});
            }
    }
    if (whole < columns) memset(to + whole / width * group, 0, depth * width * sizeof *to);
    for (size_t j = packed < depth ? 0 : whole; j < columns; j++)
        for (size_t k = j < whole ? packed : 0; k < depth; k++)
            to[j / width * group + j % width + k * width] = data[k * m.row_step + j * m.column_step];
}

void pack_panels(Tile tile, Matrix b, size_t depth, size_t columns, float *to) {
    size_t numbers = 1 + tile.in_pairs, words = parts(depth, numbers), group = words * tile.width;
    if (b.format == FLOAT32) {
        pack(b, depth, columns, group, to);
        return;
    }
    _Alignas(CACHE_LINE) float spare[PART * BLOCK_DEPTH / 2];
    size_t down = b.column_step == 1 ? PART / 2 : BLOCK_DEPTH / 2, across = b.column_step == 1 ? BLOCK_DEPTH : PART;
    for (size_t j = 0; j < columns; j += across)
        for (size_t k = 0; k < words; k += down) {
            size_t height = smaller(down * numbers, depth - k * numbers), width = smaller(across, columns - j);
            Matrix part = as_words(from(b, k * numbers, j), height, width, tile.in_pairs, spare);
            pack(part, parts(height, numbers), width, group, to + j * words + k * tile.width);
        }
}

// To be fetched in the course of so many tiles.
static Upcoming upcoming(Matrix m, size_t rows, size_t columns, size_t tiles) {
    int by_rows = m.column_step == 1;
    size_t runs = by_rows ? rows : columns, length = (by_rows ? columns : rows) * bytes_of(m.format);
    if (!m.data || !length || (!by_rows && m.row_step != 1)) return (Upcoming){0};
    size_t step = (by_rows ? m.row_step : m.column_step) * bytes_of(m.format);
    if (((size_t)m.data | step) % CACHE_LINE) length += CACHE_LINE - 1;
    return (Upcoming){(const char *)m.data, runs, length, step, 0, parts(runs * parts(length, CACHE_LINE), tiles)};
}

// The first tile packs the rows of a transposed a for the others. A last panel that is not full goes through a buffer.
static void matmul_strip(Tile tile, Strip s, float *spare) {
    if (s.a_row_step == 1 && s.rows == TILE_ROWS && s.columns > 2 * tile.width) {
        Strip first = s;
        first.columns = tile.width, first.copy = spare;
        tile.matmul(&first);
        s.a = spare, s.a_depth_step = TILE_ROWS, s.panels += tile.width * s.depth;
        s.start += tile.width, s.y += tile.width, s.columns -= tile.width;
    }
    size_t rest = s.columns % tile.width;
    s.columns -= rest;
    tile.matmul(&s);
    if (!rest) return;
    float edge[TILE_ROWS][MOST_COLUMNS] = {{0}}, *y = s.y + s.columns;
    for (size_t i = 0; i < s.rows; i++) memcpy(edge[i], s.start + i * s.start_step + s.columns, rest * sizeof *y);
    ptrdiff_t y_step = s.y_step;
    s.panels += s.columns * s.depth, s.columns = tile.width;
    s.start = s.y = edge[0], s.start_step = s.y_step = MOST_COLUMNS;
    tile.matmul(&s);
    for (size_t i = 0; i < s.rows; i++) memcpy(y + i * y_step, edge[i], rest * sizeof *y);
}

static void rectify(const Strip *s) {
    for (size_t i = 0; i < s->rows; i++) {
        float *y = s->y + i * s->y_step;
        for (size_t j = 0; j < s->columns; j++) y[j] = y[j] < 0 ? 0 : y[j];
    }
}

static int share_b(const Block *p, const Block *q) {
    return p->b.data == q->b.data && p->depth == q->depth && p->columns == q->columns;
}

// A block that is no deeper than BLOCK_DEPTH words. The operands of `next` arrive meanwhile.
static void matmul_layer(Tile tile, const Block *p, const Block *next, Scratch *scratch) {
    size_t panels = parts(p->columns, tile.width);
    size_t band_rows = p->a.column_step == 1 ? TILE_ROWS : BAND;
    Upcoming soon[2] = {{0}};
    if (!share_b(p, next)) soon[1] = upcoming(next->b, next->depth, next->columns, parts(p->rows, TILE_ROWS) * panels);
    if (!share_b(p, &scratch->packed)) pack_panels(tile, p->b, p->depth, p->columns, scratch->panels);
    scratch->packed = *p;
    for (size_t first = 0, end; first < p->rows; first = end) {
        end = smaller(first + band_rows, p->rows);
        size_t tiles = parts(end - first, TILE_ROWS) * panels;
        soon[0] = end < p->rows ? upcoming(from(p->a, end, 0), smaller(band_rows, p->rows - end), p->depth, tiles)
                                : upcoming(next->a, smaller(band_rows, next->rows), next->depth, tiles);
        Strip s = strip_of(tile, from(p->a, first, 0), end - first, p->depth, scratch->band);
        s.panels = scratch->panels, s.columns = p->columns, s.factor = p->factor, s.upcoming = soon;
        s.start_step = p->start.data ? p->start.row_step : 0;
        for (size_t row = first; row < end; row += TILE_ROWS, s.a += TILE_ROWS * s.a_row_step) {
            Matrix y = from(p->y, row, 0), sums = y.format == BFLOAT16 ? (Matrix){scratch->strip, BLOCK_COLUMNS} : y;
            s.start = p->start.data ? from(p->start, row, 0).data : ZEROS;
            s.y = sums.data, s.y_step = sums.row_step, s.rows = smaller(TILE_ROWS, end - row);
            matmul_strip(tile, s, scratch->rows);
            if (p->rectifies) rectify(&s);
            for (size_t i = 0; y.format != FLOAT32 && i < s.rows; i++)
                store_floats(y.format, s.y + i * s.y_step, s.columns, from(y, i, 0).data);
        }
    }
}

static Block layer_from(Tile tile, const Block *block, size_t k, Scratch *scratch) {
    Block layer = *block;
    size_t even = block->depth ? parts(block->depth, parts(block->depth, BLOCK_DEPTH << tile.in_pairs)) : 0;
    Matrix sums = {block->y.data, block->y.row_step, 1};
    if (block->y.format == BFLOAT16) sums = (Matrix){scratch->sums, block->columns, 1};
    layer.a = from(block->a, 0, k), layer.b = from(block->b, k, 0);
    layer.depth = smaller(parts(even, 16) * 16, block->depth - k);
    if (k) layer.start = sums;
    if (k + layer.depth < block->depth) layer.y = sums, layer.rectifies = 0;
    return layer;
}

static pthread_key_t scratch_key;
static int has_key;

static void make_key(void) { has_key = !pthread_key_create(&scratch_key, aligned_free); }

Scratch *own_scratch(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (pthread_once(&once, make_key) || !has_key) return NULL;
    Scratch *scratch = pthread_getspecific(scratch_key);
    if (!scratch) {
        scratch = aligned_alloc(CACHE_LINE, sizeof *scratch);
        if (!scratch || pthread_setspecific(scratch_key, scratch)) {
            aligned_free(scratch);
            return NULL;
        }
    }
    scratch->packed = (Block){0};
    return scratch;
}

void matmul_block(const Block *block, const Block *next, Scratch *scratch) {
    Tile tile = tile_for(block->a.format, block->b.format);
    size_t k = 0;
    do {
        Block layer = layer_from(tile, block, k, scratch), after = {0};
        k += layer.depth;
        if (k < block->depth) after = layer_from(tile, block, k, scratch);
        else if (next->rows) after = layer_from(tile, next, 0, scratch);
        matmul_layer(tile, &layer, &after, scratch);
    } while (k < block->depth);
}
