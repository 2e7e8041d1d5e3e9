// MaxPool with its indices, which the gradient needs. The first of a tie wins, and NaN only if it leads its window.
//
// Inputs: the geometry and x. Outputs: the maxima, and their places in x.
#include "kernel.h"

enum { AXES = 3, TASK_ELEMENTS = 1 << 14 };  // fewer spatial axes are led by axes of size 1

// As max_pool.py writes it.
typedef struct {
    int64_t rounds_up;
    struct { int64_t kernel, stride, before, after; } axes[AXES];
} Geometry;

typedef struct {
    const Geometry *geometry;
    const float *x;
    float *y;
    int64_t *places;
    ptrdiff_t sizes[AXES], windows[AXES];
    size_t planes, task_planes;
} Work;

typedef struct {
    ptrdiff_t start, end;
} Span;

// The part of a window that is inside the image.
static inline Span span(const Work *w, int axis, ptrdiff_t window) {
    ptrdiff_t start = window * w->geometry->axes[axis].stride - w->geometry->axes[axis].before;
    return (Span){start > 0 ? start : 0, smaller(start + w->geometry->axes[axis].kernel, w->sizes[axis])};
}

static inline ptrdiff_t winner(const Work *w, size_t plane, Span deep, Span high, Span wide) {
    ptrdiff_t width = w->sizes[2], layer = w->sizes[1] * width, first = plane * w->sizes[0] * layer;
    ptrdiff_t place = first + deep.start * layer + high.start * width + wide.start;
    float most = w->x[place];
    for (ptrdiff_t z = deep.start; z < deep.end; z++)
        for (ptrdiff_t y = high.start; y < high.end; y++)
            for (ptrdiff_t row = first + z * layer + y * width, i = row + wide.start; i < row + wide.end; i++) {
                place ^= (place ^ i) & -(ptrdiff_t)(w->x[i] > most);  // a branch here is mispredicted half the time
                most = w->x[i] > most ? w->x[i] : most;
            }
    return place;
}

static void pool_planes(void *work, size_t task) {
    const Work w = *(const Work *)work;
    size_t plane = task * w.task_planes, next = plane * w.windows[0] * w.windows[1] * w.windows[2];
    for (size_t end = smaller(plane + w.task_planes, w.planes); plane < end; plane++)
        for (ptrdiff_t z = 0; z < w.windows[0]; z++)
            for (ptrdiff_t y = 0; y < w.windows[1]; y++) {
                Span deep = span(&w, 0, z), high = span(&w, 1, y);
                for (ptrdiff_t x = 0; x < w.windows[2]; x++, next++)
                    w.y[next] = w.x[w.places[next] = winner(&w, plane, deep, high, span(&w, 2, x))];
            }
}

static Status *count_windows(Work *w, int axis) {
    const Geometry *g = w->geometry;
    ptrdiff_t kernel = g->axes[axis].kernel, stride = g->axes[axis].stride, before = g->axes[axis].before;
    ptrdiff_t after = g->axes[axis].after, size = w->sizes[axis];
    if (stride < 1 || before < 0 || after < 0 || before >= kernel || after >= kernel)
        return invalid("ortclip: a pool's strides or pads are out of range");
    ptrdiff_t count = (size + before + after - kernel + stride + (g->rounds_up ? stride - 1 : 0)) / stride;
    w->windows[axis] = count - ((count - 1) * stride >= size + before);  // none starts past the image
    return size && w->windows[axis] > 0 ? NULL : invalid("ortclip: an input is smaller than its pool's window");
}

static Status *window_maxima(Context *context) {
    Tensor settings, x, y;
    TRY(read_input(context, 0, &settings));
    TRY(read_input(context, 1, &x));
    if (settings.size * sizeof(int64_t) != sizeof(Geometry) || x.rank < 3 || x.rank > 2 + AXES)
        return invalid("ortclip: a pool's operands have the wrong rank");
    Work w = {settings.data, x.data, .sizes = {1, 1, 1}, .planes = x.dims[0] * x.dims[1]};
    for (size_t axis = 2; axis < x.rank; axis++) w.sizes[AXES + axis - x.rank] = x.dims[axis];
    for (int axis = 0; axis < AXES; axis++) {
        TRY(count_windows(&w, axis));
        if (axis + x.rank < 2 + AXES && w.windows[axis] != 1) return invalid("ortclip: a pool has too many axes");
    }
    y = x;
    for (size_t axis = 2; axis < x.rank; axis++) y.dims[axis] = w.windows[AXES + axis - x.rank];
    TRY(make_output(context, 0, &y));
    w.y = y.data;
    TRY(make_output(context, 1, &y));
    w.places = y.data, w.task_planes = parts(TASK_ELEMENTS, w.sizes[0] * w.sizes[1] * w.sizes[2]);
    return parallel_for(context, pool_planes, parts(w.planes, w.task_planes), x.size, &w);
}

const Kernel MAX_POOL_WITH_INDICES = {"MaxPoolWithIndices", window_maxima, {ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_FLOAT, ELEMENT_INT64}};
