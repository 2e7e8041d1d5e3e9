// The log-softmax of one class in each row, and its gradient. Neither stores the other classes' log-probabilities.
//
// As in GatherElements, the labels may cover fewer rows than the logits have, and may count from the end.
#include "widths.h"

#include "kernel.h"
#include "vector_math.h"

enum { LANES = 16, BLOCK = 64 * LANES, CHUNK = 1 << 14 };

// Kept apart, because their sum would lose the digits of the smaller.
typedef struct {
    float largest, log_sum;
} Statistics;

typedef struct {
    Tensor logits, labels;
    size_t rows, classes, task_rows;
    Statistics *statistics;
    float *picked, *gradient;  // in the backward pass, `picked` is the gradient of what was picked
} Work;

// The row's place among the labels, or -1.
static ptrdiff_t place_of(const Work *w, size_t row) {
    size_t place = 0, stride = 1;
    if (w->labels.size == w->rows) return row;
    for (size_t axis = w->logits.rank - 1; axis--; stride *= w->labels.dims[axis]) {
        size_t at = row % w->logits.dims[axis];
        if (at >= (size_t)w->labels.dims[axis]) return -1;
        place += at * stride, row /= w->logits.dims[axis];
    }
    return place;
}

static size_t label_at(const Work *w, size_t place) {
    int64_t label = ((const int64_t *)w->labels.data)[place];
    return label < 0 ? label + w->classes : (size_t)label;
}

INLINE Statistics measured(const float *x, size_t size) {
    float lanes[LANES], largest = -INFINITY;
    size_t whole = size / LANES * LANES;
    double sum = 0;
    for (size_t lane = 0; lane < LANES; lane++) lanes[lane] = -INFINITY;
    for (size_t i = 0; i < whole; i += LANES)
#pragma omp simd
        for (size_t lane = 0; lane < LANES; lane++) lanes[lane] = x[i + lane] > lanes[lane] ? x[i + lane] : lanes[lane];
    for (size_t lane = 0; lane < LANES; lane++) largest = lanes[lane] > largest ? lanes[lane] : largest;
    for (size_t i = whole; i < size; i++) largest = x[i] > largest ? x[i] : largest;
    for (size_t first = 0; first < size; first += BLOCK) {
        float part = 0;
        size_t end = smaller(first + BLOCK, size);
#pragma omp simd reduction(+ : part)
        for (size_t i = first; i < end; i++) part += vector_exp(x[i] - largest);
        sum += part;
    }
    return (Statistics){largest, log(sum)};
}

INLINE void handle_rows(const Work *w, size_t task) {
    for (size_t row = task * w->task_rows; row < smaller((task + 1) * w->task_rows, w->rows); row++) {
        const float *x = (const float *)w->logits.data + row * w->classes;
        ptrdiff_t place = place_of(w, row);
        if (!w->gradient) {
            Statistics s = w->statistics[row] = measured(x, w->classes);
            if (place >= 0) w->picked[place] = x[label_at(w, place)] - s.largest - s.log_sum;
            continue;
        }
        Statistics s = w->statistics[row];
        float *restrict dx = w->gradient + row * w->classes, dy = place < 0 ? 0 : w->picked[place];
        for (size_t i = 0; i < w->classes; i++) dx[i] = -dy * vector_exp(x[i] - s.largest - s.log_sum);
        if (place >= 0) dx[label_at(w, place)] += dy;
    }
}

#define DEFINE_ROWS(lanes, attributes) \
    attributes static void rows_##lanes(void *work, size_t task) { handle_rows(work, task); }
FOR_EACH_WIDTH(DEFINE_ROWS)

static Status *read_rows(Context *context, Work *w) {
    TRY(read_input(context, 0, &w->logits));
    TRY(read_input(context, 1, &w->labels));
    int fits = w->logits.rank && w->labels.rank == w->logits.rank && size_from_end(&w->labels, 0) == 1;
    w->rows = 1, w->classes = size_from_end(&w->logits, 0), w->task_rows = CHUNK / (w->classes + 1) + 1;
    for (size_t axis = 0; fits && axis + 1 < w->logits.rank; w->rows *= w->logits.dims[axis++])
        fits = w->labels.dims[axis] <= w->logits.dims[axis];
    if (!fits) return invalid("ortclip: the labels' shape does not fit the logits");
    for (size_t i = 0; i < w->labels.size; i++)
        if (label_at(w, i) >= w->classes) return invalid("ortclip: an index is out of bounds");
    return NULL;
}

static Status *for_each_row(Context *context, Work *w) {
    return parallel_for(context, WIDEST(rows), w->logits.size ? parts(w->rows, w->task_rows) : 0, w->logits.size, w);
}

// Inputs: the logits and the labels. Outputs: the labels' log-probabilities, and each row's statistics.
static Status *log_likelihood(Context *context) {
    Work w = {0};
    TRY(read_rows(context, &w));
    Tensor picked = w.labels, statistics = {.rank = 2, .dims = {w.rows, 2}};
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
    if (statistics.size != 2 * w.rows || dy.size != w.labels.size)
        return invalid("ortclip: a gradient does not fit the labels");
    Tensor dx = w.logits;
    TRY(make_output(context, 0, &dx));
    w.picked = dy.data, w.statistics = statistics.data, w.gradient = dx.data;
    return for_each_row(context, &w);
}

const Kernel LOG_LIKELIHOOD = {"LogLikelihood", log_likelihood, {ELEMENT_FLOAT, ELEMENT_INT64}, {ELEMENT_FLOAT}};
const Kernel LOG_LIKELIHOOD_GRADIENT = {
    "LogLikelihoodGradient", log_likelihood_gradient, {ELEMENT_FLOAT, ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
