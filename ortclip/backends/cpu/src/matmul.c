// Matmul with a fused epilogue: y = bias + factors * a b, then perhaps Relu, and a rounding to 16 bits.
//
// Inputs: the settings, a, b, the scalar factors and an optional bias. Leading axes broadcast, as in MatMul.
// Each of a, b and y may be stored with its axes in another order, so no transposed copy is made.
#include "matmul.h"

#include <stdatomic.h>

#include "layout.h"

enum { MOST_THREADS = 256 };
enum { A, B, Y, OPERANDS };
// A thread must have this many multiplications to be worth waking, and a block this many rows to be worth packing for.
enum { FEWEST_PARALLEL_TERMS = 1 << 20, FEWEST_ROWS = 40 * TILE_ROWS };

// As matmul.py writes it.
typedef struct {
    int64_t threads, factors, rectifies;
    View views[OPERANDS];
} Settings;

typedef struct {
    Block whole;  // the first matrix of the batch
    Layout of[OPERANDS];
    size_t block_rows, block_columns, down, across, blocks, threads;
    atomic_size_t taken[MOST_THREADS];
    atomic_int starved;
} Work;

static Block block_at(const Work *w, size_t index) {
    Block p = w->whole;
    size_t row = index % w->down * w->block_rows, column = index / w->down % w->across * w->block_columns;
    p.a = from(p.a, row, 0), p.b = from(p.b, 0, column), p.y = from(p.y, row, column);
    p.start = from(p.start, row, column);
    p.rows = smaller(w->block_rows, p.rows - row), p.columns = smaller(w->block_columns, p.columns - column);
    index /= w->down * w->across;
    for (size_t axis = 2; index; index /= w->of[Y].sizes[axis++]) {
        size_t at = index % w->of[Y].sizes[axis];
        Matrix *matrices[OPERANDS] = {&p.a, &p.b, &p.y};
        for (size_t i = 0; i < OPERANDS; i++)
            matrices[i]->data = element(matrices[i]->data, matrices[i]->format, at * w->of[i].strides[axis]);
    }
    return p;
}

// A thread works through its own share of the blocks, and then helps with the others'.
static void take_blocks(void *work, size_t thread) {
    Work *w = work;
    Scratch *scratch = own_scratch();
    if (!scratch) w->starved = 1;
    for (size_t turn = 0; scratch && turn < w->threads; turn++) {
        size_t share = (thread + turn) % w->threads;
        size_t first = share * w->blocks / w->threads, end = (share + 1) * w->blocks / w->threads;
        for (size_t index; (index = first + w->taken[share]++) < end;) {
            Block block = block_at(w, index), next = index + 1 < end ? block_at(w, index + 1) : (Block){0};
            matmul_block(&block, &next, scratch);
        }
    }
}

// Each block packs its own part of b, so blocks are as large as the cache and an even load on the threads allow.
static void cut_into_blocks(Work *w, size_t matrices, size_t threads) {
    Tile tile = tile_for(w->whole.a.format, w->whole.b.format);
    size_t rows = w->whole.rows, columns = w->whole.columns, width = tile.width;
    size_t keeps = words_for(w->whole.depth, tile.in_pairs) <= BLOCK_DEPTH;
    size_t worthwhile = matrices * rows * columns * (w->whole.depth + 1) / FEWEST_PARALLEL_TERMS;
    size_t down = !keeps && w->whole.y.format == BFLOAT16 ? parts(rows, MOST_WAITING_ROWS) : 1;
    size_t across = parts(columns, BLOCK_COLUMNS);
    w->threads = threads = worthwhile > 1 ? smaller(smaller(threads, MOST_THREADS), worthwhile) : 1;
    while (matrices * down * across % threads && matrices * down * across < 8 * threads)
        ++*(rows / down > columns / across ? &down : &across);
    // One thread may be slower than another. Finer cuts are nearly free where a thread keeps its packed part.
    size_t wanted = threads > 1 ? threads * (keeps ? 12 : 2) : 1;
    while (matrices * down * across < wanted && rows >= 2 * down * (keeps ? FEWEST_ROWS / 6 : FEWEST_ROWS)) down *= 2;
    w->block_rows = parts(parts(rows, down), TILE_ROWS) * TILE_ROWS;
    w->block_columns = parts(parts(columns, across), width) * width;
    w->down = parts(rows, w->block_rows), w->across = parts(columns, w->block_columns);
    w->blocks = matrices * w->down * w->across;
}

static Status *measure(const Settings *settings, const Tensor *a, const Tensor *b, Tensor *y, Layout *of) {
    const int64_t *places = settings->views[Y].places;
    y->rank = a->rank > b->rank ? a->rank : b->rank;
    if (a->rank < 2 || b->rank < 2 || !is_order(settings->views[A].places, a->rank) ||
        !is_order(settings->views[B].places, b->rank) || !is_order(places, y->rank) || (places[0] && places[1]))
        return invalid("ortclip: a matmul's operands have the wrong rank");
    of[A] = layout_of(a, settings->views[A].places), of[B] = layout_of(b, settings->views[B].places);
    int fits = of[A].sizes[0] == of[B].sizes[1];
    for (size_t axis = 0; axis < y->rank; axis++) {
        size_t left = axis ? of[A].sizes[axis] : 1, right = axis != 1 ? of[B].sizes[axis] : 1;
        fits &= left == right || left == 1 || right == 1;
        y->dims[y->rank - 1 - places[axis]] = left == 1 ? right : left;
    }
    of[Y] = layout_of(y, places);
    return fits ? NULL : invalid("ortclip: the shapes of a matmul's operands do not fit");
}

// Leading axes along which b repeats are just more rows, if those lie evenly. Returns how many matrices are left.
static size_t fold_into_rows(Work *w) {
    Block *p = &w->whole;
    size_t matrices = 1;
    for (size_t axis = 2; axis < RANK; matrices *= w->of[Y].sizes[axis++])
        if (!w->of[B].strides[axis] && w->of[A].strides[axis] == (ptrdiff_t)p->rows * p->a.row_step &&
            w->of[Y].strides[axis] == (ptrdiff_t)p->rows * p->y.row_step)
            p->rows *= w->of[Y].sizes[axis], w->of[Y].sizes[axis] = 1;
    return matrices;
}

static Status *run(Context *context, Work *w, size_t matrices, size_t threads) {
    if (!matrices || !w->whole.rows || !w->whole.columns) return NULL;
    cut_into_blocks(w, matrices, threads);
    TRY(parallel_for(context, take_blocks, w->threads, SIZE_MAX, w));
    return w->starved ? out_of_memory() : NULL;
}

Status *matmul_whole(Context *context, Block whole, size_t threads) {
    Work w = {.whole = whole};
    return run(context, &w, 1, threads);
}

static Status *matmul(Context *context) {
    size_t inputs;
    Tensor table, a, b, y, other;
    Work w = {.whole.factor = 1};
    Block *p = &w.whole;
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(read_input(context, 0, &table));
    TRY(read_input(context, 1, &a));
    TRY(read_input(context, 2, &b));
    const Settings *settings = table.data;
    if (table.size * sizeof(int64_t) != sizeof *settings || settings->threads < 1 || !holds_floats(&a) || !holds_floats(&b))
        return invalid("ortclip: a matmul's settings are invalid");
    TRY(measure(settings, &a, &b, &y, w.of));
    p->rectifies = !!settings->rectifies;
    p->rows = w.of[Y].sizes[1], p->depth = w.of[A].sizes[0], p->columns = w.of[Y].sizes[0];
    for (size_t i = 3; i < inputs; i++) {
        int is_bias = i >= 3 + (size_t)settings->factors;
        TRY(read_input(context, i, &other));
        if (other.type != ELEMENT_FLOAT) return invalid("ortclip: a matmul's bias or factor is not float32");
        if (is_bias ? other.size != p->columns || settings->views[Y].places[0] : other.size != 1)
            return invalid("ortclip: a matmul's bias or factor does not fit");
        if (is_bias) p->start = (Matrix){other.data, 0, 1};
        else p->factor *= *(const float *)other.data;
    }
    TRY(make_typed_output(context, 0, &y));
    p->a = (Matrix){a.data, w.of[A].strides[1], w.of[A].strides[0], format_of(a.type, settings->views[A].rounding)};
    p->b = (Matrix){b.data, w.of[B].strides[1], w.of[B].strides[0], format_of(b.type, settings->views[B].rounding)};
    p->y = (Matrix){y.data, w.of[Y].strides[1], w.of[Y].strides[0], format_of(y.type, settings->views[Y].rounding)};
    if (settings->views[Y].places[0]) {  // the transpose of a b is that of b times that of a
        Layout left = w.of[A];
        w.of[A] = w.of[B], w.of[B] = left;
        Block given = *p;
        p->a = transposed(given.b), p->b = transposed(given.a), p->y = transposed(given.y);
        p->rows = given.columns, p->columns = given.rows;
    }
    return run(context, &w, fold_into_rows(&w), settings->threads);
}

const Kernel FUSED_MATMUL = {"FusedMatMul", matmul, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_ANY}};
