// Single numbers of any type, and formulas over them.
#pragma once

#include "kernel.h"

// Integers and truth values are `whole`. A float is computed in double and rounded, which gives the same bits.
typedef struct {
    int type;
    int64_t whole;
    double real;
} Number;

// a, b and c are the places of numbers that are known already.
typedef struct {
    int64_t operation, type, a, b, c;
} Formula;

static inline int is_real(int type) { return type == ELEMENT_FLOAT || type == ELEMENT_DOUBLE; }

Status *read_number(Context *context, size_t index, Number *number);
Status *write_number(Context *context, size_t index, Number number);
// Appends the formulas' results to the first `known` numbers.
Status *evaluate(const Formula *formulas, size_t count, Number *numbers, size_t known);
