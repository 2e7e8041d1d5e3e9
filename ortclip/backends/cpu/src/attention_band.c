// Runs attention's program on one band: its scores, then its steps on a few rows at a time, then its results.
#include "widths.h"

#include "flash_attention.h"
#include "operations.h"
#include "softmax.h"
#include "uniform.h"

// Rows go through the steps in groups of about this many elements, and keys through a matmul this many at a time.
enum { GROUP_ELEMENTS = 1536, KEYS_ACROSS = 64, KEYS_DEEP = 256 };

static const float ZEROS[KEYS_ACROSS];

// Hands out parts of one allocation. Without a base, it only counts.
static float *taken(float *base, size_t *used, size_t floats) {
    *used += whole_tiles(floats);
    return base ? base + *used - whole_tiles(floats) : NULL;
}

static size_t lay_out(Band *band) {
    const Attention *p = band->program;
    size_t used = 0, widest = 0, deepest = KEYS_DEEP;
    band->bounds = (Bounds *)taken(band->memory, &used, 2 * p->step_count * p->tiles);
    for (size_t is_whole = 0; is_whole < 2; is_whole++)
        band->slots[is_whole] =
            taken(band->memory, &used, p->slots[is_whole] * (is_whole ? BAND_ROWS : band->group) * band->stride);
    for (size_t index = 0; index < p->step_count; index++) {
        size_t depth = p->steps[index].operation == SCORES ? p->steps[index].x.layout.sizes[0] : 0;
        band->key_panels[index] = taken(band->memory, &used, p->tiles * KEYS * depth);
        deepest = depth > deepest ? depth : deepest;
    }
    for (size_t index = 0; index < p->result_count; index++) {
        size_t width = whole_tiles(p->results[index].width);
        band->other_panels[index] = taken(band->memory, &used, (p->results[index].along_keys ? p->keys : BAND_ROWS) * width);
        widest = width > widest ? width : widest;
    }
    band->sums = taken(band->memory, &used, BAND_ROWS * widest);
    band->words = taken(band->memory, &used, BAND_ROWS * deepest);
    return used;
}

int open_band(Band *band, const Attention *program) {
    // An odd number of cache lines, so that a column of the band falls in many of the cache's sets.
    size_t stride = program->tiles * KEYS + WHOLE;
    *band = (Band){.program = program, .stride = stride, .group = smaller(parts(GROUP_ELEMENTS, stride), BAND_ROWS)};
    size_t bytes = (lay_out(band) + KEYS) * sizeof(float);
    if (!(band->memory = aligned_alloc(CACHE_LINE, bytes))) return 0;
    memset(band->memory, 0, bytes);
    lay_out(band);
    return 1;
}

static Tile tile_of_scores(const Step *s) { return tile_for(s->x.format, s->y.format); }

static Tile tile_of_result(const Result *r) { return tile_for(r->format, r->other.format); }

static Bounds pack(Tile tile, Matrix m, size_t depth, size_t columns, float *panels) {
    size_t numbers = (words_for(depth, tile.in_pairs) << tile.in_pairs) * parts(columns, tile.width) * tile.width;
    pack_panels(tile, m, depth, columns, panels);
    return bounds_of((Matrix){panels, 0, 1, tile.in_pairs ? BFLOAT16 : FLOAT32}, 1, numbers);
}

void pack_head(Band *band) {
    const Attention *p = band->program;
    for (size_t index = 0; index < p->step_count; index++) {
        const Step *s = p->steps + index;
        if (s->operation == SCORES)
            band->of_keys[index] =
                pack(tile_of_scores(s), matrix_of(&s->y, band, 0, 0), s->x.layout.sizes[0], p->keys, band->key_panels[index]);
    }
    for (size_t index = 0; index < p->result_count; index++) {
        const Result *r = p->results + index;
        if (r->along_keys)
            band->of_others[index] =
                pack(tile_of_result(r), matrix_of(&r->other, band, 0, 0), p->keys, r->width, band->other_panels[index]);
    }
}

static Sheet sheet_of(const Band *band, size_t index, size_t row) {
    const Step *s = band->program->steps + index;
    size_t first = s->is_whole ? s->slot * BAND_ROWS + row : s->slot * band->group;
    return (Sheet){band->slots[s->is_whole] + first * band->stride, band->stride, 0};
}

static void find_scores(const Band *band, size_t index) {
    const Step *step = band->program->steps + index;
    Tile tile = tile_of_scores(step);
    Strip s = strip_of(tile, matrix_of(&step->x, band, band->first_row, 0), band->rows, step->x.layout.sizes[0], band->words);
    s.start = ZEROS, s.y_step = band->stride, s.factor = step->x.factor * step->y.factor;
    for (size_t key = band->computed[index].first * KEYS, end = band->computed[index].end * KEYS; key < end; key += s.columns) {
        s.columns = smaller(KEYS_ACROSS, end - key);
        s.panels = band->key_panels[index] + key * s.depth, s.y = sheet_of(band, index, 0).data + key;
        matmul_rows(tile, s, band->rows);
    }
}

INLINE void compare_row(const int64_t *x, size_t x_step, const int64_t *y, size_t y_step, size_t columns, float *to) {
    for (size_t j = 0; j < columns; j++) to[j] = (x[j * x_step] > y[j * y_step]) - (x[j * x_step] < y[j * y_step]);
}

INLINE void fetch_row(const Step *s, const Band *band, size_t row, size_t column, size_t columns, float *restrict to) {
    ptrdiff_t offset = offset_of(&s->x, band, row, column);
    int across = s->sizes[0] != 1;
    size_t own = across ? columns : 1;
    if (s->operation == LOAD && s->x.type == ELEMENT_FLOAT) {
        memcpy(to, (const float *)s->x.data + offset, own * sizeof *to);
    } else if (s->operation == LOAD) {
        const uint8_t *truths = (const uint8_t *)s->x.data + offset;
        for (size_t j = 0; j < own; j++) to[j] = truths[j] ? 1.f : 0.f;
    } else if (s->operation == UNIFORM) {
        uint32_t key = uniform_key(s->number, offset), first = across * column;
        for (size_t j = 0; j < own; j++) to[j] = uniform(key, first + (uint32_t)j);
    } else if (s->operation == DIAGONAL) {
        double first = (double)(across * column) - (double)((s->sizes[1] != 1) * row) - s->number;
        for (size_t j = 0; j < own; j++) to[j] = first + (int32_t)j;
    } else {
        const int64_t *x = (const int64_t *)s->x.data + offset;
        const int64_t *y = (const int64_t *)s->y.data + offset_of(&s->y, band, row, column);
        if (!s->y.layout.strides[0]) compare_row(x, 1, y, 0, own, to);
        else if (!s->x.layout.strides[0]) compare_row(x, 0, y, 1, own, to);
        else compare_row(x, 1, y, 1, own, to);
    }
    for (size_t j = own; j < columns; j++) to[j] = to[0];
}

static void fetch(const Step *s, const Band *band, size_t row, size_t rows, size_t column, size_t columns, Sheet y) {
    for (size_t i = 0; i < rows; i++) fetch_row(s, band, row + i, column, columns, y.data + i * y.row_step);
}

// Whether the step is one number in each row, wherever it is read.
static int is_narrow(const Band *band, size_t index) {
    const Step *s = band->program->steps + index;
    const Bounds *bounds = band->bounds + index * band->program->tiles;
    Span needed = band->needed[index];
    if (s->is_wide) return 0;
    if (s->operation == ROW_SUM || (s->operation == LOAD && s->sizes[0] == 1)) return 1;
    if (needed.first == needed.end || band->computed[index].first < band->computed[index].end) return 0;
    return bounds[needed.first].low == bounds[needed.end - 1].low;
}

static void fill_tiles(Sheet y, size_t rows, size_t first, size_t end, const Bounds *bounds) {
    if (first < end) fill_sheet(sheet_from(y, 0, first * KEYS), rows, (end - first) * KEYS, bounds[first].low);
}

// Of the rows from `first` on. Returns whether all that was hoped for holds.
static int run_steps(const Band *band, const int *narrow, size_t first, size_t rows) {
    const Attention *p = band->program;
    Sheet sheets[MOST_STEPS];
    int holds = 1;
    for (size_t index = 0; index < p->step_count; index++) {
        const Step *s = p->steps + index;
        const Bounds *bounds = band->bounds + index * p->tiles;
        Span needed = band->needed[index], span = band->computed[index];
        Sheet place = sheet_of(band, index, first);
        Sheet own = sheets[index] = (Sheet){place.data, place.row_step * (!narrow[index] || span.first < span.end), narrow[index]};
        if (needed.first == needed.end) continue;
        if (own.is_narrow) {
            if (span.first == span.end) fill_sheet(own, 1, WHOLE, bounds[needed.first].low);
        } else {
            fill_tiles(own, rows, needed.first, span.first, bounds), fill_tiles(own, rows, span.end, needed.end, bounds);
        }
        if (span.first == span.end || s->operation == SCORES) continue;

        size_t column = span.first * KEYS, columns = smaller(span.end * KEYS, p->keys) - column;
        Sheet y = sheet_from(own, 0, column), x[3];
        for (size_t i = 0; s->operand_count && i < 3; i++) x[i] = sheet_from(sheets[s->operands[i]], 0, column);
        if (s->operation < OPERATION_COUNT) compute_sheet(s->operation, rows, columns, x, y);
        else if (s->operation == SOFTMAX) holds &= softmax_rows(x[0], rows, columns, band->hidden[index], y);
        else if (s->operation == ROW_SUM) sum_rows(x[0], rows, columns, y);
        else fetch(s, band, band->first_row + first, rows, column, y.is_narrow ? WHOLE : columns, y);
    }
    return holds;
}

// Gives up as soon as a hope fails.
static int try_band(Band *band, int hopes) {
    const Attention *p = band->program;
    int narrow[MOST_STEPS];
    find_reach(band, hopes);
    for (size_t index = 0; index < p->step_count; index++) {
        narrow[index] = is_narrow(band, index);
        if (p->steps[index].operation == SCORES) find_scores(band, index);
    }
    for (size_t first = 0; first < band->rows; first += band->group)
        if (!run_steps(band, narrow, first, smaller(band->group, band->rows - first)) && hopes) return 0;
    return 1;
}

static void scale(float *x, size_t size, float factor) {
    for (size_t j = 0; factor != 1 && j < size; j++) x[j] *= factor;
}

static void write_row(const float *x, size_t size, const Matrix *y, size_t row) {
    ptrdiff_t step = y->column_step;
    float *restrict floats = element(y->data, y->format, row * y->row_step);
    uint16_t *restrict halves = element(y->data, y->format, row * y->row_step);
    if (y->format == BFLOAT16)
        for (size_t j = 0; j < size; j++) halves[j * step] = bits_of(x[j]) >> 16;
    else
        for (size_t j = 0; j < size; j++) floats[j * step] = x[j];
}

void write_rows(const Result *r, const Band *band, float *sums, size_t first_row, size_t rows) {
    for (size_t axis = 2; axis < RANK; axis++)
        if (band->head[axis] >= r->y.layout.sizes[axis]) return;  // only another result has this axis
    Matrix y = matrix_of(&r->y, band, first_row, 0);
    size_t stride = whole_tiles(r->width), size = rows * stride;
    scale(sums, size, r->other.factor);
    store_floats(y.format == BFLOAT16 ? AS_BFLOAT16 : y.format, sums, size, sums);
    scale(sums, size, r->y.factor);
    for (size_t row = 0; row < rows; row++) write_row(sums + row * stride, r->width, &y, row);
}

static void add_result(const Band *band, size_t index, float *total) {
    const Attention *p = band->program;
    const Result *r = p->results + index;
    Tile tile = tile_of_result(r);
    size_t first = band->summed[index].first * KEYS, end = smaller(band->summed[index].end * KEYS, p->keys);
    size_t stride = whole_tiles(r->width), columns = parts(r->width, tile.width) * tile.width;
    Matrix weights = {sheet_of(band, r->step, 0).data, band->stride, 1, r->format};
    if (r->along_keys) memset(band->sums, 0, band->rows * stride * sizeof(float));
    for (size_t key = first; key < end; key += KEYS_DEEP) {
        size_t keys = smaller(KEYS_DEEP, end - key);
        Strip s = r->along_keys ? strip_of(tile, from(weights, 0, key), band->rows, keys, band->words)
                                : strip_of(tile, transposed(from(weights, 0, key)), keys, band->rows, band->words);
        s.panels = band->other_panels[index], s.columns = columns, s.start_step = s.y_step = stride;
        s.start = s.y = r->along_keys ? band->sums : total + key * stride;
        if (r->along_keys) {
            s.panels += words_for(key, tile.in_pairs) * tile.width;
            s.gap = (words_for(p->keys, tile.in_pairs) - s.depth) * tile.width;
        }
        matmul_rows(tile, s, r->along_keys ? band->rows : keys);
    }
    if (r->along_keys) write_rows(r, band, band->sums, band->first_row, band->rows);
}

void run_band(Band *band, float *const *totals) {
    const Attention *p = band->program;
    for (size_t index = 0; index < p->result_count; index++) {
        const Result *r = p->results + index;
        if (!r->along_keys)
            band->of_others[index] = pack(tile_of_result(r), matrix_of(&r->other, band, band->first_row, 0), band->rows,
                                          r->width, band->other_panels[index]);
    }
    if (!try_band(band, 1)) try_band(band, 0);
    for (size_t index = 0; index < p->result_count; index++) add_result(band, index, totals[index]);
}
