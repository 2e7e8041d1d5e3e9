// Which tiles of a band matter. Each step gets bounds in each tile, and where those meet it need not be computed.
//
// So nothing here knows what a mask is. Whatever makes scores very low, the softmax is 0 there, so is its gradient, and
// then no matmul needs them. An inf or a NaN spoils the bounds, and goes wherever the graph would take it.
#include "flash_attention.h"
#include "operations.h"

// A tile is hoped to be hidden if its scores are this far below the band's best. The least mask in use is -10000.
static const float FAR_BELOW = 4096;

static Bounds of_truths(const Operand *x, const Band *band, size_t column, size_t columns) {
    const uint8_t *row = (const uint8_t *)x->data + offset_of(x, band, band->first_row, column);
    size_t rows = x->layout.strides[1] ? band->rows : 1, length = x->layout.strides[0] ? columns : 1;
    uint8_t all = 1, any = 0;
    for (size_t i = 0; i < rows && (all || !any); i++, row += x->layout.strides[1])
        for (size_t j = 0; j < length; j++) all &= row[j] != 0, any |= row[j] != 0;
    return (Bounds){all, any};
}

static void integer_range(const Operand *x, const Band *band, size_t column, size_t columns, int64_t range[2]) {
    const int64_t *row = (const int64_t *)x->data + offset_of(x, band, band->first_row, column);
    size_t rows = x->layout.strides[1] ? band->rows : 1, length = x->layout.strides[0] ? columns : 1;
    int64_t low = *row, high = *row;
    for (size_t i = 0; i < rows; i++, row += x->layout.strides[1])
        for (size_t j = 0; j < length; j++) low = row[j] < low ? row[j] : low, high = row[j] > high ? row[j] : high;
    range[0] = low, range[1] = high;
}

static Bounds of_leaf(const Step *s, const Band *band, size_t tile) {
    size_t column = tile * KEYS, columns = smaller(KEYS, band->program->keys - column);
    if (s->operation == LOAD)
        return s->x.type == ELEMENT_BOOL ? of_truths(&s->x, band, column, columns)
                                         : bounds_of(matrix_of(&s->x, band, band->first_row, column), band->rows, columns);
    if (s->operation == DIAGONAL) {
        double across = s->sizes[0] != 1, down = s->sizes[1] != 1;
        return (Bounds){across * column - down * (band->first_row + band->rows - 1) - s->number,
                        across * (column + columns - 1) - down * band->first_row - s->number};
    }
    int64_t x[2], y[2];
    integer_range(&s->x, band, column, columns, x), integer_range(&s->y, band, column, columns, y);
    return (Bounds){(x[0] > y[1]) - (x[0] < y[1]), (x[1] > y[0]) - (x[1] < y[0])};
}

// Returns the highest score in the hidden tiles.
static float hope_for_softmax(const Bounds *scores, size_t tiles, Bounds *weights) {
    float best = -INFINITY, hidden = -INFINITY;
    for (size_t tile = 0; tile < tiles; tile++) best = fmaxf(best, scores[tile].high);
    for (size_t tile = 0; tile < tiles; tile++) {
        int is_hidden = scores[tile].high < best - FAR_BELOW;
        weights[tile] = (Bounds){0, is_hidden ? 0 : 2};
        if (is_hidden) hidden = fmaxf(hidden, scores[tile].high);
    }
    return hidden;
}

// Of a step that has the same bounds in every tile.
static Bounds of_all_tiles(const Band *band, size_t index) {
    const Attention *p = band->program;
    const Step *s = p->steps + index;
    double terms = 0;
    switch (s->operation) {
        case CONSTANT: return (Bounds){s->number, s->number};
        case UNIFORM: return (Bounds){0, 1};
        case ROW_SUM:
            for (size_t tile = 0; tile < p->tiles; tile++)
                terms += (double)KEYS * magnitude(band->bounds[s->operands[0] * p->tiles + tile]);
            return bounds_of_sum(terms);
        case SCORES: {
            size_t depth = s->x.layout.sizes[0];
            Bounds queries = bounds_of(matrix_of(&s->x, band, band->first_row, 0), band->rows, depth);
            Bounds sum = bounds_of_sum((double)depth * magnitude(queries) * magnitude(band->of_keys[index]));
            float factor = s->x.factor * s->y.factor;
            return bounds_after(MUL, sum, (Bounds){factor, factor}, UNKNOWN);
        }
        default: return UNKNOWN;
    }
}

static void find_bounds(Band *band, size_t index, int hopes) {
    size_t tiles = band->program->tiles;
    const Step *s = band->program->steps + index;
    Bounds *y = band->bounds + index * tiles;
    const Bounds *a = band->bounds + s->operands[0] * tiles, *b = band->bounds + s->operands[1] * tiles;
    const Bounds *c = band->bounds + s->operands[2] * tiles;
    if (s->operation < OPERATION_COUNT) {
        for (size_t tile = 0; tile < tiles; tile++) y[tile] = bounds_after(s->operation, a[tile], b[tile], c[tile]);
    } else if (s->operation == LOAD || s->operation == ORDER || s->operation == DIAGONAL) {
        for (size_t tile = 0; tile < tiles; tile++) y[tile] = tile && s->sizes[0] == 1 ? y[0] : of_leaf(s, band, tile);
    } else if (s->operation == SOFTMAX && hopes) {
        band->hidden[index] = hope_for_softmax(a, tiles, y);
    } else {
        Bounds all = of_all_tiles(band, index);
        for (size_t tile = 0; tile < tiles; tile++) y[tile] = all;
    }
}

static int is_just(Bounds x, float number) { return x.low == number && x.high == number; }

// Without its first tiles, as far as they are all `first`, and likewise its last.
static Span trimmed(Span span, const Bounds *bounds, float first, float last) {
    while (span.first < span.end && is_just(bounds[span.first], first)) span.first++;
    while (span.first < span.end && is_just(bounds[span.end - 1], last)) span.end--;
    return span;
}

static void widen(Span *span, Span by) {
    if (by.first == by.end) return;
    if (span->first == span->end) *span = by;
    else *span = (Span){smaller(span->first, by.first), span->end > by.end ? span->end : by.end};
}

void find_reach(Band *band, int hopes) {
    const Attention *p = band->program;
    Span all = {0, p->tiles};
    for (size_t index = 0; index < p->step_count; index++) find_bounds(band, index, hopes), band->needed[index] = (Span){0};
    for (size_t index = 0; index < p->result_count; index++) {
        const Result *r = p->results + index;
        int zeros_add_nothing = is_finite(band->of_others[index]);
        band->summed[index] = zeros_add_nothing ? trimmed(all, band->bounds + r->step * p->tiles, 0, 0) : all;
        widen(band->needed + r->step, band->summed[index]);
    }
    for (size_t index = p->step_count; index--;) {
        const Step *s = p->steps + index;
        const Bounds *own = band->bounds + index * p->tiles;
        Span span = band->needed[index];
        if (span.first < span.end) span = trimmed(span, own, own[span.first].low, own[span.end - 1].low);
        if (s->operation == SOFTMAX)  // even if nothing reads it: what was hoped for has to be checked
            widen(band->needed + index, span = trimmed(all, own, 0, 0));
        if (s->operation == ROW_SUM && span.first < span.end)
            span = trimmed(all, band->bounds + s->operands[0] * p->tiles, 0, 0);
        band->computed[index] = span;
        for (size_t i = 0; i < s->operand_count; i++) widen(band->needed + s->operands[i], span);
    }
}
