// Loop fusion: a chain of elementwise operators, run block by block so that its inner values never leave the cache.
//
// An instruction is (operation, a, b, c); a, b and c number the operands and then the results of earlier
// instructions. The last of all these is the chain's result. Truth values are 0 and 1.
#pragma once

#include "formats.h"

enum { BLOCK = 256, CHUNK = 64 * BLOCK, MOST_VALUES = 96, MOST_INPUTS = 48 };

typedef struct {
    int64_t operation, a, b, c;
} Instruction;

// An operand's place in the result, innermost axis first. Neighbouring axes that behave alike are merged.
typedef struct {
    const void *data;
    int type;
    size_t rank, extents[RANK], strides[RANK];
} Operand;

typedef struct {
    const Instruction *instructions;
    size_t length, input_count;
    Operand inputs[MOST_INPUTS];
    Tensor result;  // its shape, and its type if it is stored
} Program;

// Is handed the result's elements from `start` on, in order.
typedef void Consumer(void *state, size_t start, size_t size, const float *values);

// The node's inputs are a table, then the operands, which broadcast. The table starts with `header` other numbers.
Status *read_program(Context *context, size_t header, const int64_t **table, Program *program);
// Computes the elements from `first` to `end`: into `output` if there is one, and otherwise for `consume`.
void run_program(const Program *program, size_t first, size_t end, void *output, Consumer *consume, void *state);
