// What a kernel needs from the runtime: its tensors, and threads.
#pragma once

#include <stdlib.h>

#include "runtime_api.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#define aligned_alloc(alignment, bytes) _aligned_malloc(bytes, alignment)
#define aligned_free _aligned_free
#else
#define EXPORTED __attribute__((visibility("default")))
#define aligned_free free
#endif

#define TRY(call)                  \
    do {                           \
        Status *failure = (call);  \
        if (failure) return failure; \
    } while (0)

enum { ELEMENT_ANY = -1 };
// A tensor may have MOST_AXES, and one that is broadcast or transposed RANK.
enum { MOST_AXES = 32, RANK = 8, MOST_OPERANDS = 8, FEWEST_PARALLEL_ELEMENTS = 1 << 16 };

typedef struct {
    void *data;
    int type;
    size_t size, rank;
    int64_t dims[MOST_AXES];
} Tensor;

// An operator of the domain "ortclip". Its last input and its last output may repeat.
typedef struct {
    const char *name;
    Status *(*compute)(Context *);
    int inputs[MOST_OPERANDS], outputs[MOST_OPERANDS];  // element types, ended by 0; the last may be ELEMENT_ANY
    size_t host_inputs;                                 // how many of the first inputs are not on the device
    // In place of `compute`, for a kernel that keeps state from run to run. Each node has its own, at first NULL.
    Status *(*compute_with_state)(Context *, void **state);
    void (*release)(void *state);
} Kernel;

// Each library has these: its operators, ended by NULL, and the execution provider that they are for.
extern const Kernel *const KERNELS[];
extern char PROVIDER[];

extern Api api;

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
// How many parts of the given size it takes to cover `whole`.
static inline size_t parts(size_t whole, size_t size) { return (whole + size - 1) / size; }
static inline int64_t size_from_end(const Tensor *x, size_t axis) {
    return axis < x->rank ? x->dims[x->rank - 1 - axis] : 1;
}

Status *read_input(Context *context, size_t index, Tensor *tensor);
// The shape that a vector of sizes stands for. It has no data.
Status *read_sizes(Context *context, size_t index, Tensor *shape);
// Allocates the output, unless the host has bound it, and sets the data of `tensor`, whose shape is given.
Status *make_output(Context *context, size_t index, Tensor *tensor);
// The same for a result that the graph may have declared as bfloat16. It sets the type too.
Status *make_typed_output(Context *context, size_t index, Tensor *tensor);
Status *invalid(const char *message);
Status *out_of_memory(void);
// Calls task(work, i) for each i below `count`, on the session's threads if `elements` is worth waking them.
Status *parallel_for(Context *context, void (*task)(void *, size_t), size_t count, size_t elements, void *work);
