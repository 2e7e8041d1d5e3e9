// Stores the result of a chain of elementwise operators.
#include "program.h"

static void store_chunk(void *work, size_t index) {
    const Program *p = work;
    run_program(p, index * CHUNK, smaller((index + 1) * CHUNK, p->result.size), p->result.data, NULL, NULL);
}

static Status *elementwise(Context *context) {
    Program p;
    const int64_t *table;
    TRY(read_program(context, 0, &table, &p));
    TRY(make_typed_output(context, 0, &p.result));
    return parallel_for(context, store_chunk, parts(p.result.size, CHUNK), p.result.size, &p);
}

const Kernel ELEMENTWISE = {"Elementwise", elementwise, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_ANY}};
