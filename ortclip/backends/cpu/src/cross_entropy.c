// The log-softmax of one class in each row, and its gradient. Neither stores the other classes' log-probabilities.
#include "widths.h"

#include "cross_entropy.h"

#include "vector_math.h"

enum { LANES = 16, BLOCK = 64 * LANES, CHUNK = 1 << 14 };

// Kept apart, because their sum would lose the digits of the smaller.
typedef struct {
    float largest, log_sum;
} Statistics;

typedef struct {
    Labelled x;
    size_t task_rows;
    Statistics *statistics;
    float *picked, *gradient;  // in the backward pass, `picked` is the gradient of what was picked
} Work;

ptrdiff_t place_of(const Labelled *w, size_t row) {
    size_t place = 0, stride = 1;
    if (w->labels.size == w->rows) return row;
    for (size_t axis = w->logits.rank - 1; axis--; stride *= w->labels.dims[axis]) {
        size_t at = row % w->logits.dims[axis];
        if (at >= (size_t)w->labels.dims[axis]) return -1;
        place += at * stride, row /= w->logits.dims[axis];
    }
    return place;
}

static size_t label_at(const Labelled *w, size_t place) {
    int64_t label = ((const int64_t *)w->labels.data)[place];
    return label < 0 ? label + w->classes : (size_t)label;
}

INLINE float largest_of(const float *x, size_t size) {
    float lanes[LANES], largest = -INFINITY;
    size_t whole = size / LANES * LANES;
    for (size_t lane = 0; lane < LANES; lane++) lanes[lane] = -INFINITY;
    for (size_t i = 0; i < whole; i += LANES)
#pragma omp simd
        for (size_t lane = 0; lane < LANES; lane++) lanes[lane] = x[i + lane] > lanes[lane] ? x[i + lane] : lanes[lane];
    for (size_t lane = 0; lane < LANES; lane++) largest = lanes[lane] > largest ? lanes[lane] : largest;
    for (size_t i = whole; i < size; i++) largest = x[i] > largest ? x[i] : largest;
    return largest;
}

// With `keeps`, x becomes the terms of the sum.
INLINE double sum_of_exps(float *x, size_t size, float largest, int keeps) {
    double sum = 0;
    for (size_t first = 0; first < size; first += BLOCK) {
        float part = 0;
        size_t end = smaller(first + BLOCK, size);
#pragma omp simd reduction(+ : part)
        for (size_t i = first; i < end; i++) {
            float term = vector_exp(x[i] - largest);
            part += term;
            if (keeps) x[i] = term;
        }
        sum += part;
    }
    return sum;
}

INLINE void handle_rows(const Work *w, size_t task) {
    const Labelled *l = &w->x;
    for (size_t row = task * w->task_rows; row < smaller((task + 1) * w->task_rows, l->rows); row++) {
        float *x = (float *)l->logits.data + row * l->classes;
        ptrdiff_t place = place_of(l, row);
        if (!w->gradient) {
            float largest = largest_of(x, l->classes);
            Statistics s = w->statistics[row] = (Statistics){largest, log(sum_of_exps(x, l->classes, largest, 0))};
            if (place >= 0) w->picked[place] = x[label_at(l, place)] - s.largest - s.log_sum;
            continue;
        }
        Statistics s = w->statistics[row];
        float *restrict dx = w->gradient + row * l->classes, dy = place < 0 ? 0 : w->picked[place];
        for (size_t i = 0; i < l->classes; i++) dx[i] = -dy * vector_exp(x[i] - s.largest - s.log_sum);
        if (place >= 0) dx[label_at(l, place)] += dy;
    }
}

INLINE float both_passes(const Labelled *l, ptrdiff_t place, float dy, float *x) {
    size_t classes = l->classes;
    float largest = largest_of(x, classes), own = place < 0 ? 0 : x[label_at(l, place)];
    double sum = sum_of_exps(x, classes, largest, 1);
    float scale = -dy / sum;
    for (size_t i = 0; i < classes; i++) x[i] *= scale;
    if (place >= 0) x[label_at(l, place)] += dy;
    return own - largest - (float)log(sum);
}

#define DEFINE_ROWS(lanes, attributes)                                                            \
    attributes static void rows_##lanes(void *work, size_t task) { handle_rows(work, task); }     \
    attributes static float both_##lanes(const Labelled *l, ptrdiff_t place, float dy, float *x) { \
        return both_passes(l, place, dy, x);                                                      \
    }
FOR_EACH_WIDTH(DEFINE_ROWS)

float differentiate_row(const Labelled *x, ptrdiff_t place, float dy, float *logits) {
    return WIDEST(both)(x, place, dy, logits);
}

Status *read_labels(Context *context, size_t index, Labelled *w) {
    TRY(read_input(context, index, &w->labels));
    int fits = w->logits.rank && w->labels.rank == w->logits.rank && size_from_end(&w->labels, 0) == 1;
    w->rows = 1, w->classes = size_from_end(&w->logits, 0);
    for (size_t axis = 0; fits && axis + 1 < w->logits.rank; w->rows *= w->logits.dims[axis++])
        fits = w->labels.dims[axis] <= w->logits.dims[axis];
    if (!fits) return invalid("ortclip: the labels' shape does not fit the logits");
    for (size_t i = 0; i < w->labels.size; i++)
        if (label_at(w, i) >= w->classes) return invalid("ortclip: an index is out of bounds");
    return NULL;
}

static Status *read_rows(Context *context, Work *w) {
    TRY(read_input(context, 0, &w->x.logits));
    TRY(read_labels(context, 1, &w->x));
    w->task_rows = CHUNK / (w->x.classes + 1) + 1;
    return NULL;
}

static Status *for_each_row(Context *context, Work *w) {
    size_t size = w->x.logits.size;
    return parallel_for(context, WIDEST(rows), size ? parts(w->x.rows, w->task_rows) : 0, size, w);
}

// Inputs: the logits and the labels. Outputs: the labels' log-probabilities, and each row's statistics.
static Status *log_likelihood(Context *context) {
    Work w = {0};
    TRY(read_rows(context, &w));
    Tensor picked = w.x.labels, statistics = {.rank = 2, .dims = {w.x.rows, 2}};
    TRY(make_output(context, 0, &picked));
    TRY(make_output(context, 1, &statistics));
    w.picked = picked.data, w.statistics = statistics.data;
    return for_each_row(context, &w);
}

// Inputs: the logits, the labels, the statistics, and the gradient of the log-probabilities.
static Status *log_likelihood_gradient(Context *context) {
    Work w = {0};
    Tensor statistics, dy;
    TRY(read_rows(context, &w));
    TRY(read_input(context, 2, &statistics));
    TRY(read_input(context, 3, &dy));
    if (statistics.size != 2 * w.x.rows || dy.size != w.x.labels.size)
        return invalid("ortclip: a gradient does not fit the labels");
    Tensor dx = w.x.logits;
    TRY(make_output(context, 0, &dx));
    w.picked = dy.data, w.statistics = statistics.data, w.gradient = dx.data;
    return for_each_row(context, &w);
}

const Kernel CROSS_ENTROPY = {"CrossEntropy", log_likelihood, {ELEMENT_FLOAT, ELEMENT_INT64}, {ELEMENT_FLOAT}};
const Kernel CROSS_ENTROPY_GRAD = {
    "CrossEntropyGrad", log_likelihood_gradient, {ELEMENT_FLOAT, ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
