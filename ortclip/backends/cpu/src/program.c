#include "widths.h"

#include "program.h"

#include "operations.h"
#include "sheet.h"

enum { AHEAD = 2 * BLOCK };

INLINE void execute(int64_t operation, size_t size, const float *a, const float *b, const float *c, float *restrict y) {
    size_t whole = parts(size, WHOLE) * WHOLE;
    switch (operation) {
#define CASE(name, formula)                                                    \
    case name:                                                                 \
        _Pragma("omp simd") for (size_t i = 0; i < whole; i++) y[i] = formula; \
        break;
        OPERATIONS(CASE)
    }
}

INLINE void copy_run(const Operand *x, size_t offset, size_t size, float *restrict to) {
    const float *numbers = x->data;
    const uint8_t *truths = x->data;
    const uint16_t *halves = x->data;
    if (!x->strides[0]) {
        float repeated = x->type == ELEMENT_FLOAT  ? numbers[offset]
                         : x->type == ELEMENT_BOOL ? truths[offset] != 0
                                                   : widened(halves[offset]);
        for (size_t i = 0; i < size; i++) to[i] = repeated;
    } else if (x->type == ELEMENT_BOOL) {
        for (size_t i = 0; i < size; i++) to[i] = truths[offset + i] ? 1.f : 0.f;
    } else if (x->type == ELEMENT_BFLOAT16) {
        for (size_t i = 0; i < size; i += 32) __builtin_prefetch(halves + offset + 2 * AHEAD + i);
        for (size_t i = 0; i < size; i++) to[i] = widened(halves[offset + i]);
    } else {
        memcpy(to, numbers + offset, size * sizeof *to);
    }
}

// The operand's elements from `start` on, copied to `spare` unless they are whole vectors of floats in a row already.
INLINE const float *fetch(const Operand *x, size_t start, size_t size, float *spare) {
    size_t index[RANK], offset = 0, last = x->rank - 1;
    for (size_t axis = 0; axis < last; start /= x->extents[axis++])
        offset += (index[axis] = start % x->extents[axis]) * x->strides[axis];
    offset += (index[last] = start) * x->strides[last];
    if (x->strides[0] && x->type == ELEMENT_FLOAT && size % WHOLE == 0 && index[0] + size <= x->extents[0]) {
        const float *values = (const float *)x->data + offset;
        if (!last && start + AHEAD + BLOCK <= x->extents[0])
            for (size_t i = 0; i < BLOCK; i += 16) __builtin_prefetch(values + AHEAD + i);
        return values;
    }
    for (size_t done = 0, run; done < size; done += run) {
        run = smaller(size - done, x->extents[0] - index[0]);
        copy_run(x, offset, run, spare + done);
        offset -= index[0] * x->strides[0], index[0] = 0;
        for (size_t axis = 1; axis < x->rank; index[axis++] = 0) {
            offset += x->strides[axis];
            if (++index[axis] < x->extents[axis]) break;
            offset -= x->extents[axis] * x->strides[axis];
        }
    }
    for (; size % WHOLE; size++) spare[size] = 0;
    return spare;
}

void run_program(const Program *p, size_t first, size_t end, void *output, Consumer *consume, void *state) {
    _Alignas(64) float storage[MOST_VALUES][BLOCK];
    const float *values[MOST_VALUES];
    Format format = format_of(p->result.type, 0);
    for (size_t start = first; start < end; start += BLOCK) {
        size_t size = smaller(BLOCK, end - start), next = 0, last = p->input_count + p->length - 1;
        char *y = output ? element(output, format, start) : NULL;
        for (const Operand *x = p->inputs; next < p->input_count; next++, x++)
            if (start == first || x->rank > 1 || x->strides[0]) values[next] = fetch(x, start, size, storage[next]);
        if (y && start + AHEAD + BLOCK <= end)
            for (size_t i = 0; i < BLOCK; i += 64 / bytes_of(format)) __builtin_prefetch(element(y, format, AHEAD + i), 1);
        for (const Instruction *now = p->instructions; next <= last; now++, next++) {
            float *result = next == last && y && format == FLOAT32 && size % WHOLE == 0 ? (float *)y : storage[next];
            if (next == last && format == BFLOAT16 && now->operation == TO_BFLOAT16) result = (float *)values[now->a];
            else execute(now->operation, size, values[now->a], values[now->b], values[now->c], result);
            values[next] = result;
        }
        if (!y) consume(state, start, size, values[last]);
        else if (values[last] != (float *)y) store_floats(format, values[last], size, y);
    }
}

static Operand placed(const Tensor *x, const Tensor *result) {
    Operand operand = {x->data, x->type, 0, {1}};
    for (size_t axis = 0, stride = 1; axis < result->rank; stride *= size_from_end(x, axis++)) {
        size_t extent = size_from_end(result, axis), repeated = size_from_end(x, axis) == 1;
        if (extent == 1) continue;
        if (operand.rank && repeated == !operand.strides[operand.rank - 1]) operand.extents[operand.rank - 1] *= extent;
        else operand.extents[operand.rank] = extent, operand.strides[operand.rank++] = repeated ? 0 : stride;
    }
    operand.rank += !operand.rank;
    return operand;
}

static int is_valid(const Program *p) {
    int valid = p->input_count && p->input_count <= MOST_INPUTS && p->input_count + p->length <= MOST_VALUES;
    for (size_t i = 0; valid && i < p->length; i++) {
        Instruction now = p->instructions[i];
        uint64_t known = p->input_count + i;
        valid = (uint64_t)now.operation < OPERATION_COUNT && (uint64_t)now.a < known && (uint64_t)now.b < known &&
                (uint64_t)now.c < known;
    }
    return valid;
}

static Status *broadcast(const Tensor *inputs, size_t count, Tensor *result) {
    result->type = ELEMENT_FLOAT, result->size = 1, result->rank = 0;
    for (size_t i = 0; i < count; i++)
        if (inputs[i].rank > result->rank) result->rank = inputs[i].rank;
    if (result->rank > RANK) return invalid("ortclip: an elementwise operand has too many axes");
    for (size_t axis = 0; axis < result->rank; axis++) {
        int64_t size = 1;
        for (size_t i = 0; i < count; i++) {
            int64_t own = size_from_end(inputs + i, axis);
            if (own != 1 && size != 1 && own != size)
                return invalid("ortclip: the shapes of two operands do not broadcast");
            if (own != 1) size = own;
        }
        result->size *= result->dims[result->rank - 1 - axis] = size;
    }
    return NULL;
}

Status *read_program(Context *context, size_t header, const int64_t **table, Program *p) {
    Tensor numbers, inputs[MOST_INPUTS];
    TRY(api.KernelContext_GetInputCount(context, &p->input_count));
    TRY(read_input(context, 0, &numbers));
    *table = numbers.data;
    p->instructions = (const Instruction *)(*table + header), p->length = (numbers.size - header) / 4, p->input_count--;
    if (numbers.size < header || !is_valid(p)) return invalid("ortclip: an elementwise program is invalid");
    for (size_t i = 0; i < p->input_count; i++) {
        TRY(read_input(context, 1 + i, inputs + i));
        if (!holds_floats(inputs + i) && inputs[i].type != ELEMENT_BOOL)
            return invalid("ortclip: an elementwise operand is neither float nor bool");
    }
    TRY(broadcast(inputs, p->input_count, &p->result));
    for (size_t i = 0; i < p->input_count; i++) p->inputs[i] = placed(inputs + i, &p->result);
    return NULL;
}
