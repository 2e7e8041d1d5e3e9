// The norm, Adam and LAMB over many tensors at once, for CUDA and HIP. Outputs may be the inputs' own memory.
//
// The operators are those of optimizer.c. Every scalar is read on the device, so nothing waits for the host, and a
// launch carries its table of tensors as an argument, so a captured graph can replay it.
// A block sums one chunk and a second launch sums the chunks, in a fixed order: results do not depend on scheduling.
#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#elif defined(__CUDACC__)
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif
#include <stdlib.h>

extern "C" {
#include "kernel.h"
}
#include "update_math.h"

#ifndef LAUNCH  // the tests have their own, which runs these kernels on the host's threads
#define THREADS 256
#define LAUNCH(kernel, blocks, stream, ...) kernel<<<blocks, THREADS, 0, stream>>>(__VA_ARGS__)
#endif

namespace {

constexpr size_t CHUNK = 1 << 14;
constexpr int MOST_TENSORS = 44;  // a launch takes 4 KB of arguments

struct Operands {
    size_t size;
    const float *w, *g, *m, *v;
    float *next_w, *next_m, *next_v;
    void *result;  // LAMB's ratio, or the sum of squares
    size_t first_chunk;
};

struct Sums {
    double squares, direction_squares;
};

struct Table {
    const bool *apply;
    const float *scalars[SCALAR_COUNT];
    Sums *sums;  // one for each chunk
    int count;
    Operands tensors[MOST_TENSORS];
};
static_assert(sizeof(Table) <= 4096, "the table must fit a launch's arguments");

struct Chunk {
    Operands t;
    size_t start, end;  // of this thread
};

__host__ __device__ size_t chunks_of(const Operands &t) { return (t.size + CHUNK - 1) / CHUNK; }

__device__ Chunk own_chunk(const Table &table) {
    int i = table.count - 1;
    while (table.tensors[i].first_chunk > blockIdx.x) i--;
    const Operands &t = table.tensors[i];
    size_t start = (blockIdx.x - t.first_chunk) * CHUNK;
    return {t, start + threadIdx.x, start + CHUNK < t.size ? start + CHUNK : t.size};
}

__device__ Scalars read_scalars(const Table &table) {
    static_assert(SCALAR_COUNT == 11, "list every scalar");
    const float *const *k = table.scalars;
    return {*k[0], *k[1], *k[2], *k[3], *k[4], *k[5], *k[6], *k[7], *k[8], *k[9], *k[10]};
}

// Every thread of the block must call this. Thread 0 gets the total.
__device__ Sums block_total(Sums own) {
    __shared__ Sums shared[THREADS];
    shared[threadIdx.x] = own;
    for (unsigned half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) {
            shared[threadIdx.x].squares += shared[threadIdx.x + half].squares;
            shared[threadIdx.x].direction_squares += shared[threadIdx.x + half].direction_squares;
        }
    }
    return shared[threadIdx.x];
}

// For launches with a block for each tensor.
__device__ Sums tensor_total(const Table &table) {
    const Operands &t = table.tensors[blockIdx.x];
    Sums own = {0, 0};
    for (size_t i = threadIdx.x; i < chunks_of(t); i += THREADS) {
        own.squares += table.sums[t.first_chunk + i].squares;
        own.direction_squares += table.sums[t.first_chunk + i].direction_squares;
    }
    return block_total(own);
}

// A skipped step copies, and only what is not in place.
__device__ void keep(const Chunk &c) {
    for (size_t i = c.start; i < c.end; i += THREADS) {
        if (c.t.next_w != c.t.w) c.t.next_w[i] = c.t.w[i];
        if (c.t.next_m != c.t.m) c.t.next_m[i] = c.t.m[i];
        if (c.t.next_v != c.t.v) c.t.next_v[i] = c.t.v[i];
    }
}

// Stores the moments of one element, and returns its direction.
__device__ float advance(Scalars k, const Operands &t, size_t i, float w) {
    float g = true_gradient(k, t.g[i], w), m = next_m(k, t.m[i], g), v = next_v(k, t.v[i], g);
    t.next_m[i] = m;
    t.next_v[i] = v;
    return direction(k, w, m, v);
}

__global__ void square_chunks(const Table table) {
    Chunk c = own_chunk(table);
    Sums own = {0, 0};
    for (size_t i = c.start; i < c.end; i += THREADS) own.squares += (double)c.t.g[i] * c.t.g[i];
    own = block_total(own);
    if (!threadIdx.x) table.sums[blockIdx.x] = own;
}

__global__ void total_squares(const Table table) {
    Sums total = tensor_total(table);
    if (!threadIdx.x) *(double *)table.tensors[blockIdx.x].result = total.squares;
}

__global__ void adam_chunks(const Table table) {
    Chunk c = own_chunk(table);
    if (!*table.apply) return keep(c);
    Scalars k = read_scalars(table);
    for (size_t i = c.start; i < c.end; i += THREADS) {
        float w = c.t.w[i];
        c.t.next_w[i] = w - k.lr * advance(k, c.t, i, w);
    }
}

__global__ void lamb_measure_chunks(const Table table) {
    Chunk c = own_chunk(table);
    Scalars k = read_scalars(table);
    Sums own = {0, 0};
    for (size_t i = c.start; *table.apply && i < c.end; i += THREADS) {
        double w = c.t.w[i], u = advance(k, c.t, i, c.t.w[i]);
        own.squares += w * w;
        own.direction_squares += u * u;
    }
    own = block_total(own);
    if (!threadIdx.x) table.sums[blockIdx.x] = own;
}

__global__ void lamb_ratios(const Table table) {
    Sums total = tensor_total(table);
    float ratio = *table.apply ? trust_ratio(total.squares, total.direction_squares) : 0;
    if (!threadIdx.x) *(float *)table.tensors[blockIdx.x].result = ratio;
}

__global__ void lamb_descend_chunks(const Table table) {
    Chunk c = own_chunk(table);
    if (!*table.apply) return keep(c);
    Scalars k = read_scalars(table);
    float ratio = *(const float *)c.t.result;
    for (size_t i = c.start; i < c.end; i += THREADS)
        c.t.next_w[i] = c.t.w[i] - k.lr * (direction(k, c.t.w[i], c.t.next_m[i], c.t.next_v[i]) * ratio);
}

enum Operator { SQUARES, ADAM_UPDATE, LAMB_UPDATE };

Status *checked(GPU(Error_t) error) {
    return error == GPU(Success) ? NULL : api.CreateStatus(STATUS_FAIL, GPU(GetErrorString)(error));
}

void launch(Operator which, const Table &table, unsigned chunks, GPU(Stream_t) stream) {
    if (which == SQUARES) {
        if (chunks) LAUNCH(square_chunks, chunks, stream, table);
        LAUNCH(total_squares, table.count, stream, table);
    } else if (which == ADAM_UPDATE) {
        if (chunks) LAUNCH(adam_chunks, chunks, stream, table);
    } else {
        if (chunks) LAUNCH(lamb_measure_chunks, chunks, stream, table);
        LAUNCH(lamb_ratios, table.count, stream, table);
        if (chunks) LAUNCH(lamb_descend_chunks, chunks, stream, table);
    }
}

Status *launch_all(Context *context, Operator which, Table &table, const Operands *tensors, size_t count) {
    void *handle;
    TRY(api.KernelContext_GetGPUComputeStream(context, &handle));
    GPU(Stream_t) stream = (GPU(Stream_t))handle;
    size_t all_chunks = 1;
    for (size_t i = 0; i < count; i++) all_chunks += chunks_of(tensors[i]);
    if (which != ADAM_UPDATE) TRY(checked(GPU(MallocAsync)((void **)&table.sums, all_chunks * sizeof(Sums), stream)));
    for (size_t next = 0; next < count;) {
        size_t chunks = 0;
        for (table.count = 0; table.count < MOST_TENSORS && next < count; table.count++, next++) {
            table.tensors[table.count] = tensors[next];
            table.tensors[table.count].first_chunk = chunks;
            chunks += chunks_of(tensors[next]);
        }
        launch(which, table, (unsigned)chunks, stream);
    }
    if (table.sums) TRY(checked(GPU(FreeAsync)(table.sums, stream)));
    return checked(GPU(GetLastError)());
}

Status *read_squares(Context *context, size_t index, Operands *t) {
    Tensor x, result = {};
    TRY(read_input(context, index, &x));
    TRY(make_output(context, index, &result));
    t->size = x.size, t->g = (const float *)x.data, t->result = result.data;
    return NULL;
}

Status *read_shared(Context *context, Table *table) {
    Tensor x;
    for (size_t i = 0; i <= SCALAR_COUNT; i++) {
        TRY(read_input(context, i, &x));
        if (x.size != 1) return invalid("ortclip: a hyperparameter is no scalar");
        if (i) table->scalars[i - 1] = (const float *)x.data;
        else table->apply = (const bool *)x.data;
    }
    return NULL;
}

Status *read_parameter(Context *context, size_t index, size_t outputs_each, Operands *t) {
    Tensor x, ratio = {};
    const float **inputs[] = {&t->w, &t->g, &t->m, &t->v};
    float **outputs[] = {&t->next_w, &t->next_m, &t->next_v};
    for (size_t role = 4; role--;) {  // ends on the weight, whose shape the outputs take
        TRY(read_input(context, 1 + SCALAR_COUNT + 4 * index + role, &x));
        if (role < 3 && x.size != t->size) return invalid("ortclip: a gradient or moment does not fit its weight");
        t->size = x.size, *inputs[role] = (const float *)x.data;
    }
    for (size_t role = 0; role < 3; role++) {
        TRY(make_output(context, outputs_each * index + role, &x));
        *outputs[role] = (float *)x.data;
    }
    if (outputs_each == 4) TRY(make_output(context, 4 * index + 3, &ratio));
    t->result = ratio.data;
    return NULL;
}

// Everything that can be refused is read before the first launch.
template <Operator which>
Status *compute(Context *context) {
    constexpr size_t outputs_each = which == SQUARES ? 1 : which == ADAM_UPDATE ? 3 : 4;
    size_t inputs, outputs;
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(api.KernelContext_GetOutputCount(context, &outputs));
    size_t count = outputs / outputs_each;
    if (outputs % outputs_each || inputs != (which == SQUARES ? count : 1 + SCALAR_COUNT + 4 * count))
        return invalid("ortclip: wrong operands");
    Table table = {};
    if (which != SQUARES) TRY(read_shared(context, &table));
    Operands *tensors = (Operands *)calloc(count + 1, sizeof *tensors);
    Status *status = tensors ? NULL : api.CreateStatus(STATUS_FAIL, "ortclip: out of memory");
    for (size_t i = 0; i < count && !status; i++)
        status = which == SQUARES ? read_squares(context, i, tensors + i)
                                  : read_parameter(context, i, outputs_each, tensors + i);
    if (!status) status = launch_all(context, which, table, tensors, count);
    free(tensors);
    return status;
}

}  // namespace

#ifndef __HIP_DEVICE_COMPILE__  // HIP would copy constants to the device, and these point into the host
extern "C" const Kernel SUM_OF_SQUARES = {"SumOfSquares", compute<SQUARES>, {ELEMENT_FLOAT}, {ELEMENT_DOUBLE}};
extern "C" const Kernel ADAM = {"Adam", compute<ADAM_UPDATE>, {ELEMENT_BOOL, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
extern "C" const Kernel LAMB = {"Lamb", compute<LAMB_UPDATE>, {ELEMENT_BOOL, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
#endif
