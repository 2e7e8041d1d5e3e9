// Multi-tensor apply: runs a function's body on many tensors, block by block, so its inner values stay in the cache.
//
// Inputs: a flag, the programs for false and for true, the shared numbers, and then the tensors of each call.
// Outputs, for each call: its tensors, which may be its inputs' own memory, and then its numbers.
//
// Each step rounds as its operator does. Work is cut into chunks of a fixed size whose sums are added in order.
// So results do not depend on the threads.
#include "widths.h"

#include "adam.h"
#include "formats.h"
#include "operations.h"
#include "scalars.h"
#include "sums.h"

enum { FIRST_SHARED = 3, CHUNK = 1 << 15, WIDENED = 1 << 12, BLOCK = 256, GROUP = 32, LINE = 16 };
// A step names a call's tensors first, and from these places on the spare blocks and the numbers. As in sweeps.py.
enum { SPARES = 32, NUMBERS = 64, END = 192, MOST_SUMS = 8, MOST_SWEEPS = 8 };
enum { SUM = OPERATION_COUNT, SUM_OF_SQUARES, STEP_KINDS };

// A program is a header, the places of its results among the numbers, and its sweeps.
typedef struct {
    uint64_t shared, inputs, outputs, results, sweeps;
} Header;

// For a sum, y counts the sweep's sums.
typedef struct {
    uint64_t operation, y, a, b, c;
} Step;

// With a loop of adam.c, that runs instead of the steps. A role is a place, or MISSING.
typedef struct {
    uint64_t formula_count, step_count, sum_count, loop, roles[ROLES];
} Outline;
static const uint64_t MISSING = -1;

// A call's numbers are the shared ones and its size. Each sweep appends its formulas' results, and then its sums.
typedef struct {
    size_t formula_count, step_count, sum_count, known, loop;
    const uint64_t *roles;
    const Formula *formulas;
    const Step *steps;
} Sweep;

typedef struct {
    size_t size;
    float *tensors[SPARES];
    // One input may be bfloat16, as a gradient is. This is it, or NULL, and its place.
    const void *narrow;
    size_t narrow_place;
    Number *numbers;
} Call;

typedef struct {
    const Call *of;
    size_t start, size;
    double sums[MOST_SUMS];
} Chunk;

typedef struct {
    Header header;
    const uint64_t *results;
    Sweep sweeps[MOST_SWEEPS];
    size_t number_count, call_count, chunk_count, elements;
    Call *calls;
    Number *numbers;
    Chunk *chunks;
    const Sweep *sweep;  // the one that runs now
    int backwards;
} Work;

// A number is one group of equal elements, which every group of a block reads again.
INLINE size_t stride(uint64_t place) { return place < NUMBERS ? GROUP : 0; }

INLINE void execute(const Step *step, float *const *at, size_t groups, size_t width, double *sums, const float *next) {
    const float *a = at[step->a], *b = at[step->b], *c = at[step->c];
    size_t along_a = stride(step->a), along_b = stride(step->b), along_c = stride(step->c);
    float *y = at[step->y];
    switch (step->operation) {
#define CASE(name, formula)                                                                            \
    case name:                                                                                         \
        for (size_t n = 0; n < groups; n++, a += along_a, b += along_b, c += along_c, y += GROUP) {    \
            __builtin_prefetch(next + n * LINE);                                                       \
            _Pragma("omp simd") for (size_t i = 0; i < width; i++) y[i] = formula;                     \
        }                                                                                              \
        break;
        OPERATIONS(CASE)
    case SUM: sums[step->y] += sum_of(a, groups * width); break;
    case SUM_OF_SQUARES: sums[step->y] += sum_of_squares(a, groups * width); break;
    }
}

// The distinct tensors that a sweep goes through. It is idle if it only copies tensors onto themselves.
static size_t list_streams(const Sweep *sweep, const Call *call, const float **streams) {
    size_t count = 0;
    for (const Step *step = sweep->steps; step < sweep->steps + sweep->step_count; step++) {
        if (step->operation == IDENTITY && step->y < SPARES && step->a < SPARES &&
            call->tensors[step->y] == call->tensors[step->a])
            continue;
        uint64_t places[] = {step->a, step->b, step->c, step->operation < SUM ? step->y : END};
        for (size_t i = 0; i < 4; i++) {
            size_t known = 0;
            if (places[i] >= SPARES) continue;
            while (known < count && streams[known] != call->tensors[places[i]]) known++;
            if (known == count) streams[count++] = call->tensors[places[i]];
        }
    }
    return count;
}

static void run_chunk_in_a_loop(const Sweep *sweep, Chunk *chunk) {
    Tensors tensors;
    Factors factors;
    const uint64_t *place = sweep->roles;
    for (size_t i = 0; i < TENSOR_ROLES; i++, place++)
        tensors.all[i] = TENSORS_USED[sweep->loop] >> i & 1 ? chunk->of->tensors[*place] : NULL;
    for (size_t i = 0; i < NUMBER_ROLES; i++, place++)
        factors.all[i] = *place == MISSING ? 0 : chunk->of->numbers[*place - NUMBERS].real;
    run_loop(sweep->loop, factors, tensors, chunk->start, chunk->start + chunk->size, chunk->sums);
}

INLINE void run_chunk(const Work *work, Chunk *chunk) {
    _Alignas(64) float spares[NUMBERS - SPARES][BLOCK], numbers[END - NUMBERS][GROUP];
    float *at[END] = {0};
    const float *streams[SPARES];
    const Sweep *sweep = work->sweep;
    const Step *steps = sweep->steps;
    size_t tensors = work->header.inputs + work->header.outputs, count = sweep->step_count;
    size_t stream_count = list_streams(sweep, chunk->of, streams);
    if (!stream_count) return;
    for (size_t i = SPARES; i < NUMBERS; i++) at[i] = spares[i - SPARES];
    for (size_t i = 0; i < sweep->known; i++) {
        Number number = chunk->of->numbers[i];
        for (size_t j = 0; j < GROUP; j++) numbers[i][j] = is_real(number.type) ? number.real : number.whole;
        at[NUMBERS + i] = numbers[i];
    }
    // A lone sum has no inner values, and reads memory faster in one piece.
    size_t block = count == 1 && steps->operation >= SUM ? CHUNK : BLOCK;
    for (size_t start = chunk->start, end = start + chunk->size, size; start < end; start += size) {
        size = smaller(block, end - start);
        if (size > GROUP && block == BLOCK) size -= size % GROUP;
        for (size_t i = 0; i < tensors; i++) at[i] = chunk->of->tensors[i] + start;
        for (size_t i = 0; i < count; i++) {
            // While a block is computed, memory is kept busy with the next: half a block of one tensor in each step.
            const float *next = i < 2 * stream_count ? streams[i / 2] + start + BLOCK + i % 2 * BLOCK / 2 : numbers[0];
            if (size % GROUP) execute(steps + i, at, 1, size, chunk->sums, next);
            else execute(steps + i, at, size / GROUP, GROUP, chunk->sums, next);
        }
    }
}

static void sweep_floats(const Work *work, Chunk *chunk) {
    if (work->sweep->loop) run_chunk_in_a_loop(work->sweep, chunk);
    else run_chunk(work, chunk);
}

static void sweep_widened(const Work *work, Chunk *chunk) {
    _Alignas(64) float wide[WIDENED];
    Call call = *chunk->of;
    Chunk part = {&call};
    for (size_t start = chunk->start, end = start + chunk->size; start < end; start += part.size) {
        part.size = smaller(WIDENED, end - start);
        for (size_t i = 0; i < work->header.inputs + work->header.outputs; i++)
            call.tensors[i] = i == call.narrow_place ? wide : chunk->of->tensors[i] + start;
        load_floats(BFLOAT16, element(call.narrow, BFLOAT16, start), part.size, wide);
        sweep_floats(work, &part);
    }
    memcpy(chunk->sums, part.sums, sizeof part.sums);
}

static void sweep_chunk(void *given, size_t index) {
    const Work *work = given;
    Chunk *chunk = work->chunks + (work->backwards ? work->chunk_count - 1 - index : index);
    (chunk->of->narrow ? sweep_widened : sweep_floats)(work, chunk);
}

static Status *invalid_program(void) { return invalid("ortclip: the program of a function is invalid"); }

static int is_place(const Work *work, const Sweep *sweep, uint64_t place) {
    return place < work->header.inputs + work->header.outputs || (place >= SPARES && place < NUMBERS + sweep->known);
}

static int is_valid_step(const Work *work, const Sweep *sweep, const Step *step) {
    int reads = is_place(work, sweep, step->a) && is_place(work, sweep, step->b) && is_place(work, sweep, step->c);
    if (step->operation >= SUM)
        return reads && step->operation < STEP_KINDS && step->y < sweep->sum_count && step->a < NUMBERS;
    return reads && is_place(work, sweep, step->y) && step->y >= work->header.inputs && step->y < NUMBERS;
}

static int is_valid(const Work *work, const Sweep *sweep) {
    int valid = sweep->steps && sweep->sum_count <= MOST_SUMS && sweep->loop < LOOP_COUNT &&
                sweep->known + sweep->sum_count <= END - NUMBERS;
    for (size_t i = 0; valid && i < sweep->step_count; i++) valid = is_valid_step(work, sweep, sweep->steps + i);
    for (size_t i = 0; valid && i < ROLES; i++) {
        uint64_t place = sweep->roles[i];
        if (i >= TENSOR_ROLES) valid = place == MISSING || (place >= NUMBERS && is_place(work, sweep, place));
        else if (TENSORS_USED[sweep->loop] >> i & 1) valid = place < SPARES && is_place(work, sweep, place);
    }
    return valid;
}

// Moves past `count` records of the table, unless it ends before them.
static const void *take(Tensor *table, uint64_t count, size_t bytes_each) {
    size_t each = bytes_each / sizeof(int64_t);
    const void *first = table->data;
    if (!first || count > table->size / each) return table->data = NULL;
    table->data = (int64_t *)table->data + count * each, table->size -= count * each;
    return first;
}

static Status *read_program(Context *context, Work *work) {
    Number flag;
    Tensor table;
    TRY(read_number(context, 0, &flag));
    TRY(read_input(context, flag.whole ? 2 : 1, &table));
    const Header *header = take(&table, 1, sizeof *header);
    if (!header || !header->inputs || header->inputs > SPARES || header->outputs > SPARES - header->inputs ||
        header->shared >= END - NUMBERS || header->sweeps > MOST_SWEEPS)
        return invalid_program();
    work->header = *header, work->number_count = header->shared + 1;
    work->results = take(&table, header->results, sizeof *work->results);
    for (Sweep *sweep = work->sweeps; sweep < work->sweeps + header->sweeps; sweep++) {
        const Outline *outline = take(&table, 1, sizeof *outline);
        if (!outline) return invalid_program();
        *sweep = (Sweep){outline->formula_count, outline->step_count, outline->sum_count,
                         work->number_count + outline->formula_count, outline->loop, outline->roles};
        sweep->formulas = take(&table, sweep->formula_count, sizeof(Formula));
        sweep->steps = take(&table, sweep->step_count, sizeof(Step));
        if (!is_valid(work, sweep)) return invalid_program();
        work->number_count = sweep->known + sweep->sum_count;
    }
    for (size_t i = 0; i < header->results; i++)
        if (!work->results || work->results[i] >= work->number_count) return invalid_program();
    return NULL;
}

static Status *read_call(Context *context, const Work *work, size_t index, Call *call) {
    Header h = work->header;
    Tensor first, other;
    call->narrow = NULL;
    for (size_t i = 0; i < h.inputs; i++) {
        Tensor *x = i ? &other : &first;
        TRY(read_input(context, FIRST_SHARED + h.shared + index * h.inputs + i, x));
        if (x->size != first.size || !(call->narrow ? x->type == ELEMENT_FLOAT : holds_floats(x)))
            return invalid("ortclip: a gradient or moment does not fit its weight");
        call->tensors[i] = x->data;
        if (x->type == ELEMENT_BFLOAT16) call->narrow = x->data, call->narrow_place = i;
    }
    for (size_t i = 0; i < h.outputs; i++) {
        TRY(make_output(context, index * (h.outputs + h.results) + i, &first));
        call->tensors[h.inputs + i] = first.data;
    }
    call->size = first.size, call->numbers = work->numbers + index * work->number_count;
    if (index) memcpy(call->numbers, work->numbers, h.shared * sizeof(Number));
    call->numbers[h.shared] = (Number){ELEMENT_DOUBLE, 0, (double)call->size};
    return NULL;
}

static Status *read_calls(Context *context, Work *work) {
    Header h = work->header;
    size_t inputs, outputs;
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(api.KernelContext_GetOutputCount(context, &outputs));
    size_t count = work->call_count = h.outputs + h.results ? outputs / (h.outputs + h.results) : 0;
    if (!count || outputs != count * (h.outputs + h.results) || inputs != FIRST_SHARED + h.shared + count * h.inputs)
        return invalid("ortclip: wrong operands");
    work->calls = malloc(count * sizeof(Call)), work->numbers = malloc(count * work->number_count * sizeof(Number));
    if (!work->calls || !work->numbers) return out_of_memory();
    for (size_t i = 0; i < h.shared; i++) TRY(read_number(context, FIRST_SHARED + i, work->numbers + i));
    for (size_t i = 0; i < count; i++) TRY(read_call(context, work, i, work->calls + i));
    return NULL;
}

static Status *cut_into_chunks(Work *work) {
    for (size_t i = 0; i < work->call_count; i++) work->elements += work->calls[i].size;
    work->chunks = malloc((work->elements / CHUNK + work->call_count) * sizeof(Chunk));
    if (!work->chunks) return out_of_memory();
    for (const Call *call = work->calls; call < work->calls + work->call_count; call++)
        for (size_t start = 0; start < call->size; start += CHUNK)
            work->chunks[work->chunk_count++] = (Chunk){call, start, smaller(CHUNK, call->size - start)};
    return NULL;
}

static Status *run_sweep(Context *context, Work *work, const Sweep *sweep) {
    for (Call *call = work->calls; call < work->calls + work->call_count; call++) {
        TRY(evaluate(sweep->formulas, sweep->formula_count, call->numbers, sweep->known - sweep->formula_count));
        for (size_t i = 0; i < sweep->sum_count; i++) call->numbers[sweep->known + i] = (Number){ELEMENT_DOUBLE};
    }
    if (!sweep->step_count) return NULL;
    work->sweep = sweep;
    TRY(parallel_for(context, sweep_chunk, work->chunk_count, work->elements, work));
    for (Chunk *chunk = work->chunks; chunk < work->chunks + work->chunk_count; chunk++)
        for (size_t i = 0; i < sweep->sum_count; i++) {
            chunk->of->numbers[sweep->known + i].real += chunk->sums[i];
            chunk->sums[i] = 0;
        }
    return NULL;
}

static Status *run(Context *context, Work *work) {
    TRY(read_program(context, work));
    TRY(read_calls(context, work));
    TRY(cut_into_chunks(work));
    Header h = work->header;
    // A sweep starts where the last one ended, with what is still in the cache. An update follows the norm's sweep.
    work->backwards = h.outputs > 0;
    for (size_t i = 0; i < h.sweeps; i++, work->backwards ^= 1) TRY(run_sweep(context, work, work->sweeps + i));
    for (size_t call = 0, output = 0; call < work->call_count; call++) {
        output += h.outputs;
        for (size_t i = 0; i < h.results; i++)
            TRY(write_number(context, output++, work->calls[call].numbers[work->results[i]]));
    }
    return NULL;
}

static Status *multi_tensor(Context *context) {
    Work work = {0};
    Status *status = run(context, &work);
    free(work.calls);
    free(work.numbers);
    free(work.chunks);
    return status;
}

const Kernel MULTI_TENSOR = {
    "MultiTensor", multi_tensor, {ELEMENT_BOOL, ELEMENT_INT64, ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_ANY}};
