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

// The row's place among the labels, or -1.
static ptrdiff_t place_of(const Labelled *w, size_t row) {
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

// Of the logits' distances from the largest.
INLINE double weighted_sum(const Labelled *l, const float *x, float largest) {
    double sum = 0;
    for (size_t first = 0; first < l->classes; first += BLOCK) {
        float part = 0;
        size_t end = smaller(first + BLOCK, l->classes);
#pragma omp simd reduction(+ : part)
        for (size_t i = first; i < end; i++) part += l->class_weights[i] * (x[i] - largest);
        sum += part;
    }
    return sum;
}

INLINE float mean_of(const Labelled *l, double weighted, float log_sum) {
    return (weighted - (double)log_sum * l->weight_sum) / l->classes;
}

// The gradient of the log-probabilities, summed over the classes.
INLINE float total_gradient(const Labelled *l, ptrdiff_t place, float dy) {
    return l->d_each ? dy + l->d_each[place] * l->weight_sum : dy;
}

INLINE void add_own_gradients(const Labelled *l, ptrdiff_t place, float dy, float *restrict dx) {
    if (l->d_each)
        for (size_t i = 0; i < l->classes; i++) dx[i] += l->d_each[place] * l->class_weights[i];
    if (place >= 0) dx[label_at(l, place)] += dy;
}

static void handle_rows(void *work, size_t task) {
    const Work *w = work;
    const Labelled *l = &w->x;
    for (size_t row = task * w->task_rows; row < smaller((task + 1) * w->task_rows, l->rows); row++) {
        float *x = (float *)l->logits.data + row * l->classes;
        ptrdiff_t place = place_of(l, row);
        if (!w->gradient) {
            float largest = largest_of(x, l->classes);
            Statistics s = w->statistics[row] = (Statistics){largest, log(sum_of_exps(x, l->classes, largest, 0))};
            if (place >= 0) w->picked[place] = x[label_at(l, place)] - s.largest - s.log_sum;
            if (l->means) l->means[place] = mean_of(l, weighted_sum(l, x, largest), s.log_sum);
            continue;
        }
        Statistics s = w->statistics[row];
        float *restrict dx = w->gradient + row * l->classes, dy = place < 0 ? 0 : w->picked[place];
        float total = total_gradient(l, place, dy);
        for (size_t i = 0; i < l->classes; i++) dx[i] = -total * vector_exp(x[i] - s.largest - s.log_sum);
        add_own_gradients(l, place, dy, dx);
    }
}

float differentiate_row(const Labelled *l, ptrdiff_t place, float dy, float *x) {
    size_t classes = l->classes;
    float largest = largest_of(x, classes), own = place < 0 ? 0 : x[label_at(l, place)];
    double weighted = l->means ? weighted_sum(l, x, largest) : 0, sum = sum_of_exps(x, classes, largest, 1);
    float scale = -total_gradient(l, place, dy) / sum;
    for (size_t i = 0; i < classes; i++) x[i] *= scale;
    add_own_gradients(l, place, dy, x);
    if (l->means) l->means[place] = mean_of(l, weighted, log(sum));
    return own - largest - (float)log(sum);
}

Status *read_labels(Context *context, size_t index, Labelled *w) {
    TRY(read_input(context, index, &w->labels));
    int fits = w->labels.type == ELEMENT_INT64 && w->logits.rank && w->labels.rank == w->logits.rank &&
               size_from_end(&w->labels, 0) == 1;
    w->rows = 1, w->classes = size_from_end(&w->logits, 0);
    for (size_t axis = 0; fits && axis + 1 < w->logits.rank; w->rows *= w->logits.dims[axis++])
        fits = w->labels.dims[axis] <= w->logits.dims[axis];
    if (!fits) return invalid("ortclip: the labels' shape does not fit the logits");
    for (size_t i = 0; i < w->labels.size; i++)
        if (label_at(w, i) >= w->classes) return invalid("ortclip: an index is out of bounds");
    return NULL;
}

static Status *read_floats(Context *context, size_t index, size_t count, const float **data) {
    Tensor x;
    TRY(read_input(context, index, &x));
    *data = x.data;
    return x.type == ELEMENT_FLOAT && x.size == count ? NULL : invalid("ortclip: label smoothing does not fit the logits");
}

Status *read_class_weights(Context *context, size_t index, Labelled *x) {
    TRY(read_floats(context, index, x->classes, &x->class_weights));
    double sum = 0;
    for (size_t i = 0; i < x->classes; i++) sum += x->class_weights[i];
    x->weight_sum = sum;
    return x->labels.size == x->rows ? NULL : invalid("ortclip: label smoothing needs a label for each row");
}

Status *read_gradient_of_terms(Context *context, size_t index, Labelled *x) {
    return read_floats(context, index, x->rows, &x->d_each);
}

static Status *read_rows(Context *context, Work *w) {
    TRY(read_input(context, 0, &w->x.logits));
    TRY(read_labels(context, 1, &w->x));
    w->task_rows = CHUNK / (w->x.classes + 1) + 1;
    return NULL;
}

static Status *for_each_row(Context *context, Work *w) {
    size_t size = w->x.logits.size;
    return parallel_for(context, handle_rows, size ? parts(w->x.rows, w->task_rows) : 0, size, w);
}

// Inputs: the logits, the labels, and under smoothing the classes' weights.
// Outputs: the labels' log-probabilities, under smoothing the means, and each row's statistics.
static Status *cross_entropy(Context *context) {
    Work w = {0};
    size_t inputs, next = 0;
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(read_rows(context, &w));
    Tensor picked = w.x.labels, means = picked, statistics = {.rank = 2, .dims = {w.x.rows, 2}};
    TRY(make_output(context, next++, &picked));
    if (inputs > 2) {
        TRY(read_class_weights(context, 2, &w.x));
        TRY(make_output(context, next++, &means));
        w.x.means = means.data;
    }
    TRY(make_output(context, next, &statistics));
    w.picked = picked.data, w.statistics = statistics.data;
    return for_each_row(context, &w);
}

// Inputs: the logits, the labels, the statistics, and the gradient of the labels' log-probabilities.
// Under smoothing, that of the means' terms and the classes' weights follow.
static Status *cross_entropy_grad(Context *context) {
    Work w = {0};
    size_t inputs;
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    Tensor statistics, dy;
    TRY(read_rows(context, &w));
    TRY(read_input(context, 2, &statistics));
    TRY(read_input(context, 3, &dy));
    if (statistics.size != 2 * w.x.rows || dy.size != w.x.labels.size)
        return invalid("ortclip: a gradient does not fit the labels");
    if (inputs > 4) {
        TRY(read_gradient_of_terms(context, 4, &w.x));
        TRY(read_class_weights(context, 5, &w.x));
    }
    Tensor dx = w.x.logits;
    TRY(make_output(context, 0, &dx));
    w.picked = dy.data, w.statistics = statistics.data, w.gradient = dx.data;
    return for_each_row(context, &w);
}

const Kernel CROSS_ENTROPY = {"CrossEntropy", cross_entropy, {ELEMENT_FLOAT, ELEMENT_ANY}, {ELEMENT_FLOAT}};
const Kernel CROSS_ENTROPY_GRAD = {
    "CrossEntropyGrad", cross_entropy_grad, {ELEMENT_FLOAT, ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
