#include "kernel.h"

Api api;

Status *invalid(const char *message) { return api.CreateStatus(STATUS_INVALID_ARGUMENT, message); }

Status *out_of_memory(void) { return api.CreateStatus(STATUS_FAIL, "ortclip: out of memory"); }

static Status *too_many_axes(void) { return invalid("ortclip: a tensor has too many axes"); }

// This allocates, which shows in a step of a small model.
static Status *copy_shape(const Value *value, Tensor *tensor) {
    ShapeInfo *shape;
    TRY(api.GetTensorTypeAndShape(value, &shape));
    Status *status = api.GetDimensionsCount(shape, &tensor->rank);
    if (!status && tensor->rank > MOST_AXES) status = too_many_axes();
    if (!status) status = api.GetDimensions(shape, tensor->dims, tensor->rank);
    if (!status) status = api.GetTensorElementType(shape, &tensor->type);
    api.ReleaseTensorTypeAndShapeInfo(shape);
    return status;
}

static Status *read_value(const Value *value, Tensor *tensor) {
    const int64_t *dims = tensor->dims;
    if (!value) return invalid("ortclip: a kernel lacks an operand");
    if (!api.GetTensorElementTypeAndShapeDataReference) TRY(copy_shape(value, tensor));
    else TRY(api.GetTensorElementTypeAndShapeDataReference(value, &tensor->type, &dims, &tensor->rank));
    if (tensor->rank > MOST_AXES) return too_many_axes();
    tensor->size = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->size *= (size_t)(tensor->dims[axis] = dims[axis]);
    return api.GetTensorMutableData(value, &tensor->data);
}

Status *read_input(Context *context, size_t index, Tensor *tensor) {
    const Value *value;
    TRY(api.KernelContext_GetInput(context, index, &value));
    return read_value(value, tensor);
}

Status *read_sizes(Context *context, size_t index, Tensor *shape) {
    Tensor sizes;
    TRY(read_input(context, index, &sizes));
    if (sizes.size > MOST_AXES) return too_many_axes();
    int valid = sizes.type == ELEMENT_INT64;
    *shape = (Tensor){.size = 1, .rank = sizes.size};
    for (size_t axis = 0; valid && axis < shape->rank; shape->size *= shape->dims[axis++])
        valid = (shape->dims[axis] = ((const int64_t *)sizes.data)[axis]) >= 0;
    return valid ? NULL : invalid("ortclip: a tensor's sizes are invalid");
}

Status *make_output(Context *context, size_t index, Tensor *tensor) {
    Value *value;
    TRY(api.KernelContext_GetOutput(context, index, tensor->dims, tensor->rank, &value));
    if (!value) return invalid("ortclip: a kernel lacks an output");
    return api.GetTensorMutableData(value, &tensor->data);
}

Status *make_typed_output(Context *context, size_t index, Tensor *tensor) {
    Value *value;
    TRY(api.KernelContext_GetOutput(context, index, tensor->dims, tensor->rank, &value));
    return read_value(value, tensor);
}

Status *parallel_for(Context *context, void (*task)(void *, size_t), size_t count, size_t elements, void *work) {
    if (count > 1 && elements >= FEWEST_PARALLEL_ELEMENTS)
        return api.KernelContext_ParallelFor(context, task, count, 0, work);
    for (size_t i = 0; i < count; i++) task(work, i);
    return NULL;
}
