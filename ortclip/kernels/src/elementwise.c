// A chain of elementwise operators, run block by block so that its intermediate values never leave the cache.
//
// Inputs: the program, then its operands, which broadcast. An instruction is (operation, a, b, c); a, b and c number
// the operands and then the results of earlier instructions. The last result is the output. Truth values are 0 and 1.
#include "kernel.h"
#include "vector_math.h"

enum { BLOCK = 256, CHUNK = 64 * BLOCK, MOST_VALUES = 96, MOST_INPUTS = 48, RANK = 8 };

// In the order of OPERATIONS in kernels/elementwise.py.
#define OPERATIONS(X)                          \
    X(ADD, a[i] + b[i])                        \
    X(SUB, a[i] - b[i])                        \
    X(MUL, a[i] * b[i])                        \
    X(DIV, a[i] / b[i])                        \
    X(NEG, -a[i])                              \
    X(SQRT, sqrtf(a[i]))                       \
    X(EXP, vector_exp(a[i]))                   \
    X(TANH, vector_tanh(a[i]))                 \
    X(ERF, vector_erf(a[i]))                   \
    X(SIGMOID, 1 / (1 + vector_exp(-a[i])))    \
    X(RELU, a[i] < 0 ? 0 : a[i])               \
    X(GREATER, a[i] > b[i] ? 1.f : 0.f)        \
    X(LESS, a[i] < b[i] ? 1.f : 0.f)           \
    X(WHERE, chosen(a[i], b[i], c[i]))

#define NAME(name, formula) name,
enum { OPERATIONS(NAME) OPERATION_COUNT };

typedef struct {
    int64_t operation, a, b, c;
} Instruction;

// An operand's place in the output, innermost axis first. Neighbouring axes that behave alike are merged.
typedef struct {
    const float *data;
    size_t rank, extents[RANK], strides[RANK];
} Operand;

typedef struct {
    const Instruction *program;
    size_t length, input_count, size;
    Operand inputs[MOST_INPUTS];
    float *output;
} Work;

INLINE float chosen(float condition, float yes, float no) { return condition != 0 ? yes : no; }

INLINE void execute(int64_t operation, size_t size, const float *a, const float *b, const float *c, float *restrict y) {
    switch (operation) {
#define CASE(name, formula) \
    case name:              \
        for (size_t i = 0; i < size; i++) y[i] = formula; \
        break;
        OPERATIONS(CASE)
    }
}

// The operand's elements from `start` on, copied to `spare` unless they lie in a row already.
INLINE const float *fetch(const Operand *x, size_t start, size_t size, float *spare) {
    size_t index[RANK] = {0}, offset = 0;
    if (x->rank == 1 && x->strides[0]) return x->data + start;
    for (size_t axis = 0; axis < x->rank; start /= x->extents[axis++])
        offset += (index[axis] = start % x->extents[axis]) * x->strides[axis];
    if (x->strides[0] && index[0] + size <= x->extents[0]) return x->data + offset;
    for (size_t done = 0, run; done < size; done += run) {
        run = smaller(size - done, x->extents[0] - index[0]);
        if (x->strides[0]) memcpy(spare + done, x->data + offset, run * sizeof *spare);
        else for (size_t i = 0; i < run; i++) spare[done + i] = x->data[offset];
        offset -= index[0] * x->strides[0], index[0] = 0;
        for (size_t axis = 1; axis < x->rank; index[axis++] = 0) {
            offset += x->strides[axis];
            if (++index[axis] < x->extents[axis]) break;
            offset -= x->extents[axis] * x->strides[axis];
        }
    }
    return spare;
}

VECTORIZED static void run_range(const Work *work, size_t first, size_t end) {
    _Alignas(64) float storage[MOST_VALUES][BLOCK];
    const float *values[MOST_VALUES];
    for (size_t start = first; start < end; start += BLOCK) {
        size_t size = smaller(BLOCK, end - start), next = 0;
        for (const Operand *x = work->inputs; next < work->input_count; next++, x++)
            if (start == first || x->rank > 1 || x->strides[0]) values[next] = fetch(x, start, size, storage[next]);
        for (const Instruction *now = work->program; now < work->program + work->length; now++, next++) {
            float *result = now + 1 == work->program + work->length ? work->output + start : storage[next];
            execute(now->operation, size, values[now->a], values[now->b], values[now->c], result);
            values[next] = result;
        }
    }
}

static void run_chunk(void *work, size_t index) {
    run_range(work, index * CHUNK, smaller((index + 1) * CHUNK, ((Work *)work)->size));
}

static int64_t size_from_end(const Tensor *x, size_t axis) { return axis < x->rank ? x->dims[x->rank - 1 - axis] : 1; }

static Operand placed(const Tensor *x, const Tensor *output) {
    Operand operand = {x->data, 0, {1}};
    for (size_t axis = 0, stride = 1; axis < output->rank; stride *= size_from_end(x, axis++)) {
        size_t extent = size_from_end(output, axis), repeated = size_from_end(x, axis) == 1;
        if (extent == 1) continue;
        if (operand.rank && repeated == !operand.strides[operand.rank - 1]) operand.extents[operand.rank - 1] *= extent;
        else operand.extents[operand.rank] = extent, operand.strides[operand.rank++] = repeated ? 0 : stride;
    }
    operand.rank += !operand.rank;
    return operand;
}

static Status *read_program(Context *context, Work *work) {
    Tensor program;
    TRY(api.KernelContext_GetInputCount(context, &work->input_count));
    TRY(read_input(context, 0, &program));
    work->program = program.data, work->length = program.size / 4, work->input_count--;
    int valid = work->length && work->input_count <= MOST_INPUTS && work->input_count + work->length <= MOST_VALUES;
    for (size_t i = 0; valid && i < work->length; i++) {
        Instruction now = work->program[i];
        uint64_t known = work->input_count + i;
        valid = (uint64_t)now.operation < OPERATION_COUNT && (uint64_t)now.a < known && (uint64_t)now.b < known && (uint64_t)now.c < known;
    }
    return valid ? NULL : invalid("ortclip: an elementwise program is invalid");
}

static Status *elementwise(Context *context) {
    Work work;
    Tensor inputs[MOST_INPUTS], output = {0};
    TRY(read_program(context, &work));
    for (size_t i = 0; i < work.input_count; i++) {
        TRY(read_input(context, 1 + i, inputs + i));
        if (inputs[i].rank > output.rank) output.rank = inputs[i].rank;
    }
    if (output.rank > RANK) return invalid("ortclip: an elementwise operand has too many axes");
    work.size = 1;
    for (size_t axis = 0; axis < output.rank; axis++) {
        int64_t size = 1;
        for (size_t i = 0; i < work.input_count; i++) {
            int64_t own = size_from_end(inputs + i, axis);
            if (own != 1 && size != 1 && own != size) return invalid("ortclip: the shapes of two operands do not broadcast");
            if (own != 1) size = own;
        }
        work.size *= output.dims[output.rank - 1 - axis] = size;
    }
    TRY(make_output(context, 0, &output));
    work.output = output.data;
    for (size_t i = 0; i < work.input_count; i++) work.inputs[i] = placed(inputs + i, &output);
    return parallel_for(context, run_chunk, parts(work.size, CHUNK), work.size, &work);
}

const Kernel ELEMENTWISE = {"Elementwise", elementwise, {ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
