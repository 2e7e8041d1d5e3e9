#include "widths.h"

#include "depthwise.h"

#include <stdatomic.h>
#include <string.h>

#include "transpose.h"

// Nine outputs at a time suit the weight gradients of square kernels. Sums restart after DEPTH taps, for accuracy.
enum { LANES = 8, TILE = 9, DEPTH = 256, TASK_ELEMENTS = 1 << 13 };

typedef VECTOR_OF(LANES) Lanes;

typedef struct {
    const Depthwise *depthwise;
    size_t task_images, image_tasks;
    atomic_int lacks_memory;
} Plan;

// woven[places[i]][lane] = planes[lane][i], or the other way round. Without places, they are in order.
INLINE void weave(float *const *planes, size_t size, const ptrdiff_t *places, Lanes *woven, int backwards) {
#define AT(i, lane) ((float *)(woven + (places ? places[i] : (ptrdiff_t)(i))) + (lane))
    size_t i = 0;
    for (; i + 4 <= size; i += 4)
        for (size_t lane = 0; lane < LANES; lane += 4) {
            float *apart[4] = {planes[lane] + i, planes[lane + 1] + i, planes[lane + 2] + i, planes[lane + 3] + i};
            float *together[4] = {AT(i, lane), AT(i + 1, lane), AT(i + 2, lane), AT(i + 3, lane)};
            transpose_four((const float **)(backwards ? together : apart), backwards ? apart : together);
        }
    for (; i < size; i++)
        for (size_t lane = 0; lane < LANES; lane++)
            if (backwards) planes[lane][i] = *AT(i, lane);
            else *AT(i, lane) = planes[lane][i];
#undef AT
}

INLINE void add_phase(const Phase *p, const Lanes *x, const Lanes *w, Lanes *y) {
    for (size_t first = 0; first < p->taps; first += DEPTH)
        for (size_t i = 0; i < p->outputs; i += TILE) {
            const Lanes *windows[TILE];
            Lanes sums[TILE] = {{0}};
            for (size_t j = 0; j < TILE; j++) windows[j] = x + p->x_places[smaller(i + j, p->outputs - 1)];
            for (size_t k = first, end = smaller(first + DEPTH, p->taps); k < end; k++)
                for (size_t j = 0; j < TILE; j++) sums[j] += windows[j][p->x_taps[k]] * w[p->w_taps[k]];
            for (size_t j = 0; j < TILE; j++)
                if (i + j < p->outputs) y[p->y_places[i + j]] += sums[j];
        }
}

// LANES channels from `first` on. Lanes beyond the last channel repeat it.
static void convolve_lanes(const Depthwise *d, size_t first, size_t image, size_t end, Lanes *x) {
    Lanes *w = x + d->padded_size, *y = w + d->w.size, bias;
    ptrdiff_t x_starts[LANES], w_starts[LANES], y_starts[LANES];
    for (size_t lane = 0; lane < LANES; lane++) {
        size_t channel = smaller(first + lane, d->groups * d->outputs - 1), group = channel / d->outputs;
        x_starts[lane] = group * d->x.steps[2], y_starts[lane] = channel * d->y.steps[1];
        w_starts[lane] = group * d->w.steps[0] + channel % d->outputs * d->w.steps[1];
        bias[lane] = d->bias ? d->bias[channel] : 0;
    }
    memset(x, 0, d->padded_size * sizeof *x);
    float *planes[LANES];
    for (int has_w = 0; image < end; image++, has_w = d->inputs == 1) {
        for (size_t i = 0; i < d->y.size; i++) y[i] = bias;
        for (size_t input = 0; input < d->inputs; input++) {
            for (size_t lane = 0; lane < LANES; lane++) planes[lane] = d->w.data + w_starts[lane] + input * d->w.steps[2];
            if (!has_w) weave(planes, d->w.size, NULL, w, 0);
            for (size_t lane = 0; lane < LANES; lane++)
                planes[lane] = d->x.data + x_starts[lane] + image * d->x.steps[0] + input * d->x.steps[1];
            weave(planes, d->x.size, d->padded_places, x, 0);
            for (size_t phase = 0; phase < d->phase_count; phase++) add_phase(d->phases + phase, x, w, y);
        }
        void *results[LANES];
        for (size_t lane = 0; lane < LANES; lane++) {
            results[lane] = element(d->y.data, d->format, y_starts[lane] + image * d->y.steps[0]);
            planes[lane] = d->format == FLOAT32 ? results[lane] : (float *)(y + d->y.size) + lane * d->y.size;
        }
        weave(planes, d->y.size, NULL, y, 1);
        for (size_t lane = 0; lane < LANES; lane++) store_floats(d->format, planes[lane], d->y.size, results[lane]);
    }
}

static void convolve_part(void *work, size_t task) {
    Plan *plan = work;
    const Depthwise *d = plan->depthwise;
    size_t image = task % plan->image_tasks * plan->task_images, end = smaller(image + plan->task_images, d->images);
    Lanes *scratch = aligned_alloc(sizeof(Lanes), (d->padded_size + d->w.size + 2 * d->y.size) * sizeof(Lanes));
    if (scratch) convolve_lanes(d, task / plan->image_tasks * LANES, image, end, scratch);
    else plan->lacks_memory = 1;
    aligned_free(scratch);
}

Status *convolve_depthwise(Context *context, const Depthwise *d) {
    size_t channels = d->groups * d->outputs, elements = d->inputs * d->padded_size + d->y.size;
    Plan plan = {d, parts(TASK_ELEMENTS, elements)};
    plan.image_tasks = parts(d->images, plan.task_images);
    size_t tasks = parts(channels, LANES) * plan.image_tasks;
    TRY(parallel_for(context, convolve_part, tasks, d->images * channels * elements, &plan));
    return plan.lacks_memory ? out_of_memory() : NULL;
}
