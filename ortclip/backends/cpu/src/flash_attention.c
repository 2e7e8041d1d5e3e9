// Reads attention's program and operands, and shares out the heads. The first input is flash_attention.py's table.
#include "flash_attention.h"

#include <stdatomic.h>

#include "operations.h"
#include "uniform.h"

// A head is cut into parts until there are this many tasks, unless a part would then have fewer bands than this.
// Each part has sums of its own, which are added in order, so results do not depend on the threads.
enum { WANTED_TASKS = 32, FEWEST_BANDS = 12 };

// The table is a Header, and then as many of each of the others as that says.
typedef struct {
    int64_t threads, views, steps, results;
} Header;

// An input, with its axes in some order, times the inputs from `first_factor` on.
typedef struct {
    int64_t input, first_factor, factors;
    View view;
} ViewEntry;

typedef struct {
    int64_t operation, a, b, c;
} StepEntry;

typedef struct {
    int64_t step, rounding, along_keys, other, y;
} ResultEntry;

typedef struct {
    Context *context;
    const ViewEntry *views;
    size_t view_count, input_count;
} Reader;

typedef struct {
    const Attention *program;
    size_t heads, parts, total_floats;
    float **totals;           // for each task
    atomic_size_t *finished;  // for each head
    atomic_size_t next;
    atomic_int starved;
} Work;

static const int64_t AS_STORED[RANK] = {0, 1, 2, 3, 4, 5, 6, 7};

static Status *bad_program(void) { return invalid("ortclip: attention's program is invalid"); }
static Status *misfit(void) { return invalid("ortclip: the shapes of attention's operands do not fit"); }

static Layout broadcast_layout(const Tensor *x, const int64_t *places) {
    Layout layout = layout_of(x, places);
    for (size_t axis = 0; axis < 2; axis++) layout.strides[axis] *= layout.sizes[axis] != 1;
    return layout;
}

// Over the axes from `first` on.
static Status *broadcast_into(size_t *sizes, const size_t *others, size_t first) {
    for (size_t axis = first; axis < RANK; axis++) {
        if (sizes[axis] != 1 && others[axis] != 1 && sizes[axis] != others[axis]) return misfit();
        if (others[axis] != 1) sizes[axis] = others[axis];
    }
    return NULL;
}

static Status *read_typed(const Reader *r, int64_t index, int type, Tensor *x) {
    if ((uint64_t)index >= r->input_count) return bad_program();
    TRY(read_input(r->context, index, x));
    int fits = type == ELEMENT_INT64 ? x->type == type : holds_floats(x) || (type == ELEMENT_ANY && x->type == ELEMENT_BOOL);
    return fits ? NULL : bad_program();
}

static Status *read_factors(const Reader *r, int64_t view, float *factor) {
    if ((uint64_t)view >= r->view_count) return bad_program();
    *factor = 1;
    for (int64_t i = 0; i < r->views[view].factors; i++) {
        Tensor x;
        TRY(read_typed(r, r->views[view].first_factor + i, ELEMENT_FLOAT, &x));
        if (x.size != 1 || x.type != ELEMENT_FLOAT) return misfit();
        *factor *= *(const float *)x.data;
    }
    return NULL;
}

static Status *read_view(const Reader *r, int64_t view, int type, Operand *operand) {
    Tensor x;
    TRY(read_factors(r, view, &operand->factor));
    TRY(read_typed(r, r->views[view].input, type, &x));
    if (!is_order(r->views[view].view.places, x.rank)) return misfit();
    operand->data = x.data, operand->type = x.type, operand->layout = broadcast_layout(&x, r->views[view].view.places);
    operand->format = format_of(x.type, r->views[view].view.rounding);
    return NULL;
}

static Status *read_shape(const Reader *r, int64_t index, Tensor *shape) {
    if ((uint64_t)index >= r->input_count) return bad_program();
    TRY(read_sizes(r->context, index, shape));
    return shape->rank <= RANK ? NULL : misfit();
}

static Status *read_scores(const Reader *r, StepEntry e, Step *s) {
    TRY(read_view(r, e.a, ELEMENT_FLOAT, &s->x));
    TRY(read_view(r, e.b, ELEMENT_FLOAT, &s->y));
    s->sizes[0] = s->y.layout.sizes[0], s->sizes[1] = s->x.layout.sizes[1], s->is_whole = 1;
    TRY(broadcast_into(s->sizes, s->x.layout.sizes, 2));
    TRY(broadcast_into(s->sizes, s->y.layout.sizes, 2));
    return s->x.layout.sizes[0] == s->y.layout.sizes[1] ? NULL : misfit();
}

// Its layout numbers the rows.
static Status *read_uniform(const Reader *r, StepEntry e, Step *s) {
    Tensor counter, shape;
    TRY(read_typed(r, e.a, ELEMENT_INT64, &counter));
    TRY(read_shape(r, e.b, &shape));
    if (counter.size != 1 || !shape.rank) return bad_program();
    s->number = uniform_seed(*(const int64_t *)counter.data, e.c);
    TRY(broadcast_into(s->sizes, layout_of(&shape, AS_STORED).sizes, 0));
    shape.dims[shape.rank - 1] = 1;
    s->x.layout = broadcast_layout(&shape, AS_STORED);
    return NULL;
}

static Status *read_operands(Attention *p, Step *s, StepEntry e, size_t count) {
    const int64_t given[3] = {e.a, count > 1 ? e.b : e.a, count > 1 ? e.c : e.a};
    for (s->operand_count = 0; s->operand_count < 3; s->operand_count++) {
        if ((uint64_t)given[s->operand_count] >= p->step_count) return bad_program();
        s->operands[s->operand_count] = given[s->operand_count];
        TRY(broadcast_into(s->sizes, p->steps[given[s->operand_count]].sizes, 0));
    }
    return NULL;
}

static Status *read_step(const Reader *r, StepEntry e, Attention *p) {
    Step *s = p->steps + p->step_count;
    Tensor shape;
    *s = (Step){.operation = e.operation, .sizes = {1, 1, 1, 1, 1, 1, 1, 1}};
    switch (e.operation) {
        case SCORES: return read_scores(r, e, s);
        case UNIFORM: return read_uniform(r, e, s);
        case CONSTANT: memcpy(&s->number, &e.a, sizeof s->number); return NULL;
        case LOAD:
            TRY(read_view(r, e.a, ELEMENT_ANY, &s->x));
            if (s->x.layout.strides[0] > 1 || s->x.format == BFLOAT16) return bad_program();
            return broadcast_into(s->sizes, s->x.layout.sizes, 0);
        case ORDER:
            TRY(read_view(r, e.a, ELEMENT_INT64, &s->x));
            TRY(read_view(r, e.b, ELEMENT_INT64, &s->y));
            if (s->x.layout.strides[0] > 1 || s->y.layout.strides[0] > 1) return bad_program();
            TRY(broadcast_into(s->sizes, s->x.layout.sizes, 0));
            return broadcast_into(s->sizes, s->y.layout.sizes, 0);
        case DIAGONAL:  // it has the sizes of a step, and does not read it
            TRY(read_operands(p, s, e, 1));
            s->operand_count = 0, s->number = e.b;
            return NULL;
        case EXPAND:
            s->operation = IDENTITY;
            TRY(read_operands(p, s, e, 1));
            TRY(read_shape(r, e.b, &shape));
            return broadcast_into(s->sizes, layout_of(&shape, AS_STORED).sizes, 0);
        case SOFTMAX:
        case ROW_SUM:
            TRY(read_operands(p, s, e, 1));
            p->steps[e.a].is_wide = 1;
            if (e.operation == ROW_SUM) s->sizes[0] = 1;
            return NULL;
        default: return (uint64_t)e.operation < OPERATION_COUNT ? read_operands(p, s, e, 3) : bad_program();
    }
}

// The output has as many axes as its entry's `input` says.
static Status *read_result(const Reader *r, ResultEntry e, Attention *p) {
    Result *result = p->results + p->result_count;
    if ((uint64_t)e.step >= p->step_count) return bad_program();
    Step *s = p->steps + e.step;
    *result = (Result){.step = e.step, .along_keys = !!e.along_keys, .format = format_of(ELEMENT_FLOAT, e.rounding)};
    s->is_wide = s->is_whole = 1;
    TRY(read_view(r, e.other, ELEMENT_FLOAT, &result->other));
    TRY(read_factors(r, e.y, &result->y.factor));
    const size_t *other = result->other.layout.sizes;
    size_t sizes[RANK];
    memcpy(sizes, s->sizes, sizeof sizes);
    sizes[0] = result->width = other[0], sizes[1] = s->sizes[result->along_keys];
    TRY(broadcast_into(sizes, other, 2));
    TRY(broadcast_into(p->sizes, other, 2));
    Tensor y = {.rank = r->views[e.y].input, .size = 1};
    const int64_t *places = r->views[e.y].view.places;
    if (!is_order(places, y.rank) || other[1] != s->sizes[!result->along_keys] || s->sizes[1] != p->sizes[1]) return misfit();
    for (size_t axis = 0; axis < RANK; y.size *= sizes[axis++])
        if (axis < y.rank) y.dims[y.rank - 1 - places[axis]] = sizes[axis];
        else if (sizes[axis] != 1) return misfit();
    TRY(make_typed_output(r->context, p->result_count, &y));
    result->y.format = format_of(y.type, r->views[e.y].view.rounding);
    result->y.data = y.data, result->y.layout = broadcast_layout(&y, places);
    return NULL;
}

// A step takes the memory of one that is no longer read. Scores are all made first, and results read last.
static void choose_slots(Attention *p) {
    size_t last_read[MOST_STEPS], free_from[2][MOST_STEPS];
    for (size_t index = 0; index < p->step_count; index++) {
        last_read[index] = index;
        for (size_t i = 0; i < p->steps[index].operand_count; i++) last_read[p->steps[index].operands[i]] = index;
    }
    for (size_t index = 0; index < p->result_count; index++) last_read[p->results[index].step] = p->step_count;
    for (size_t index = 0; index < p->step_count; index++) {
        Step *s = p->steps + index;
        size_t *count = p->slots + s->is_whole, written = s->operation == SCORES ? 0 : index;
        while (s->slot < *count && free_from[s->is_whole][s->slot] > written) s->slot++;
        *count += s->slot == *count;
        free_from[s->is_whole][s->slot] = last_read[index] + 1;
    }
}

static Status *read_program(Context *context, Attention *p, size_t *threads) {
    Tensor table;
    Reader r = {context};
    TRY(api.KernelContext_GetInputCount(context, &r.input_count));
    TRY(read_input(context, 0, &table));
    const Header *h = table.data;
    size_t bytes = table.size * sizeof(int64_t);
    if (bytes < sizeof *h || h->threads < 1 || (uint64_t)h->views > table.size || (uint64_t)h->steps > MOST_STEPS ||
        (uint64_t)h->results > MOST_RESULTS ||
        bytes != sizeof *h + h->views * sizeof(ViewEntry) + h->steps * sizeof(StepEntry) + h->results * sizeof(ResultEntry))
        return bad_program();
    r.views = (const ViewEntry *)(h + 1), r.view_count = h->views, *threads = h->threads;
    const StepEntry *steps = (const StepEntry *)(r.views + h->views);
    const ResultEntry *results = (const ResultEntry *)(steps + h->steps);

    for (size_t axis = 0; axis < RANK; axis++) p->sizes[axis] = 1;
    for (p->step_count = 0; p->step_count < (size_t)h->steps; p->step_count++) {
        TRY(read_step(&r, steps[p->step_count], p));
        TRY(broadcast_into(p->sizes, p->steps[p->step_count].sizes, 0));
    }
    for (p->result_count = 0; p->result_count < (size_t)h->results; p->result_count++)
        TRY(read_result(&r, results[p->result_count], p));
    p->keys = p->sizes[0], p->queries = p->sizes[1], p->tiles = parts(p->keys, KEYS);
    for (const Step *s = p->steps; s < p->steps + p->step_count; s++)
        if (s->is_wide && (s->sizes[0] != p->keys || s->operation == ROW_SUM)) return misfit();
    p->slots[0] = p->slots[1] = 0;
    choose_slots(p);
    return NULL;
}

static size_t total_floats(const Attention *p, const Result *r) { return r->along_keys ? 0 : p->keys * whole_tiles(r->width); }

static void add_to(float *restrict y, const float *x, size_t size) {
    for (size_t i = 0; i < size; i++) y[i] += x[i];
}

// Whoever ends a head's last part adds up all of them.
static void finish_head(const Work *w, const Band *band, float **totals) {
    const Attention *p = w->program;
    for (size_t part = 1; part < w->parts; part++) add_to(totals[0], totals[part], w->total_floats);
    float *sums = totals[0];
    for (const Result *r = p->results; r < p->results + p->result_count; sums += total_floats(p, r++))
        if (!r->along_keys) write_rows(r, band, sums, 0, p->keys);
    for (size_t part = 0; part < w->parts; part++) free(totals[part]), totals[part] = NULL;
}

// A part has every so-manyth band, which evens out a causal mask. Returns whether there was memory.
static int run_task(Work *w, Band *band, size_t task) {
    const Attention *p = w->program;
    size_t head = task / w->parts;
    float *totals[MOST_RESULTS], *next = w->totals[task] = calloc(w->total_floats + 1, sizeof(float));
    if (!next) return 0;
    for (size_t index = 0; index < p->result_count; next += total_floats(p, p->results + index++)) totals[index] = next;
    for (size_t axis = 2, rest = head; axis < RANK; rest /= p->sizes[axis++]) band->head[axis] = rest % p->sizes[axis];
    pack_head(band);
    for (size_t row = task % w->parts * BAND_ROWS; row < p->queries; row += w->parts * BAND_ROWS) {
        band->first_row = row, band->rows = smaller(BAND_ROWS, p->queries - row);
        run_band(band, totals);
    }
    if (++w->finished[head] == w->parts) finish_head(w, band, w->totals + head * w->parts);
    return 1;
}

static void take_tasks(void *work, size_t thread) {
    Work *w = work;
    Band band;
    if (!open_band(&band, w->program)) w->starved = 1;
    for (size_t task; !w->starved && (task = w->next++) < w->heads * w->parts;)
        if (!run_task(w, &band, task)) w->starved = 1;
    aligned_free(band.memory);
}

static Status *attention(Context *context) {
    Attention p;
    Work w = {.program = &p, .heads = 1};
    size_t threads = 1;
    TRY(read_program(context, &p, &threads));
    for (size_t axis = 2; axis < RANK; axis++) w.heads *= p.sizes[axis];
    for (size_t index = 0; index < p.result_count; index++) {
        const Result *r = p.results + index;
        size_t size = 1;
        for (size_t axis = 0; axis < RANK; axis++) size *= r->y.layout.sizes[axis];
        if (size && !w.heads) return misfit();
        w.total_floats += total_floats(&p, r);
    }
    if (!w.heads) return NULL;
    w.parts = smaller(parts(WANTED_TASKS, w.heads), p.queries / (FEWEST_BANDS * BAND_ROWS));
    w.parts += !w.parts;
    size_t tasks = w.heads * w.parts, elements = w.heads * p.queries * p.keys;
    w.totals = calloc(tasks, sizeof *w.totals), w.finished = calloc(w.heads, sizeof *w.finished);
    Status *status = NULL;
    if (w.totals && w.finished) status = parallel_for(context, take_tasks, smaller(threads, tasks), 8 * elements, &w);
    else w.starved = 1;
    for (size_t task = 0; w.totals && task < tasks; task++) free(w.totals[task]);
    free(w.totals), free(w.finished);
    return status || !w.starved ? status : out_of_memory();
}

const Kernel FLASH_ATTENTION = {"FlashAttention", attention, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_ANY}};
