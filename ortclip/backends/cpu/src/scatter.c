// ScatterElements that adds into zeros: the gradient of every gather, and of MaxPool.
//
// Inputs: the axis, the output's shape, the indices and the updates. The indices have the updates' shape, or hold one
// index for each slice along the axis, as an embedding's do. Additions are in order, so repeats are safe.
#include <string.h>

#include "kernel.h"

enum { CHUNK = 1 << 16 };

static void zero_chunk(void *work, size_t index) {
    const Tensor *y = work;
    memset((float *)y->data + index * CHUNK, 0, smaller(CHUNK, y->size - index * CHUNK) * sizeof(float));
}

static void add_row(float *restrict y, const float *x, size_t size) {
    for (size_t i = 0; i < size; i++) y[i] += x[i];
}

static size_t wrapped(int64_t index, int64_t length) { return index < 0 ? index + length : index; }

static void add_slices(const Tensor *y, size_t axis, const int64_t *indices, const Tensor *updates) {
    size_t inner = 1, count = updates->dims[axis];
    for (size_t other = axis + 1; other < y->rank; other++) inner *= y->dims[other];
    for (size_t row = 0; row * inner < updates->size; row++) {
        size_t target = row / count * y->dims[axis] + wrapped(indices[row % count], y->dims[axis]);
        add_row((float *)y->data + target * inner, (const float *)updates->data + row * inner, inner);
    }
}

static void add_elements(const Tensor *y, size_t axis, const int64_t *indices, const Tensor *updates) {
    size_t strides[MOST_AXES], position[MOST_AXES] = {0}, offset = 0;
    for (size_t other = y->rank, stride = 1; other--; stride *= y->dims[other]) strides[other] = stride;
    size_t along_axis = strides[axis];
    strides[axis] = 0;
    for (size_t i = 0; i < updates->size; i++) {
        ((float *)y->data)[offset + wrapped(indices[i], y->dims[axis]) * along_axis] += ((const float *)updates->data)[i];
        for (size_t other = y->rank; other--; position[other] = 0) {
            offset += strides[other];
            if (++position[other] < (size_t)updates->dims[other]) break;
            offset -= position[other] * strides[other];
        }
    }
}

static Status *scatter_add(Context *context) {
    Tensor which, shape, indices, updates, y = {.size = 1};
    TRY(read_input(context, 0, &which));
    TRY(read_input(context, 1, &shape));
    TRY(read_input(context, 2, &indices));
    TRY(read_input(context, 3, &updates));
    size_t axis = which.size == 1 ? *(const size_t *)which.data : updates.rank;
    if (shape.size != updates.rank || indices.rank != updates.rank || axis >= updates.rank)
        return invalid("ortclip: a scatter's operands have the wrong rank");
    int per_element = !memcmp(indices.dims, updates.dims, updates.rank * sizeof *updates.dims);
    for (; y.rank < shape.size; y.rank++) {
        int64_t size = y.dims[y.rank] = ((const int64_t *)shape.data)[y.rank], given = updates.dims[y.rank];
        int fits = y.rank == axis ? indices.dims[axis] == given
                   : per_element  ? given <= size
                                  : given == size && indices.dims[y.rank] == 1;
        if (size < 0 || !fits) return invalid("ortclip: a scatter's operands do not fit its output");
        y.size *= size;
    }
    const int64_t *index = indices.data;
    for (size_t i = 0; i < indices.size; i++)
        if (index[i] < -y.dims[axis] || index[i] >= y.dims[axis]) return invalid("ortclip: an index is out of bounds");
    TRY(make_output(context, 0, &y));
    TRY(parallel_for(context, zero_chunk, parts(y.size, CHUNK), y.size, &y));
    (per_element ? add_elements : add_slices)(&y, axis, index, &updates);
    return NULL;
}

const Kernel SCATTER_ADD = {
    "ScatterAdd", scatter_add, {ELEMENT_INT64, ELEMENT_INT64, ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_FLOAT}};
