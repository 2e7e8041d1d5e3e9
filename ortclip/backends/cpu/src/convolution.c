// Conv and ConvTranspose over the whole batch at once, for weights that change at every step.
//
// Inputs: the geometry, x, w and an optional bias. For a weight gradient, w is the gradient of the layer's result. It is
// a convolution in which all three tensors have their first two axes exchanged.
#include <string.h>

#include "depthwise.h"
#include "gathered_matmul.h"

enum { AXES = 3 };  // fewer spatial axes are led by axes of size 1
enum { MOST_DEPTHWISE_OUTPUTS = 4 };  // in a group
enum { PIECE = 1 << 14 };             // words that one task converts

// As convolution.py writes it. `extra` is ConvTranspose's output_padding, or else the most outputs wanted.
typedef struct {
    int64_t transposed, groups, is_weight_gradient, x_rounding, w_rounding, y_rounding;
    struct { int64_t stride, dilation, before, after, extra; } axes[AXES];
} Geometry;

// Two leading axes, which are batch and channel or the weight's two, and the spatial ones.
typedef struct {
    float *data;
    ptrdiff_t counts[2], steps[2], sizes[AXES], strides[AXES];
    ptrdiff_t inputs, group_step;  // of x: the channels in a group, and the way to the next group
} Image;

typedef struct {
    ptrdiff_t count, start, step;
} Run;

typedef struct {
    Image from, to;
    ptrdiff_t before[AXES];
} Padding;

static void lay_out(Image *image, int swapped) {
    ptrdiff_t size = 1;
    for (int axis = AXES; axis--; size *= image->sizes[axis]) image->strides[axis] = size;
    image->steps[!swapped] = size;
    image->steps[swapped] = size * image->counts[!swapped];
}

static size_t plane_size(const Image *image) { return image->sizes[0] * image->strides[0]; }

static Image image_of(const Tensor *tensor, int swapped) {
    Image image = {tensor->data, {tensor->dims[swapped], tensor->dims[!swapped]}, {0}, {1, 1, 1}};
    for (size_t axis = 2; axis < tensor->rank; axis++) image.sizes[AXES + axis - tensor->rank] = tensor->dims[axis];
    lay_out(&image, swapped);
    return image;
}

static void pad_planes(void *work, size_t first) {
    const Padding *p = work;
    const Image *from = &p->from, *to = &p->to;
    for (ptrdiff_t second = 0; second < from->counts[1]; second++) {
        const float *source = from->data + first * from->steps[0] + second % from->inputs * from->steps[1] +
                              second / from->inputs * from->group_step;
        float *plane = to->data + first * to->steps[0] + second * to->steps[1];
        memset(plane, 0, plane_size(to) * sizeof *plane);
        for (ptrdiff_t z = 0; z < from->sizes[0]; z++)
            for (ptrdiff_t y = 0; y < from->sizes[1]; y++, source += from->sizes[2])
                memcpy(plane + (z + p->before[0]) * to->strides[0] + (y + p->before[1]) * to->strides[1] + p->before[2],
                       source, from->sizes[2] * sizeof *plane);
    }
}

// Every sum of one element from each run, the last run fastest.
static ptrdiff_t *table(const Run *runs, size_t run_count, size_t *length) {
    *length = 1;
    for (size_t i = 0; i < run_count; i++) *length *= runs[i].count;
    ptrdiff_t *offsets = calloc(*length + 1, sizeof *offsets);
    for (size_t i = run_count, filled = 1; offsets && *length && i--; filled *= runs[i].count)
        for (ptrdiff_t n = runs[i].count; n--;)
            for (size_t j = 0; j < filled; j++) offsets[n * filled + j] = offsets[j] + runs[i].start + n * runs[i].step;
    return offsets;
}

static Run scaled(Run run, ptrdiff_t stride) { return (Run){run.count, run.start * stride, run.step * stride}; }

// Which outputs a phase makes along one axis, and from which taps.
typedef struct {
    Run x_outputs, y_outputs, x_taps, w_taps;
} Sweep;

// The same for all spatial axes, after a place for the images or the input channels.
typedef struct {
    Run x_outputs[1 + AXES], y_outputs[1 + AXES], x_taps[1 + AXES], w_taps[1 + AXES];
} Sweeps;

static Status *matmul_phase(Context *context, const Geometry *g, const Image *x, const Image *w, const Image *y,
                            ImplicitGemm p, Sweeps *sweeps) {
    int in = !g->transposed;  // the weight's axis of input channels
    ptrdiff_t inputs = x->counts[1] / g->groups, outputs = y->counts[1] / g->groups;
    Run *x_rows = sweeps->x_outputs, *y_rows = sweeps->y_outputs, *x_depth = sweeps->x_taps, *w_depth = sweeps->w_taps;
    x_rows[0] = (Run){x->counts[0], 0, x->steps[0]}, y_rows[0] = (Run){y->counts[0], 0, y->steps[0]};
    x_depth[0] = (Run){inputs, 0, x->steps[1]}, w_depth[0] = (Run){inputs, 0, w->steps[in]};
    Run w_columns = {outputs, 0, w->steps[!in]}, y_columns = {outputs, 0, y->steps[1]};
    p.a = (Gathered){x->data, table(x_rows, 1 + AXES, &p.rows), table(x_depth, 1 + AXES, &p.depth), x->group_step};
    p.b = (Gathered){w->data, table(w_depth, 1 + AXES, &p.depth), table(&w_columns, 1, &p.columns),
                     w->counts[0] / g->groups * w->steps[0]};
    p.c = (Gathered){y->data, table(y_rows, 1 + AXES, &p.rows), table(&y_columns, 1, &p.columns), outputs * y->steps[1]};
    ptrdiff_t *tables[] = {p.a.rows, p.a.columns, p.b.rows, p.b.columns, p.c.rows, p.c.columns};
    int allocated = 1;
    for (int i = 0; i < 6; i++) allocated &= tables[i] != NULL;
    Status *status = allocated ? implicit_gemm(context, &p) : out_of_memory();
    for (int i = 0; i < 6; i++) free(tables[i]);
    return status;
}

// In a transposed convolution, outputs that are a stride apart read the same taps: an ordinary convolution each.
static Sweep transposed_sweep(const Geometry *g, int axis, ptrdiff_t phase, ptrdiff_t taps, ptrdiff_t outputs,
                              ptrdiff_t padded_by) {
    ptrdiff_t stride = g->axes[axis].stride, dilation = g->axes[axis].dilation, reach = phase + g->axes[axis].before;
    ptrdiff_t first = 0, step = 1, count = outputs > phase ? parts(outputs - phase, stride) : 0;
    while (first < taps && (reach - first * dilation) % stride) first++;
    while (step * dilation % stride) step++;
    ptrdiff_t used = parts(taps - first, step), start = padded_by + (reach - first * dilation) / stride;
    return (Sweep){{count, 0, 1}, {count, phase, stride}, {used, start, -step * dilation / stride}, {used, first, step}};
}

static size_t count_phases(const Geometry *g) {
    return g->transposed ? g->axes[0].stride * g->axes[1].stride * g->axes[2].stride : 1;
}

// The phase's sweeps, as offsets within the planes of the padded x, of w and of y.
static void plan_phase(const Geometry *g, const Padding *padding, const Image *w, const Image *y, ptrdiff_t phase,
                       Sweeps *sweeps) {
    for (int axis = 0; axis < AXES; phase /= g->axes[axis++].stride) {
        ptrdiff_t stride = g->axes[axis].stride, taps = w->sizes[axis], outputs = y->sizes[axis];
        Sweep s = {{outputs, 0, stride}, {outputs, 0, 1}, {taps, 0, g->axes[axis].dilation}, {taps, 0, 1}};
        if (g->transposed) s = transposed_sweep(g, axis, phase % stride, taps, outputs, padding->before[axis]);
        sweeps->x_outputs[1 + axis] = scaled(s.x_outputs, padding->to.strides[axis]);
        sweeps->x_taps[1 + axis] = scaled(s.x_taps, padding->to.strides[axis]);
        sweeps->y_outputs[1 + axis] = scaled(s.y_outputs, y->strides[axis]);
        sweeps->w_taps[1 + axis] = scaled(s.w_taps, w->strides[axis]);
    }
}

static Status *as_implicit_gemm(Context *context, const Geometry *g, Padding *padding, const Image *w, const Image *y,
                                ImplicitGemm matmul) {
    const Image *x = &padding->from;
    float *padded = NULL;
    Status *status = NULL;
    if (memcmp(padding->to.sizes, x->sizes, sizeof x->sizes)) {
        size_t size = x->counts[0] * padding->to.steps[0];
        if (!(padding->to.data = padded = malloc((size + 1) * sizeof *padded))) return out_of_memory();
        status = parallel_for(context, pad_planes, x->counts[0], size, padding);
        x = &padding->to;
    }
    for (size_t phase = 0; !status && phase < count_phases(g); phase++) {
        Sweeps sweeps;
        plan_phase(g, padding, w, y, phase, &sweeps);
        status = matmul_phase(context, g, x, w, y, matmul, &sweeps);
    }
    free(padded);
    return status;
}

static Status *as_depthwise(Context *context, const Geometry *g, Padding *padding, const Image *w, const Image *y,
                            ImplicitGemm matmul) {
    const Image *x = &padding->from;
    int in = !g->transposed;  // the weight's axis of input channels
    Depthwise d = {.bias = matmul.bias, .format = matmul.format, .images = x->counts[0], .groups = g->groups};
    d.phase_count = count_phases(g);
    d.inputs = x->counts[1] / g->groups, d.outputs = y->counts[1] / g->groups, d.padded_size = plane_size(&padding->to);
    d.x = (Planes){x->data, plane_size(x), {x->steps[0], x->steps[1], x->group_step}};
    d.y = (Planes){y->data, plane_size(y), {y->steps[0], y->steps[1]}};
    d.w = (Planes){w->data, plane_size(w), {w->counts[0] / g->groups * w->steps[0], w->steps[!in], w->steps[in]}};
    Run inside[AXES];
    for (int axis = 0; axis < AXES; axis++)
        inside[axis] = scaled((Run){x->sizes[axis], padding->before[axis], 1}, padding->to.strides[axis]);
    d.padded_places = table(inside, AXES, &d.x.size), d.phases = calloc(d.phase_count, sizeof *d.phases);
    int allocated = d.padded_places && d.phases;
    for (Phase *p = d.phases; allocated && p < d.phases + d.phase_count; p++) {
        Sweeps s;
        plan_phase(g, padding, w, y, p - d.phases, &s);
        p->x_places = table(s.x_outputs + 1, AXES, &p->outputs), p->y_places = table(s.y_outputs + 1, AXES, &p->outputs);
        p->x_taps = table(s.x_taps + 1, AXES, &p->taps), p->w_taps = table(s.w_taps + 1, AXES, &p->taps);
        allocated = p->x_places && p->y_places && p->x_taps && p->w_taps;
    }
    Status *status = allocated ? convolve_depthwise(context, &d) : out_of_memory();
    for (Phase *p = d.phases; p && p < d.phases + d.phase_count; p++)
        free(p->x_places), free(p->y_places), free(p->x_taps), free(p->w_taps);
    free(d.padded_places), free(d.phases);
    return status;
}

// Sets the spatial sizes of the output, and of the padded input.
static Status *measure(const Geometry *g, const Image *w, Image *y, Padding *padding) {
    for (int axis = 0; axis < AXES; axis++) {
        ptrdiff_t stride = g->axes[axis].stride, before = g->axes[axis].before, after = g->axes[axis].after;
        ptrdiff_t size = padding->from.sizes[axis], span = g->axes[axis].dilation * (w->sizes[axis] - 1) + 1;
        if (stride < 1 || g->axes[axis].dilation < 1 || before < 0 || after < 0 || g->axes[axis].extra < 0 || span < 1)
            return invalid("ortclip: a convolution's strides, dilations or pads are out of range");
        if (g->transposed) {
            y->sizes[axis] = (size - 1) * stride + span + g->axes[axis].extra - before - after;
            after = (y->sizes[axis] - 1 + before) / stride - (size - 1);
            after = after > 0 ? after : 0;
            before = span - 1 > before ? parts(span - 1 - before, stride) : 0;
        } else {
            ptrdiff_t room = size + before + after - span;
            y->sizes[axis] = room < 0 ? 0 : smaller(room / stride + 1, g->axes[axis].extra);
        }
        if (y->sizes[axis] < 1) return invalid("ortclip: an input is smaller than its convolution's kernel");
        padding->before[axis] = before;
        padding->to.sizes[axis] = before + size + after;
    }
    return NULL;
}

// The input as a weight gradient sees it has its first two axes exchanged, but its groups still lie along the second.
static Image input_of(const Geometry *g, const Tensor *x) {
    int swapped = !!g->is_weight_gradient;
    Image image = image_of(x, swapped);
    if (swapped) image.counts[0] /= g->groups, image.counts[1] *= g->groups;
    image.inputs = image.counts[1] / g->groups;
    image.group_step = swapped ? image.counts[0] * image.steps[0] : image.inputs * image.steps[1];
    return image;
}

// A tensor as [outer, depth, inner]. A pair is two numbers that are half the depth apart, so that runs stay runs.
typedef struct {
    Matrix lines;
    int in_pairs;
    size_t numbers, words, pieces;  // in a line
    float *to;
} Conversion;

static void convert_piece(void *work, size_t task) {
    const Conversion *c = work;
    size_t line = task / c->pieces, first = task % c->pieces * PIECE, end = smaller(first + PIECE, c->words);
    size_t paired = c->numbers - c->words > first ? smaller(c->numbers - c->words, end) : first;
    Matrix x = from(c->lines, line, 0);
    float *to = c->to + line * c->words;
    if (paired > first) pair_up(x.format, from(x, 0, first).data, from(x, 0, c->words + first).data, paired - first, to + first);
    if (c->in_pairs) pair_up(x.format, from(x, 0, paired).data, NULL, end - paired, to + paired);
    else load_floats(x.format, from(x, 0, first).data, end - first, to + first);
}

// Replaces a tensor by its words, if it is not plain floats. It is summed along `axis`, in so many groups.
static Status *to_words(Context *context, Tensor *x, Format format, int in_pairs, size_t axis, size_t groups, float **own) {
    if (format == FLOAT32) return NULL;
    size_t lines = groups * (axis ? x->dims[0] : 1), depth = x->dims[axis] / groups, inner = 1;
    for (size_t later = axis + 1; later < x->rank; later++) inner *= x->dims[later];
    Conversion c = {{x->data, depth * inner, 1, format}, in_pairs, depth * inner, words_for(depth, in_pairs) * inner};
    if (!(x->data = *own = c.to = malloc((lines * c.words + 1) * sizeof(float)))) return out_of_memory();
    x->dims[axis] = groups * words_for(depth, in_pairs), c.pieces = parts(c.words, PIECE);
    return parallel_for(context, convert_piece, lines * c.pieces, x->size, &c);
}

static Status *convolve(Context *context, float **own) {
    size_t inputs;
    Tensor settings, x, w, bias = {.type = ELEMENT_FLOAT}, y;
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(read_input(context, 0, &settings));
    TRY(read_input(context, 1, &x));
    TRY(read_input(context, 2, &w));
    if (inputs > 3) TRY(read_input(context, 3, &bias));
    const Geometry *g = settings.data;
    if (settings.size * sizeof(int64_t) != sizeof *g || x.rank < 3 || x.rank > 2 + AXES || w.rank != x.rank || g->groups < 1 ||
        !holds_floats(&x) || !holds_floats(&w) || bias.type != ELEMENT_FLOAT)
        return invalid("ortclip: a convolution's operands have the wrong rank or type");

    int swapped = !!g->is_weight_gradient;
    Image image = input_of(g, &x), weight = image_of(&w, swapped);
    Image result = {NULL, {image.counts[0], g->transposed ? weight.counts[1] * g->groups : weight.counts[0]}};
    ptrdiff_t channels = g->transposed ? weight.counts[0] : weight.counts[1] * g->groups;
    int bias_fits = inputs <= 3 || (ptrdiff_t)bias.size == result.counts[1];
    if (image.counts[1] != channels || x.dims[1] % g->groups || weight.counts[0] % g->groups || !bias_fits)
        return invalid("ortclip: an input's channels do not fit its convolution's weights");

    int is_depthwise = g->groups > 1 && result.counts[1] <= MOST_DEPTHWISE_OUTPUTS * g->groups;
    Format x_format = format_of(x.type, g->x_rounding), w_format = format_of(w.type, g->w_rounding);
    Tile tile = tile_for(is_depthwise ? FLOAT32 : x_format, w_format);
    TRY(to_words(context, &x, x_format, tile.in_pairs, !swapped, swapped ? 1 : g->groups, own));
    TRY(to_words(context, &w, w_format, tile.in_pairs, !swapped && !g->transposed, g->transposed ? g->groups : 1, own + 1));
    image = input_of(g, &x), weight = image_of(&w, swapped);

    Padding padding = {image, image};
    TRY(measure(g, &weight, &result, &padding));
    lay_out(&result, swapped);
    y.rank = x.rank, y.dims[0] = result.counts[swapped], y.dims[1] = result.counts[!swapped];
    for (size_t axis = 2; axis < y.rank; axis++) y.dims[axis] = result.sizes[AXES + axis - y.rank];
    TRY(make_typed_output(context, 0, &y));
    result.data = y.data;

    lay_out(&padding.to, 0);
    padding.to.group_step = image.inputs * padding.to.steps[1];
    ImplicitGemm matmul = {.tile = tile, .format = format_of(y.type, g->y_rounding), .bias = bias.data, .groups = g->groups};
    return (is_depthwise ? as_depthwise : as_implicit_gemm)(context, g, &padding, &weight, &result, matmul);
}

static Status *convolution(Context *context) {
    float *words[2] = {0};
    Status *status = convolve(context, words);
    free(words[0]), free(words[1]);
    return status;
}

const Kernel CONVOLUTION = {"Convolution", convolution, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_ANY}};
