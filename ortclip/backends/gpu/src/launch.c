// The one custom operator of the GPU backend. It starts compiled kernels on the runtime's stream, through the driver.
//
// Its orders, which launcher.py writes:
//   orders   = inputs, outputs, a shape for each, launches, launch...
//   launch   = function, threads, shared bytes, number of programs, whether it takes a table, arguments, argument...
//              With too many arguments for a launch, the kernel's one parameter is a table of them.
//   argument = 0, number | 1, operand, offset in bytes
//   shape    = rank, number...
//   number   = itself, if not negative | -n, and n factors
//   factor   = divisor, coefficient, n, and n places among the sizes: their product over the divisor, rounded up
#include <stdio.h>
#include <string.h>

#include "kernel.h"

enum { HOST_INPUTS = 2, POINTER = 1, ALIGNMENT = 16 };
// Triton appends two pointers to scratch memory, which these kernels do not use.
enum { HIDDEN_PARAMETERS = 2 };
// A step alternates between two sets of addresses, and batches of another size bring others.
enum { TABLES_KEPT = 4 };
static const int64_t LARGEST_SIZE = INT32_MAX - 65535;

// CUDA's driver and HIP agree on these. The interpreter has only the first.
typedef struct {
    int (*launch)(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                  unsigned shared_bytes, void *stream, void **parameters, void **extra);
    int (*upload)(void *to, const void *from, size_t bytes, void *stream);
    int (*is_capturing)(void *stream, int *status);
    int (*allocate)(void **memory, size_t bytes);
    int (*release)(void *memory);
    int (*get_context)(void **context);
    int (*set_context)(void *context);
} Driver;

static Driver driver;
char PROVIDER[32];

// Before any session. Fails if the operator has been offered to another provider.
EXPORTED int ortclip_use_driver(const char *provider, void *const *entries, size_t count) {
    if (*PROVIDER) return strcmp(PROVIDER, provider) != 0;
    memcpy(&driver, entries, smaller(count * sizeof *entries, sizeof driver));
    return snprintf(PROVIDER, sizeof PROVIDER, "%s", provider) < 0;
}

// The last few tables of one launch, on the device and here. A steady step finds its own among them.
typedef struct Tables {
    struct Tables *next;  // those of the node's next launch that takes a table
    void *context;
    char *device;
    size_t oldest;
    // A captured graph reads its table at every replay, so that one is never replaced.
    enum { EMPTY, FILLED, CAPTURED } slots[TABLES_KEPT];
    int64_t words[];
} Tables;

typedef struct {
    const int64_t *word, *sizes;
    char **operands;
    void *stream;
    Tables **tables;
} Orders;

static int64_t next(Orders *orders) { return *orders->word++; }

static int64_t number(Orders *orders) {
    int64_t first = next(orders), result = first < 0 ? 1 : first;
    for (; first < 0; first++) {
        int64_t divisor = next(orders), product = next(orders);
        for (int64_t count = next(orders); count--;) product *= orders->sizes[next(orders)];
        result *= (product + divisor - 1) / divisor;
    }
    return result;
}

static void read_shape(Orders *orders, Tensor *tensor) {
    tensor->rank = (size_t)next(orders);
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->dims[axis] = number(orders);
}

static Status *wrong_shape(const Tensor *given, const Tensor *planned) {
    char text[2048] = "ortclip: the batch's sizes do not fit the model: a tensor has the shape", *end = strchr(text, 0);
    for (size_t axis = 0; axis < given->rank; axis++) end += sprintf(end, " %lld", (long long)given->dims[axis]);
    end += sprintf(end, ", where its readers need");
    for (size_t axis = 0; axis < planned->rank; axis++) end += sprintf(end, " %lld", (long long)planned->dims[axis]);
    return invalid(text);
}

static Status *driver_failure(int status) {
    char text[96];
    snprintf(text, sizeof text, "ortclip: a kernel could not be started: the driver's error is %d", status);
    return status ? api.CreateStatus(STATUS_FAIL, text) : NULL;
}

// A kernel trusts its sizes, so they are checked here. Every output is allocated before anything is written.
static Status *find_operands(Context *context, Orders *orders, size_t inputs, size_t outputs) {
    for (size_t i = 0; i < inputs + outputs; i++) {
        Tensor planned, given;
        read_shape(orders, &planned);
        if (i >= inputs) {
            TRY(make_output(context, i - inputs, &planned));
            given.data = planned.data;
        } else {
            TRY(read_input(context, HOST_INPUTS + i, &given));
            if (given.rank != planned.rank || memcmp(given.dims, planned.dims, given.rank * sizeof *given.dims))
                return wrong_shape(&given, &planned);
        }
        if (orders->stream && (uintptr_t)given.data % ALIGNMENT) return invalid("ortclip: a tensor is not aligned");
        orders->operands[i] = given.data;
    }
    return NULL;
}

// The runtime may end a session on any thread, whatever its context.
static void release_tables(void *state) {
    void *before = NULL;
    driver.get_context(&before);
    for (Tables *tables = state, *following; tables; tables = following) {
        following = tables->next;
        if (tables->device && !driver.set_context(tables->context)) driver.release(tables->device);
        free(tables);
    }
    driver.set_context(before);
}

// Finds where these words lie on the device. Uploads are in the stream's order, so none overtakes a table's readers.
static Status *find_table(Orders *orders, const int64_t *words, size_t count, const void **table) {
    size_t bytes = count * sizeof *words, stride = parts(bytes, ALIGNMENT) * ALIGNMENT, slot = 0;
    if (!*orders->tables && !(*orders->tables = calloc(1, sizeof(Tables) + TABLES_KEPT * bytes))) return out_of_memory();
    Tables *tables = *orders->tables;
    orders->tables = &tables->next;
    int is_capturing = 0;
    TRY(driver_failure(driver.is_capturing(orders->stream, &is_capturing)));
    while (slot < TABLES_KEPT && !(tables->slots[slot] && !memcmp(tables->words + slot * count, words, bytes))) slot++;
    if (slot == TABLES_KEPT) {
        if (is_capturing) return invalid("ortclip: a tensor has moved since the run before the capture");
        size_t tried = 0;
        while (tables->slots[slot = tables->oldest++ % TABLES_KEPT] == CAPTURED)
            if (++tried == TABLES_KEPT) return invalid("ortclip: captured graphs hold all of a kernel's tables");
        if (!tables->device) {
            void *memory;
            TRY(driver_failure(driver.get_context(&tables->context)));
            TRY(driver_failure(driver.allocate(&memory, TABLES_KEPT * stride)));
            tables->device = memory;
        }
        // From pageable memory, the driver has taken its copy when this returns.
        TRY(driver_failure(driver.upload(tables->device + slot * stride, words, bytes, orders->stream)));
        memcpy(tables->words + slot * count, words, bytes);
        tables->slots[slot] = FILLED;
    }
    if (is_capturing) tables->slots[slot] = CAPTURED;
    *table = tables->device + slot * stride;
    return NULL;
}

static Status *launch(Orders *orders) {
    void *function = (void *)(intptr_t)next(orders);
    unsigned threads = (unsigned)next(orders), shared_bytes = (unsigned)next(orders);
    int64_t programs = number(orders), takes_table = next(orders);
    size_t count = (size_t)next(orders), room = count + HIDDEN_PARAMETERS + 1;
    if (programs > INT32_MAX) return invalid("ortclip: the batch is too large for one launch");
    int64_t *words = calloc(room, sizeof *words + sizeof(void *));
    if (!words) return out_of_memory();
    void **parameters = (void **)(words + room);
    for (size_t i = 0; i < count; i++) {
        int is_pointer = next(orders) == POINTER;
        words[i] = is_pointer ? (intptr_t)orders->operands[next(orders)] : 0;
        words[i] += number(orders);
    }
    // A 32-bit parameter is the first half of its word, since every GPU's host is little-endian.
    for (size_t i = 0; i < room; i++) parameters[i] = takes_table ? words + count : words + i;
    const void *table = words;  // the interpreter reads it here
    if (takes_table) parameters[0] = &table;
    Status *status = takes_table && driver.upload ? find_table(orders, words, count, &table) : NULL;
    if (!status && programs)
        status = driver_failure(
            driver.launch(function, (unsigned)programs, 1, 1, threads, 1, 1, shared_bytes, orders->stream, parameters, NULL));
    free(words);
    return status;
}

static Status *compute(Context *context, void **state) {
    Tensor words, sizes;
    TRY(read_input(context, 0, &words));
    TRY(read_input(context, 1, &sizes));
    Orders orders = {words.data, sizes.data, .tables = (Tables **)state};
    for (size_t i = 0; i < sizes.size; i++)
        if (orders.sizes[i] > LARGEST_SIZE) return invalid("ortclip: an axis of the batch has 2^31 elements or more");
    TRY(api.KernelContext_GetGPUComputeStream(context, &orders.stream));
    size_t inputs = (size_t)next(&orders), outputs = (size_t)next(&orders);
    if (!(orders.operands = malloc((inputs + outputs) * sizeof *orders.operands))) return out_of_memory();
    Status *status = find_operands(context, &orders, inputs, outputs);
    for (int64_t launches = status ? 0 : next(&orders); launches-- && !status;) status = launch(&orders);
    free(orders.operands);
    return status;
}

static const Kernel LAUNCH = {
    .name = "Launch",
    .inputs = {ELEMENT_INT64, ELEMENT_INT64, ELEMENT_ANY},
    .outputs = {ELEMENT_ANY},
    .host_inputs = HOST_INPUTS,
    .compute_with_state = compute,
    .release = release_tables,
};
const Kernel *const KERNELS[] = {&LAUNCH, NULL};
