// Flash attention: forward or backward, without storing its scores.
//
// A program says how tensors of queries × keys follow from one another. It runs on a band of queries at a time, against
// all keys, so its formulas are the graph's own. The results are matmuls of those tensors with others.
//
// flash_attention.c reads the operands and shares out the bands, attention_skipping.c finds the keys that matter, and attention_band.c computes.
#pragma once

#include "block_matmul.h"
#include "bounds.h"
#include "layout.h"

// A band has this many queries, and is cut into tiles of this many keys.
enum { BAND_ROWS = 8 * TILE_ROWS, KEYS = MOST_COLUMNS };
// As in flash_attention.py.
enum { MOST_STEPS = 64, MOST_RESULTS = 4 };
// The steps besides those of operations.h.
enum {
    SCORES = 64,  // the matmul of x and y
    LOAD,         // x, of floats or truth values
    ORDER,        // the sign of x - y, which are integers
    CONSTANT,     // `number`
    DIAGONAL,     // the column less the row, less `number`
    UNIFORM,      // random numbers, from the seed in `number`
    EXPAND,       // IDENTITY, with larger sizes
    SOFTMAX,
    ROW_SUM,
};

typedef struct {
    void *data;
    int type;
    Format format;
    float factor;  // of a result, it comes after the rounding
    Layout layout;  // no axis of size 1 has a stride
} Operand;

typedef struct {
    int operation;
    size_t operand_count, operands[3];  // earlier steps
    Operand x, y;                       // DIAGONAL and UNIFORM have a layout in x, but no data
    double number;
    size_t sizes[RANK];
    // Whether all rows of a band are held at once, and whether something reads each element of a row.
    int is_whole, is_wide;
    size_t slot;
} Step;

// step · other if it runs along the keys, and otherwise stepᵀ · other.
typedef struct {
    size_t step, width;
    int along_keys;
    Format format;  // in which the step is read
    Operand other, y;
} Result;

typedef struct {
    Step steps[MOST_STEPS];
    Result results[MOST_RESULTS];
    size_t step_count, result_count, slots[2];  // by `is_whole`
    size_t sizes[RANK], queries, keys, tiles;
} Attention;

// Of tiles.
typedef struct {
    size_t first, end;
} Span;

// One thread's view of one band of one head.
typedef struct {
    const Attention *program;
    size_t head[RANK], first_row, rows;

    // Of each SCORES' y and each result's other operand, over the head, and of each step in each tile.
    Bounds of_keys[MOST_STEPS], of_others[MOST_RESULTS], *bounds;
    // Where a step is read, and the part of that which is computed. On each side of that it is one known number.
    Span needed[MOST_STEPS], computed[MOST_STEPS], summed[MOST_RESULTS];
    // For each softmax, the most that a score may be in the tiles that it takes to be hidden.
    float hidden[MOST_STEPS];

    size_t stride, group;  // the floats in a row, and the rows that go through the steps together
    float *memory, *slots[2], *key_panels[MOST_STEPS], *other_panels[MOST_RESULTS], *sums, *words;
} Band;

static inline size_t whole_tiles(size_t columns) { return parts(columns, KEYS) * KEYS; }

static inline ptrdiff_t offset_of(const Operand *x, const Band *band, size_t row, size_t column) {
    ptrdiff_t offset = row * x->layout.strides[1] + column * x->layout.strides[0];
    for (size_t axis = 2; axis < RANK; axis++) offset += band->head[axis] * x->layout.strides[axis];
    return offset;
}

static inline Matrix matrix_of(const Operand *x, const Band *band, size_t row, size_t column) {
    void *data = element(x->data, x->format, offset_of(x, band, row, column));
    return (Matrix){data, x->layout.strides[1], x->layout.strides[0], x->format};
}

// Fills in the band's bounds and spans. If it `hopes`, each softmax is taken to hide some tiles and to have no NaN.
void find_reach(Band *band, int hopes);

// Returns whether there was memory. If so, free(band->memory) follows.
int open_band(Band *band, const Attention *program);
// Comes after `head` has changed.
void pack_head(Band *band);
// Writes the band's rows of the results that run along the keys, and adds to the `totals` of the others.
void run_band(Band *band, float *const *totals);
// From sums whose rows have whole_tiles(width) floats. It uses them up.
void write_rows(const Result *result, const Band *band, float *sums, size_t first_row, size_t rows);
