// Sums the result of a chain of elementwise operators over its first axes, its last axes or both, without storing it.
//
// That covers the gradients of biases, softmax and the normalisations. Each task makes sums of its own, which are
// then added in order, so results do not depend on the threads.

#include "program.h"

// A task adds at least FEWEST_ROWS rows, to make its own sums worth their memory, and so few that float is enough.
enum { LANES = 16, FEWEST_ROWS = 32, MOST_ROWS = 256 };

// As elementwise.py writes it. The axes from `first_kept` to `end_kept` are the ones not summed over.
typedef struct {
    int64_t first_kept, end_kept, keeps_axes, is_mean;
} Settings;

// The chain's result is seen as [outer, kept, inner].
typedef struct {
    Program program;
    size_t outer, kept, inner, task_size;
    float *partial;  // rows of `kept` sums
} Work;

typedef struct {
    float *sums;
    size_t length, done;
    double sum;
} Progress;

static void add_to_columns(void *state, size_t start, size_t size, const float *values) {
    Progress *p = state;
    for (size_t run; size; size -= run, values += run) {
        float *restrict sums = p->sums + p->done;
        run = smaller(size, p->length - p->done);
        for (size_t i = 0; i < run; i++) sums[i] += values[i];
        p->done = p->done + run == p->length ? 0 : p->done + run;
    }
}

static void add_along_rows(void *state, size_t start, size_t size, const float *values) {
    Progress *p = state;
    for (size_t run; size; size -= run, values += run) {
        size_t i = 0;
        run = smaller(size, p->length - p->done);
        if (run >= LANES) {
            typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
            Four a = {0}, b = {0}, c = {0}, d = {0};
            for (const Four *x = (const Four *)values; i + LANES <= run; i += LANES, x += 4)
                a += x[0], b += x[1], c += x[2], d += x[3];
            a = (a + b) + (c + d);
            p->sum += (a[0] + a[1]) + (a[2] + a[3]);
        }
        for (; i < run; i++) p->sum += values[i];
        if ((p->done += run) == p->length) *p->sums++ = p->sum, p->sum = 0, p->done = 0;
    }
}

static void sum_part(void *work, size_t task) {
    const Work *w = work;
    size_t first = task * w->task_size, end = smaller(first + w->task_size, w->program.result.size);
    Progress columns = {w->partial + task * w->kept, w->kept}, rows = {w->partial + first / w->inner, w->inner};
    if (w->inner == 1) run_program(&w->program, first, end, NULL, add_to_columns, &columns);
    else run_program(&w->program, first, end, NULL, add_along_rows, &rows);
}

static void add_up(const float *partial, size_t rows, size_t kept, double divisor, float *y) {
    for (size_t first = 0; first < kept; first += BLOCK) {
        double sums[BLOCK];
        size_t size = smaller(BLOCK, kept - first);
        for (size_t i = 0; i < size; i++) sums[i] = 0;
        for (size_t row = 0; row < rows; row++)
            for (size_t i = 0; i < size; i++) sums[i] += partial[row * kept + first + i];
        for (size_t i = 0; i < size; i++) y[first + i] = sums[i] / divisor;
    }
}

static Status *reduction(Context *context) {
    Work w;
    Tensor y = {0};
    const int64_t *table;
    TRY(read_program(context, sizeof(Settings) / sizeof *table, &table, &w.program));
    const Settings *settings = (const Settings *)table;
    const Tensor *x = &w.program.result;
    w.outer = w.kept = w.inner = 1;
    for (int64_t axis = 0; axis < (int64_t)x->rank; axis++) {
        size_t *part = axis < settings->first_kept ? &w.outer : axis < settings->end_kept ? &w.kept : &w.inner;
        *part *= x->dims[axis];
        if (part == &w.kept || settings->keeps_axes) y.dims[y.rank++] = part == &w.kept ? x->dims[axis] : 1;
    }
    TRY(make_output(context, 0, &y));
    if (!w.kept) return NULL;
    if (w.kept == 1) w.inner *= w.outer, w.outer = 1;

    size_t rows = smaller(parts(CHUNK, w.kept) + FEWEST_ROWS, MOST_ROWS);
    w.task_size = w.inner > 1 ? parts(CHUNK, w.inner) * w.inner : rows * w.kept;
    size_t tasks = parts(x->size, w.task_size), partial_rows = w.inner > 1 ? w.outer : tasks;
    if (!(w.partial = calloc(partial_rows * w.kept + 1, sizeof *w.partial))) return out_of_memory();
    Status *status = parallel_for(context, sum_part, tasks, x->size, &w);
    // The runtime's mean of nothing is 0.
    add_up(w.partial, partial_rows, w.kept, settings->is_mean && x->size ? w.outer * w.inner : 1, y.data);
    free(w.partial);
    return status;
}

const Kernel REDUCTION = {"Reduction", reduction, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_FLOAT}};
