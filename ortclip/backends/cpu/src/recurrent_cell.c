// A Scan whose body is a recurrent cell: matmuls with fixed weights, and elementwise work on slices of their results.
//
// The rows of a batch do not meet, so each task takes some of them through all steps of time.
// Inputs: the table of recurrent_cell.py, then the Scan's own, then what its body reads from outside. Outputs: the Scan's.
#include <stdatomic.h>

#include "block_matmul.h"
#include "kernel.h"
#include "operations.h"
#include "sheet.h"

// As in recurrent_cell.py.
enum { MOST_STEPS = 160, MOST_STATES = 8 };
enum {
    STATE = 64,  // number a
    ROW,         // of input a, in the order of time, or against it if b
    FIXED,       // input a: one row
    MATMUL,     // step a times the weights of step b, plus step c unless that is a
    WEIGHTS,     // input a, transposed if b
    PART,        // of step a, from column b on
    BLANK,       // for PLACE to fill
    PLACE,       // step a into step b, from column c on
    KEEP,        // step a as the next state b
    STACK,       // step a into output b, in the order of time, or against it if c
};
// Between two matmuls, this many rows at a time go through the steps, so that their values stay in the cache.
enum { GROUP = 4, MOST_ROWS = 8 * TILE_ROWS, FEWEST_ROWS = TILE_ROWS };

typedef struct {
    int64_t threads, states;
} Header;

// A value of width 1 is broadcast along its row.
typedef struct {
    int64_t operation, a, b, c, width;
} StepEntry;

typedef struct {
    StepEntry entry;
    void *data;  // of an input or an output; for WEIGHTS, their panels
    int is_bool, is_whole;  // whether all rows of a task are held at once
    size_t depth, home, column, segment;  // a PART lies in the step `home`, from `column` on
    size_t offset;                        // in a task's memory
} Step;

typedef struct {
    Step steps[MOST_STEPS];
    size_t count, states, times, rows, task_rows, floats;
    const float *initial[MOST_STATES];
    float *final[MOST_STATES];
    size_t widths[MOST_STATES], state_offsets[MOST_STATES][2];
    atomic_int starved;
} Program;

// One task at one time.
typedef struct {
    const Program *program;
    float *memory;
    size_t first_row, rows, time;
} Place;

static Status *bad_program(void) { return invalid("ortclip: a recurrent cell's program is invalid"); }
static Status *misfit(void) { return invalid("ortclip: the shapes of a recurrent cell's operands do not fit"); }

// Whole panels, and room for a PART to be read in whole vectors.
static size_t stride_of(size_t width) { return parts(width, MOST_COLUMNS) * MOST_COLUMNS + WHOLE; }

static Sheet state_sheet(const Place *at, size_t state, size_t time, size_t row) {
    const Program *p = at->program;
    return sheet_from((Sheet){at->memory + p->state_offsets[state][time % 2], stride_of(p->widths[state])}, row, 0);
}

static Sheet sheet_of(const Place *at, size_t index, size_t row) {
    const Step *s = at->program->steps + index, *home = at->program->steps + s->home;
    if (home->entry.operation == STATE) return sheet_from(state_sheet(at, home->entry.a, at->time, row), 0, s->column);
    Sheet x = {at->memory + home->offset, home->entry.operation == FIXED ? 0 : stride_of(home->entry.width), s->entry.width == 1};
    return sheet_from(x, home->is_whole ? row : 0, s->column);
}

static void copy_rows(Sheet x, size_t rows, size_t width, Sheet y) {
    for (size_t row = 0; row < rows; row++)
        memcpy(y.data + row * y.row_step, x.data + row * x.row_step, width * sizeof(float));
}

static void load_rows(const Step *s, size_t first, size_t rows, Sheet y) {
    size_t width = s->entry.width;
    for (size_t row = 0; row < rows; row++, first += width, y.data += y.row_step) {
        if (!s->is_bool) memcpy(y.data, (const float *)s->data + first, width * sizeof(float));
        for (size_t j = 0; s->is_bool && j < width; j++) y.data[j] = ((const uint8_t *)s->data)[first + j] != 0;
        if (width == 1) fill_sheet(y, 1, WHOLE, *y.data);
    }
}

// Where a task's row begins, in a tensor of time × rows × width.
static size_t place_in_time(const Place *at, int is_reversed, size_t row, size_t width) {
    const Program *p = at->program;
    return ((is_reversed ? p->times - 1 - at->time : at->time) * p->rows + at->first_row + row) * width;
}

static void run_step(const Place *at, size_t index, size_t row, size_t rows) {
    const Step *s = at->program->steps + index;
    StepEntry e = s->entry;
    if (e.operation < OPERATION_COUNT) {
        Sheet x[3] = {sheet_of(at, e.a, row), sheet_of(at, e.b, row), sheet_of(at, e.c, row)};
        compute_sheet(e.operation, rows, e.width, x, sheet_of(at, index, row));
    } else if (e.operation == ROW) {
        load_rows(s, place_in_time(at, e.b, row, e.width), rows, sheet_of(at, index, row));
    } else if (e.operation == PLACE) {
        copy_rows(sheet_of(at, e.a, row), rows, e.width, sheet_from(sheet_of(at, e.b, row), 0, e.c));
    } else if (e.operation == KEEP) {
        copy_rows(sheet_of(at, e.a, row), rows, e.width, state_sheet(at, e.b, at->time + 1, row));
    } else if (e.operation == STACK) {
        Sheet y = {(float *)s->data + place_in_time(at, e.c, row, e.width), e.width};
        copy_rows(sheet_of(at, e.a, row), rows, e.width, y);
    }
}

static void run_matmul(const Place *at, size_t index) {
    static const float ZEROS[MOST_COLUMNS];
    StepEntry e = at->program->steps[index].entry;
    const Step *weights = at->program->steps + e.b;
    Sheet x = sheet_of(at, e.a, 0), start = sheet_of(at, e.c, 0), y = sheet_of(at, index, 0);
    Strip s = {.a = x.data, .a_row_step = x.row_step, .a_depth_step = 1, .depth = weights->depth, .factor = 1};
    Tile tile = tile_for(FLOAT32, FLOAT32);
    s.columns = tile.width, s.start = ZEROS, s.y_step = y.row_step;
    for (size_t column = 0; column < (size_t)e.width; column += s.columns) {
        s.panels = (const float *)weights->data + column * s.depth, s.y = y.data + column;
        if (e.c != e.a) s.start = start.data + column, s.start_step = start.row_step;
        matmul_rows(tile, s, at->rows);
    }
}

static void run_cell(const Place *at) {
    const Program *p = at->program;
    for (size_t first = 0, end; first < p->count; first = end + 1) {
        for (end = first; end < p->count && p->steps[end].entry.operation != MATMUL;) end++;
        for (size_t row = 0; row < at->rows; row += GROUP)
            for (size_t index = first; index < end; index++) run_step(at, index, row, smaller(GROUP, at->rows - row));
        if (end < p->count) run_matmul(at, end);
    }
}

static float *new_floats(size_t count) {
    size_t bytes = (parts(count, WHOLE) + 2) * WHOLE * sizeof(float);
    float *memory = aligned_alloc(CACHE_LINE, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

static void run_task(void *work, size_t task) {
    Program *p = work;
    size_t first = task * p->task_rows;
    Place at = {p, new_floats(p->floats), first, smaller(p->task_rows, p->rows - first)};
    if (!at.memory) {
        p->starved = 1;
        return;
    }
    for (size_t index = 0; index < p->count; index++)
        if (p->steps[index].entry.operation == FIXED) load_rows(p->steps + index, 0, 1, sheet_of(&at, index, 0));
    for (size_t i = 0; i < p->states; i++) {
        Sheet given = {(float *)p->initial[i] + first * p->widths[i], p->widths[i]};
        copy_rows(given, at.rows, p->widths[i], state_sheet(&at, i, 0, 0));
    }
    for (; at.time < p->times; at.time++) run_cell(&at);
    for (size_t i = 0; i < p->states; i++)
        copy_rows(state_sheet(&at, i, at.time, 0), at.rows, p->widths[i], (Sheet){p->final[i] + first * p->widths[i], p->widths[i]});
    aligned_free(at.memory);
}

// Whether an earlier step is a value of this width, or may be broadcast to it. If a matmul lies between, it is kept.
static int reads(Program *p, int64_t index, int64_t width, int broadcasts) {
    if ((uint64_t)index >= p->count) return 0;
    const StepEntry *e = &p->steps[index].entry;
    Step *home = p->steps + p->steps[index].home;
    home->is_whole |= home->segment != p->steps[p->count].segment;
    return e->operation != WEIGHTS && e->operation < PLACE && (e->width == width || (broadcasts && e->width == 1));
}

static int holds_columns(Program *p, int64_t index, int64_t first, int64_t width) {
    if ((uint64_t)index >= p->count) return 0;
    int64_t whole = p->steps[index].entry.width;
    return reads(p, index, whole, 0) && first >= 0 && first <= whole - width && whole > 1;
}

static int is_valid(Program *p, Step *s) {
    StepEntry e = s->entry;
    switch (e.operation) {
        case STATE: return (uint64_t)e.a < p->states && p->widths[e.a] == (size_t)e.width && e.width > 1;
        case MATMUL:
            s->is_whole = 1;
            return (uint64_t)e.b < p->count && p->steps[e.b].entry.operation == WEIGHTS && e.width > 1 &&
                   p->steps[e.b].entry.width == e.width && reads(p, e.a, p->steps[e.b].depth, 0) &&
                   (e.c == e.a || reads(p, e.c, e.width, 0));
        case PART:
            if (!holds_columns(p, e.a, e.b, e.width)) return 0;
            s->home = p->steps[e.a].home, s->column = p->steps[e.a].column + e.b;
            return e.width > 1;
        case PLACE:
            return reads(p, e.a, e.width, 0) && holds_columns(p, e.b, e.c, e.width) && p->steps[e.b].entry.operation == BLANK;
        case KEEP: return reads(p, e.a, e.width, 0) && (uint64_t)e.b < p->states && p->widths[e.b] == (size_t)e.width;
        case STACK: return reads(p, e.a, e.width, 0) && e.b >= (int64_t)p->states;
        case ROW: case FIXED: case WEIGHTS: case BLANK: return 1;
        default:
            return (uint64_t)e.operation < OPERATION_COUNT && reads(p, e.a, e.width, 1) && reads(p, e.b, e.width, 1) &&
                   reads(p, e.c, e.width, 1);
    }
}

static Status *connect(Context *context, Program *p, Step *s) {
    StepEntry e = s->entry;
    Tensor x = {.rank = 3, .dims = {p->times, p->rows, e.width}};
    if (e.operation == STACK) TRY(make_output(context, e.b, &x));
    if (e.operation != ROW && e.operation != FIXED && e.operation != WEIGHTS) return s->data = x.data, NULL;
    TRY(read_input(context, e.a, &x));
    s->is_bool = x.type == ELEMENT_BOOL;
    if (x.type != ELEMENT_FLOAT && (!s->is_bool || e.operation == WEIGHTS)) return bad_program();
    if (e.operation != WEIGHTS) {
        int is_row = x.rank == 3 && (size_t)x.dims[0] == p->times && (size_t)x.dims[1] == p->rows && x.dims[2] == e.width;
        s->data = x.data;
        return (e.operation == ROW ? is_row : x.size == (size_t)e.width) ? NULL : misfit();
    }
    if (x.rank != 2 || x.dims[!e.b] != e.width) return misfit();
    Matrix m = {x.data, x.dims[1], 1, format_of(x.type, e.c)};
    s->depth = x.dims[!!e.b];
    if (!(s->data = new_floats(s->depth * stride_of(e.width)))) return out_of_memory();
    pack_panels(tile_for(FLOAT32, FLOAT32), e.b ? transposed(m) : m, s->depth, e.width, s->data);
    return NULL;
}

static Status *read_states(Context *context, Program *p) {
    Tensor x;
    TRY(read_input(context, 1 + p->states, &x));
    if (x.rank != 3) return misfit();
    p->times = x.dims[0], p->rows = x.dims[1];
    for (size_t i = 0; i < p->states; i++) {
        TRY(read_input(context, 1 + i, &x));
        if (x.type != ELEMENT_FLOAT || x.rank != 2 || (size_t)x.dims[0] != p->rows) return misfit();
        p->initial[i] = x.data, p->widths[i] = x.dims[1];
        TRY(make_output(context, i, &x));
        p->final[i] = x.data;
    }
    return NULL;
}

static void lay_out(Program *p) {
    for (size_t i = 0; i < 2 * p->states; p->floats += p->task_rows * stride_of(p->widths[i++ / 2]))
        p->state_offsets[i / 2][i % 2] = p->floats;
    for (Step *s = p->steps; s < p->steps + p->count; s++) {
        int64_t kind = s->entry.operation;
        s->offset = p->floats;
        if (kind < OPERATION_COUNT || kind == ROW || kind == MATMUL || kind == BLANK || kind == FIXED)
            p->floats += (kind == FIXED ? 1 : s->is_whole ? p->task_rows : GROUP) * stride_of(s->entry.width);
    }
}

static Status *read_and_run(Context *context, Program *p) {
    Tensor table;
    TRY(read_input(context, 0, &table));
    const Header *h = table.data;
    size_t bytes = table.size * sizeof(int64_t), count = (bytes - sizeof *h) / sizeof(StepEntry), work = 0;
    if (bytes < sizeof *h || count > MOST_STEPS || h->threads < 1 || (uint64_t)h->states > MOST_STATES) return bad_program();
    p->states = h->states;
    TRY(read_states(context, p));
    // A matmul is a segment of its own.
    for (size_t segment = 0; p->count < count; p->count++) {
        Step *s = p->steps + p->count;
        s->entry = ((const StepEntry *)(h + 1))[p->count], s->home = p->count;
        s->segment = segment + (s->entry.operation == MATMUL), segment += 2 * (s->entry.operation == MATMUL);
        if (s->entry.width < 1) return bad_program();
        if (!is_valid(p, s)) return misfit();
        TRY(connect(context, p, s));
        work += s->entry.width * (1 + s->depth / WHOLE);
    }
    if (!p->rows) return NULL;
    size_t tasks = parts(parts(p->rows, MOST_ROWS), h->threads) * h->threads;
    p->task_rows = parts(p->rows, smaller(tasks, parts(p->rows, FEWEST_ROWS)));
    lay_out(p);
    TRY(parallel_for(context, run_task, parts(p->rows, p->task_rows), p->times * p->rows * work, p));
    return p->starved ? out_of_memory() : NULL;
}

static Status *recurrence(Context *context) {
    Program p = {0};
    Status *status = read_and_run(context, &p);
    for (const Step *s = p.steps; s < p.steps + MOST_STEPS; s++)
        if (s->entry.operation == WEIGHTS) aligned_free(s->data);
    return status;
}

const Kernel RECURRENT_CELL = {"RecurrentCell", recurrence, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_FLOAT}};
