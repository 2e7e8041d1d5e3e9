// A linear layer, cross-entropy and the gradients of both, on a chunk of rows at a time. The logits never exist whole.
//
// Inputs: the settings, the labels, which of them count, the gradient of their log-probabilities, the layer's input and
// weight, and then those of the bias, `right`, `left` and label smoothing's two that the settings name.
// Outputs: the log-probabilities, and under smoothing their means. Then, with G for the logits' gradient, those of
// G · right, Gᵀ · left and G's column sums that the settings name. The last is memory for the kernel itself.
#include <math.h>
#include <string.h>

#include "bounds.h"
#include "cross_entropy.h"
#include "matmul.h"
#include "sheet.h"
#include "vector_math.h"

// A chunk has about this many logits, but is deep enough for the weight's gradient to be added to seldom.
enum { CHUNK_LOGITS = 1 << 22, FEWEST_ROWS = BLOCK_DEPTH, SUMMED_COLUMNS = 1024 };

// As linear_loss.py writes it. All but `threads` and the roundings are 0 or 1.
typedef struct {
    int64_t threads, turns_weight, has_bias, has_right, turns_right, has_left, turns_left_matmul, has_sums, smooths;
    int64_t rounding, adds_bias_after;  // ONNX's number for the 16-bit type of the matmul's result and of its gradient
    int64_t x_rounding, weight_rounding, right_rounding, left_rounding;
} Settings;

typedef struct {
    Context *context;
    Settings settings;
    Labelled labelled;
    const uint8_t *counted;  // NULL if all are
    const float *dy;
    Matrix x, weight, bias, right, left;
    size_t depth, right_width, left_width;
    float *picked, *right_matmul, *left_matmul, *sums;

    // The chunk: the numbers of its rows, its logits, and room for its rows of one other matrix.
    size_t *rows, count;
    float *logits, *gathered;
    int is_first;
} Work;

static Matrix dense(void *data, size_t columns, Format format) { return (Matrix){data, columns, 1, format}; }

// Of a tensor whose leading axes are all rows.
static Status *read_matrix(Context *context, size_t index, int is_turned, int64_t rounding, Matrix *m, size_t *rows,
                           size_t *columns) {
    Tensor x;
    TRY(read_input(context, index, &x));
    if (!holds_floats(&x) || !x.rank) return invalid("ortclip: a fused loss's operand is no matrix of floats");
    size_t sizes[2] = {1, size_from_end(&x, 0)};
    for (size_t axis = 1; axis < x.rank; axis++) sizes[0] *= size_from_end(&x, axis);
    *m = dense(x.data, sizes[1], format_of(x.type, rounding));
    if (is_turned) *m = transposed(*m);
    *rows = sizes[is_turned], *columns = sizes[!is_turned];
    return NULL;
}

static Status *read_operands(Work *w) {
    Context *context = w->context;
    const Settings *s = &w->settings;
    Labelled *l = &w->labelled;
    Tensor table, counted, dy;
    size_t x_rows = 0, rows, columns, next = 6;
    TRY(read_input(context, 0, &table));
    if (table.size * sizeof(int64_t) != sizeof *s || *(const int64_t *)table.data < 1)
        return invalid("ortclip: a fused loss's settings are invalid");
    memcpy(&w->settings, table.data, sizeof *s);
    TRY(read_matrix(context, 4, 0, s->x_rounding, &w->x, &x_rows, &w->depth));
    TRY(read_matrix(context, 5, !!s->turns_weight, s->weight_rounding, &w->weight, &rows, &columns));
    TRY(read_input(context, 1, &l->logits));
    if (l->logits.rank) l->logits.dims[l->logits.rank - 1] = columns;
    TRY(read_labels(context, 1, l));
    TRY(read_input(context, 2, &counted));
    TRY(read_input(context, 3, &dy));
    int fits = x_rows == l->rows && rows == w->depth && dy.size == l->labels.size && dy.type == ELEMENT_FLOAT;
    if (counted.rank == l->labels.rank && !memcmp(counted.dims, l->labels.dims, counted.rank * sizeof *counted.dims))
        w->counted = counted.data;
    w->dy = dy.data;
    if (s->has_bias) {
        TRY(read_matrix(context, next++, 0, 0, &w->bias, &rows, &columns));
        fits &= rows == 1 && columns == l->classes && w->bias.format == FLOAT32, w->bias.row_step = 0;
    }
    if (s->has_right) {
        TRY(read_matrix(context, next++, !!s->turns_right, s->right_rounding, &w->right, &rows, &w->right_width));
        fits &= rows == l->classes;
    }
    if (s->has_left) {
        TRY(read_matrix(context, next++, 0, s->left_rounding, &w->left, &rows, &w->left_width));
        fits &= rows == l->rows;
    }
    if (s->smooths) {
        TRY(read_gradient_of_terms(context, next++, l));
        TRY(read_class_weights(context, next, l));
    }
    return fits ? NULL : invalid("ortclip: the shapes of a fused loss's operands do not fit");
}

static Status *make_zeros(Context *context, size_t index, Tensor shape, float **data) {
    TRY(make_output(context, index, &shape));
    size_t size = 1;
    for (size_t axis = 0; axis < shape.rank; axis++) size *= shape.dims[axis];
    if (size) memset(shape.data, 0, size * sizeof(float));
    *data = shape.data;
    return NULL;
}

static Status *make_outputs(Work *w, size_t chunk_rows) {
    const Settings *s = &w->settings;
    int64_t rows = w->labelled.rows, classes = w->labelled.classes, turned = !!s->turns_left_matmul;
    size_t next = 0, widest = w->depth;
    TRY(make_zeros(w->context, next++, w->labelled.labels, &w->picked));
    if (s->smooths) TRY(make_zeros(w->context, next++, w->labelled.labels, &w->labelled.means));
    if (s->has_right) TRY(make_zeros(w->context, next++, (Tensor){.rank = 2, .dims = {rows, w->right_width}}, &w->right_matmul));
    if (s->has_left) {
        Tensor y = {.rank = 2};
        y.dims[turned] = classes, y.dims[!turned] = w->left_width;
        TRY(make_output(w->context, next++, &y));
        w->left_matmul = y.data;
    }
    if (s->has_sums) TRY(make_zeros(w->context, next++, (Tensor){.rank = 1, .dims = {classes}}, &w->sums));
    widest = w->right_width > widest ? w->right_width : widest, widest = w->left_width > widest ? w->left_width : widest;
    size_t numbers = parts(chunk_rows * sizeof *w->rows / sizeof(float), WHOLE) * WHOLE;
    Tensor memory = {.rank = 1, .dims = {numbers + chunk_rows * (classes + widest) + 1}};
    TRY(make_output(w->context, next, &memory));
    w->rows = memory.data, w->logits = (float *)memory.data + numbers, w->gathered = w->logits + chunk_rows * classes;
    return NULL;
}

// An ignored row adds zeros, unless it has inf or NaN. The first always runs, to pass on those of the weights.
static int matters(const Work *w, size_t row) {
    const float *d_each = w->labelled.d_each;
    if (!row || !w->counted || w->counted[row] || w->dy[row] != 0 || (d_each && d_each[row] != 0)) return 1;
    if (w->left.data && w->left.data != w->x.data && !is_finite(bounds_of(from(w->left, row, 0), 1, w->left_width))) return 1;
    return !is_finite(bounds_of(from(w->x, row, 0), 1, w->depth));
}

static Matrix gather(const Work *w, Matrix m, size_t width) {
    if (w->count && w->rows[w->count - 1] - w->rows[0] == w->count - 1) return from(m, w->rows[0], 0);
    Matrix gathered = dense(w->gathered, width, m.format);
    for (size_t i = 0; width && i < w->count; i++)
        memcpy(from(gathered, i, 0).data, from(m, w->rows[i], 0).data, width * bytes_of(m.format));
    return gathered;
}

static void differentiate(void *work, size_t index) {
    const Work *w = work;
    size_t row = w->rows[index], classes = w->labelled.classes;
    float *x = w->logits + index * classes;
    const float *bias = w->settings.adds_bias_after ? w->bias.data : NULL;
    for (size_t i = 0; bias && i < classes; i++) x[i] += bias[i];
    w->picked[row] = differentiate_row(&w->labelled, row, w->dy[row], x);
    // The matmuls round the gradient as they read it. The bias's gradient needs that only if it was part of the matmul.
    if (w->settings.has_sums && !bias) store_floats(format_of(ELEMENT_FLOAT, w->settings.rounding), x, classes, x);
}

static void add_columns(void *work, size_t index) {
    const Work *w = work;
    size_t classes = w->labelled.classes, first = index * SUMMED_COLUMNS, size = smaller(SUMMED_COLUMNS, classes - first);
    double sums[SUMMED_COLUMNS];
    for (size_t j = 0; j < size; j++) sums[j] = w->sums[first + j];
    for (size_t i = 0; i < w->count; i++)
        for (size_t j = 0; j < size; j++) sums[j] += w->logits[i * classes + first + j];
    for (size_t j = 0; j < size; j++) w->sums[first + j] = sums[j];
}

static Status *run_chunk(Work *w) {
    size_t classes = w->labelled.classes, threads = w->settings.threads, elements = w->count * classes;
    Matrix logits = dense(w->logits, classes, format_of(ELEMENT_FLOAT, w->settings.rounding)), none = {0};
    int is_late = !!w->settings.adds_bias_after;
    Block forward = {gather(w, w->x, w->depth), w->weight, is_late ? none : w->bias, logits, w->count, w->depth, classes, 1};
    TRY(matmul_whole(w->context, forward, threads));
    TRY(parallel_for(w->context, differentiate, w->count, elements, w));
    if (w->settings.has_sums) TRY(parallel_for(w->context, add_columns, parts(classes, SUMMED_COLUMNS), elements, w));
    if (w->settings.has_right) {
        size_t width = w->right_width;
        Block b = {logits, w->right, none, dense(w->gathered, width, FLOAT32), w->count, classes, width, 1};
        TRY(matmul_whole(w->context, b, threads));
        for (size_t i = 0; width && i < w->count; i++)
            memcpy(w->right_matmul + w->rows[i] * width, w->gathered + i * width, width * sizeof(float));
    }
    if (w->settings.has_left) {
        Matrix left = gather(w, w->left, w->left_width);
        Block b = w->settings.turns_left_matmul ? (Block){transposed(left), logits, .rows = w->left_width, .columns = classes}
                                                : (Block){transposed(logits), left, .rows = classes, .columns = w->left_width};
        b.y = dense(w->left_matmul, b.columns, FLOAT32), b.start = w->is_first ? none : b.y, b.depth = w->count, b.factor = 1;
        TRY(matmul_whole(w->context, b, threads));
    }
    return NULL;
}

static Status *linear_cross_entropy(Context *context) {
    Work w = {.context = context, .is_first = 1};
    TRY(read_operands(&w));
    size_t rows = w.labelled.rows, live = 0, most = CHUNK_LOGITS / (w.labelled.classes + 1);
    most = smaller(most < FEWEST_ROWS ? FEWEST_ROWS : most, rows);
    for (size_t row = 0; row < rows; row++) live += matters(&w, row);
    size_t even = live ? parts(live, parts(live, most)) : 0, row = 0;
    TRY(make_outputs(&w, most));  // not `even`: the runtime's pool reuses memory of the same size
    do {
        for (w.count = 0; row < rows && w.count < even; row++)
            if (matters(&w, row)) w.rows[w.count++] = row;
        TRY(run_chunk(&w));
        w.is_first = 0;
    } while (live -= w.count);
    return NULL;
}

const Kernel LINEAR_CROSS_ENTROPY = {
    "LinearCrossEntropy", linear_cross_entropy, {ELEMENT_INT64, ELEMENT_INT64, ELEMENT_BOOL, ELEMENT_ANY}, {ELEMENT_FLOAT}};
