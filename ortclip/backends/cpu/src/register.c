// Offers the kernels to ONNX Runtime as custom operators.
#include <limits.h>
#include <stdio.h>

#include "kernel.h"

enum { MOST_KERNELS = 32, IN_HOST_MEMORY = -2 };

static CustomOp operators[MOST_KERNELS];

static const Kernel *kernel_of(const CustomOp *op) { return KERNELS[op - operators]; }

static size_t length(const int *types) {
    size_t count = 0;
    while (count < MOST_OPERANDS && types[count]) count++;
    return count;
}

static int characteristic(const int *types, size_t index) {
    return index + 1 == length(types) ? OPERAND_VARIADIC : OPERAND_REQUIRED;
}

static int is_mixed(const int *types) { return types[length(types) - 1] == ELEMENT_ANY; }
static int declared(int type) { return type == ELEMENT_ANY ? ELEMENT_UNDEFINED : type; }

static const char *name(const CustomOp *op) { return kernel_of(op)->name; }
static const char *provider(const CustomOp *op) { return PROVIDER; }
static int input_type(const CustomOp *op, size_t index) { return declared(kernel_of(op)->inputs[index]); }
static int output_type(const CustomOp *op, size_t index) { return declared(kernel_of(op)->outputs[index]); }
static size_t input_count(const CustomOp *op) { return length(kernel_of(op)->inputs); }
static size_t output_count(const CustomOp *op) { return length(kernel_of(op)->outputs); }
static int input_kind(const CustomOp *op, size_t index) { return characteristic(kernel_of(op)->inputs, index); }
static int output_kind(const CustomOp *op, size_t index) { return characteristic(kernel_of(op)->outputs, index); }
static int inputs_alike(const CustomOp *op) { return !is_mixed(kernel_of(op)->inputs); }
static int outputs_alike(const CustomOp *op) { return !is_mixed(kernel_of(op)->outputs); }
static int memory(const CustomOp *op, size_t index) { return index < kernel_of(op)->host_inputs ? IN_HOST_MEMORY : 0; }
static int one(const CustomOp *op) { return 1; }
static int fewest_inputs(const CustomOp *op) { return !kernel_of(op)->host_inputs; }
static int no_end(const CustomOp *op) { return INT_MAX; }

typedef struct {
    const Kernel *kernel;
    void *state;
} Node;

static Status *create(const CustomOp *op, const void *table, const void *info, void **created) {
    Node *node = *created = calloc(1, sizeof *node);
    if (!node) return out_of_memory();
    node->kernel = kernel_of(op);
    return NULL;
}

static Status *compute(void *created, Context *context) {
    Node *node = created;
    const Kernel *kernel = node->kernel;
    return kernel->compute ? kernel->compute(context) : kernel->compute_with_state(context, &node->state);
}

static void destroy(void *created) {
    Node *node = created;
    if (node->state) node->kernel->release(node->state);
    free(node);
}

static const CustomOp OPERATOR = {
    .version = API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = input_kind,
    .GetOutputCharacteristic = output_kind,
    .GetInputMemoryType = memory,
    .GetVariadicInputMinArity = fewest_inputs,
    .GetVariadicInputHomogeneity = inputs_alike,
    .GetVariadicOutputMinArity = one,
    .GetVariadicOutputHomogeneity = outputs_alike,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .GetStartVersion = one,
    .GetEndVersion = no_end,
};

static int minor_version(const ApiBase *base) {
    int minor = 0;
    sscanf(base->GetVersionString(), "1.%d", &minor);
    return minor;
}

// Callers take turns, and keep the library loaded: sessions point into the one domain for as long as they live.
EXPORTED Status *RegisterCustomOps(SessionOptions *options, const ApiBase *base) {
    static Domain *registered;
    if (!registered) {
        const Entry *table = base->GetApi(API_VERSION);
        if (!table) return ((Status * (*)(int, const char *)) base->GetApi(1)[0])(STATUS_FAIL, "runtime too old");
#define BIND(position, result, name, parameters) api.name = (result(*) parameters)table[position];
        API_ENTRIES(BIND)
        // Asking an older runtime for the later table would print an error.
        if (minor_version(base) >= LATER_VERSION && (table = base->GetApi(LATER_VERSION))) {
            LATER_ENTRIES(BIND)
        }
#undef BIND
        Domain *domain;
        TRY(api.CreateCustomOpDomain("ortclip", &domain));
        for (size_t i = 0; KERNELS[i]; i++) {
            operators[i] = OPERATOR;
            TRY(api.CustomOpDomain_Add(domain, &operators[i]));
        }
        registered = domain;
    }
    return api.AddCustomOpDomain(options, registered);
}
