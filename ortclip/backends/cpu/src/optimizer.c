// The norm, Adam and LAMB over many tensors at once. Outputs may be the inputs' own memory.
//
// Work is cut into chunks of a fixed size whose sums are added in order, so results do not depend on the threads.
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "update_math.h"

enum { CHUNK = 1 << 15, BLOCK = 1 << 10, LANES = 16, STREAMS = 4, AHEAD = 128 };

typedef struct {
    size_t size;
    const float *w, *g, *m, *v;
    float *next_w, *next_m, *next_v, *ratio;
} Operands;

typedef struct {
    const Operands *of;
    size_t start, size;
    double squares, direction_squares;
} Chunk;

typedef struct {
    Scalars scalars;
    Operands *tensors;
    Chunk *chunks;
    size_t tensor_count, chunk_count, elements;
} Work;

// In double, a sum of float squares neither overflows nor loses the small terms.
VECTORIZED static double sum_squares(const float *x, size_t size) {
    double lanes[LANES] = {0}, sum = 0;
    size_t length = size / (STREAMS * LANES) * LANES;
    for (size_t first = 0; first < length; first += LANES)
        for (size_t i = first; i < STREAMS * length; i += length) {  // one stream would leave memory half idle
            __builtin_prefetch(x + i + AHEAD);
#pragma omp simd
            for (size_t lane = 0; lane < LANES; lane++) lanes[lane] += (double)x[i + lane] * x[i + lane];
        }
    for (size_t i = STREAMS * length; i < size; i++) sum += (double)x[i] * x[i];
    for (size_t lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

// A pass that follows another starts where that one ended, with what is still in the cache.
static Chunk *counted_from_end(Work *work, size_t index) { return work->chunks + work->chunk_count - 1 - index; }

static void square_chunk(void *work, size_t index) {
    Chunk *chunk = ((Work *)work)->chunks + index;
    chunk->squares = sum_squares(chunk->of->g + chunk->start, chunk->size);
}

VECTORIZED static void adam_range(Scalars k, Operands t, size_t start, size_t end) {
#pragma omp simd
    for (size_t i = start; i < end; i++) {
        float w = t.w[i], g = true_gradient(k, t.g[i], w), m = next_m(k, t.m[i], g), v = next_v(k, t.v[i], g);
        t.next_m[i] = m;
        t.next_v[i] = v;
        t.next_w[i] = w - k.lr * direction(k, w, m, v);
    }
}

static void adam_chunk(void *work, size_t index) {
    const Chunk *chunk = counted_from_end(work, index);
    adam_range(((Work *)work)->scalars, *chunk->of, chunk->start, chunk->start + chunk->size);
}

VECTORIZED static void lamb_moments(Scalars k, Operands t, size_t start, size_t end, float *directions) {
#pragma omp simd
    for (size_t i = start; i < end; i++) {
        float w = t.w[i], g = true_gradient(k, t.g[i], w), m = next_m(k, t.m[i], g), v = next_v(k, t.v[i], g);
        t.next_m[i] = m;
        t.next_v[i] = v;
        directions[i - start] = direction(k, w, m, v);
    }
}

static void lamb_measure_chunk(void *work, size_t index) {
    Chunk *chunk = counted_from_end(work, index);
    float directions[BLOCK];
    for (size_t start = chunk->start, end = start + chunk->size; start < end; start += BLOCK) {
        size_t size = smaller(BLOCK, end - start);
        lamb_moments(((Work *)work)->scalars, *chunk->of, start, start + size, directions);
        chunk->squares += sum_squares(chunk->of->w + start, size);
        chunk->direction_squares += sum_squares(directions, size);
    }
}

// Computing the direction again is cheaper than a trip through memory.
VECTORIZED static void lamb_descend(Scalars k, Operands t, size_t start, size_t end, float ratio) {
#pragma omp simd
    for (size_t i = start; i < end; i++)
        t.next_w[i] = t.w[i] - k.lr * (direction(k, t.w[i], t.next_m[i], t.next_v[i]) * ratio);
}

static void lamb_descend_chunk(void *work, size_t index) {
    const Chunk *chunk = ((Work *)work)->chunks + index;
    lamb_descend(((Work *)work)->scalars, *chunk->of, chunk->start, chunk->start + chunk->size, *chunk->of->ratio);
}

static void keep(float *next, const float *old, size_t size) {
    if (next != old && size) memcpy(next, old, size * sizeof *old);
}

static Status *allocate_tensors(Work *work, size_t count) {
    work->tensor_count = count;
    work->tensors = calloc(count + 1, sizeof *work->tensors);
    return work->tensors ? NULL : out_of_memory();
}

static Status *cut_into_chunks(Work *work) {
    for (size_t i = 0; i < work->tensor_count; i++) work->elements += work->tensors[i].size;
    work->chunks = calloc(work->elements / CHUNK + work->tensor_count + 1, sizeof *work->chunks);
    if (!work->chunks) return out_of_memory();
    for (const Operands *t = work->tensors; t < work->tensors + work->tensor_count; t++)
        for (size_t start = 0; start < t->size; start += CHUNK)
            work->chunks[work->chunk_count++] = (Chunk){t, start, smaller(CHUNK, t->size - start)};
    return NULL;
}

static Status *for_each_chunk(Context *context, void (*task)(void *, size_t), Work *work) {
    return parallel_for(context, task, work->chunk_count, work->elements, work);
}

// The sums of one tensor, whose chunks begin at *next.
static Chunk totals(const Work *work, const Operands *tensor, size_t *next) {
    Chunk sum = {tensor};
    for (; *next < work->chunk_count && work->chunks[*next].of == tensor; ++*next) {
        sum.squares += work->chunks[*next].squares;
        sum.direction_squares += work->chunks[*next].direction_squares;
    }
    return sum;
}

// Inputs: tensors. Outputs: the sum of squares of each.
static Status *sum_of_squares(Context *context, Work *work) {
    size_t count, next = 0;
    Tensor x, result = {0};
    TRY(api.KernelContext_GetInputCount(context, &count));
    TRY(allocate_tensors(work, count));
    for (size_t i = 0; i < count; i++) {
        TRY(read_input(context, i, &x));
        work->tensors[i] = (Operands){.size = x.size, .g = x.data};
    }
    TRY(cut_into_chunks(work));
    TRY(for_each_chunk(context, square_chunk, work));
    for (size_t i = 0; i < count; i++) {
        TRY(make_output(context, i, &result));
        *(double *)result.data = totals(work, work->tensors + i, &next).squares;
    }
    return NULL;
}

// Inputs: apply, the scalars, then (w, g, m, v) for each parameter. Outputs: (w, m, v), and LAMB's ratio, for each.
// Everything that can fail happens here, before the first write.
static Status *read_update(Context *context, Work *work, size_t outputs_each, int *apply) {
    size_t inputs, outputs;
    float scalars[SCALAR_COUNT];
    Tensor x[4], ratio = {0};
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(api.KernelContext_GetOutputCount(context, &outputs));
    size_t count = outputs / outputs_each;
    if (outputs % outputs_each || inputs != 1 + SCALAR_COUNT + 4 * count) return invalid("ortclip: wrong operands");
    for (size_t i = 0; i <= SCALAR_COUNT; i++) {
        TRY(read_input(context, i, x));
        if (x->size != 1) return invalid("ortclip: a hyperparameter is no scalar");
        if (i) scalars[i - 1] = *(const float *)x->data;
        else *apply = *(const char *)x->data;
    }
    memcpy(&work->scalars, scalars, sizeof scalars);
    TRY(allocate_tensors(work, count));
    for (size_t i = 0; i < count; i++) {
        for (size_t role = 0; role < 4; role++) {
            TRY(read_input(context, 1 + SCALAR_COUNT + 4 * i + role, x + role));
            if (x[role].size != x->size) return invalid("ortclip: a gradient or moment does not fit its weight");
        }
        Operands read = {x->size, x[0].data, x[1].data, x[2].data, x[3].data};
        float **results[] = {&read.next_w, &read.next_m, &read.next_v, &read.ratio};
        for (size_t role = 0; role < outputs_each; role++) {
            Tensor *result = role < 3 ? x : &ratio;
            TRY(make_output(context, outputs_each * i + role, result));
            *results[role] = result->data;
        }
        work->tensors[i] = read;
    }
    return cut_into_chunks(work);
}

static Status *skip(Work *work) {
    for (const Operands *t = work->tensors; t < work->tensors + work->tensor_count; t++) {
        keep(t->next_w, t->w, t->size);
        keep(t->next_m, t->m, t->size);
        keep(t->next_v, t->v, t->size);
        if (t->ratio) *t->ratio = 0;
    }
    return NULL;
}

static Status *adam(Context *context, Work *work) {
    int apply = 0;
    TRY(read_update(context, work, 3, &apply));
    return apply ? for_each_chunk(context, adam_chunk, work) : skip(work);
}

static Status *lamb(Context *context, Work *work) {
    int apply = 0;
    size_t next = 0;
    TRY(read_update(context, work, 4, &apply));
    if (!apply) return skip(work);
    TRY(for_each_chunk(context, lamb_measure_chunk, work));
    for (const Operands *t = work->tensors; t < work->tensors + work->tensor_count; t++) {
        Chunk sums = totals(work, t, &next);
        *t->ratio = trust_ratio(sums.squares, sums.direction_squares);
    }
    return for_each_chunk(context, lamb_descend_chunk, work);
}

static Status *with_work(Context *context, Status *(*body)(Context *, Work *)) {
    Work work = {0};
    Status *status = body(context, &work);
    free(work.tensors);
    free(work.chunks);
    return status;
}

static Status *run_sum_of_squares(Context *context) { return with_work(context, sum_of_squares); }
static Status *run_adam(Context *context) { return with_work(context, adam); }
static Status *run_lamb(Context *context) { return with_work(context, lamb); }

const Kernel SUM_OF_SQUARES = {"SumOfSquares", run_sum_of_squares, {ELEMENT_FLOAT}, {ELEMENT_DOUBLE}};
const Kernel ADAM = {"Adam", run_adam, {ELEMENT_BOOL, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
const Kernel LAMB = {"Lamb", run_lamb, {ELEMENT_BOOL, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
