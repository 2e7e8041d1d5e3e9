// Dropout's mask: whether a uniform random number is at least the rate.
//
// Inputs: the salt, the counter, the mask's sizes and the rate.
#include "uniform.h"

#include "kernel.h"

enum { CHUNK = 1 << 15 };

typedef struct {
    Tensor kept;
    size_t columns;
    uint32_t seed;
    float rate;
} Work;

static void draw_chunk(void *work, size_t task) {
    const Work *w = work;
    float rate = w->rate;
    for (size_t at = task * CHUNK, end = smaller(at + CHUNK, w->kept.size), run; at < end; at += run) {
        uint32_t key = uniform_key(w->seed, at / w->columns), column = at % w->columns;
        uint8_t *restrict kept = (uint8_t *)w->kept.data + at;
        run = smaller(end - at, w->columns - at % w->columns);
        for (uint32_t i = 0; i < (uint32_t)run; i++) kept[i] = uniform(key, column + i) >= rate;
    }
}

static Status *mask(Context *context) {
    Tensor salt, counter, rate;
    Work w;
    TRY(read_input(context, 0, &salt));
    TRY(read_input(context, 1, &counter));
    TRY(read_sizes(context, 2, &w.kept));
    TRY(read_input(context, 3, &rate));
    if (salt.size != 1 || counter.size != 1 || rate.size != 1) return invalid("ortclip: a mask's settings are invalid");
    TRY(make_output(context, 0, &w.kept));
    w.seed = uniform_seed(*(const int64_t *)counter.data, *(const int64_t *)salt.data);
    w.columns = size_from_end(&w.kept, 0), w.rate = *(const float *)rate.data;
    return parallel_for(context, draw_chunk, parts(w.kept.size, CHUNK), w.kept.size, &w);
}

const Kernel DROPOUT_MASK = {"DropoutMask", mask, {ELEMENT_INT64, ELEMENT_INT64, ELEMENT_INT64, ELEMENT_FLOAT}, {ELEMENT_BOOL}};
