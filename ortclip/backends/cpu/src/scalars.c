// Arithmetic on single numbers of any type, such as the loss scale, the clip coefficient and the bias correction.
//
// Inputs: a table, then the operands. The table holds the instructions, and then the number of each output. Numbers
// count the operands and then the instructions' results. All is read before anything is written.
#include <math.h>
#include <stdlib.h>

#include "kernel.h"

// In the order of OPERATIONS in kernels/scalars.py.
enum { CAST, ADD, SUB, MUL, DIV, NEG, ABS, SQRT, POW, MIN, MAX, EQUAL, LESS, AT_MOST, AND, OR, NOT, WHERE, OPERATIONS };

typedef struct {
    int64_t operation, type, a, b, c;
} Instruction;

// Integers and truth values are `whole`. A float is computed in double and rounded, which gives the same bits.
typedef struct {
    int type;
    int64_t whole;
    double real;
} Number;

static int is_real(int type) { return type == ELEMENT_FLOAT || type == ELEMENT_DOUBLE; }

static double real_result(Instruction now, Number a, Number b) {
    double x = a.real, y = b.real;
    switch (now.operation) {
    case ADD: return x + y;
    case SUB: return x - y;
    case MUL: return x * y;
    case DIV: return x / y;
    case NEG: return -x;
    case ABS: return fabs(x);
    case SQRT: return sqrt(x);
    case POW: return pow(x, y);
    case MIN: return x < y || isnan(x) ? x : y;
    case MAX: return x > y || isnan(x) ? x : y;
    default: return is_real(a.type) ? x : now.type == ELEMENT_FLOAT ? (double)(float)a.whole : (double)a.whole;
    }
}

static int64_t whole_result(Instruction now, Number a, Number b) {
    int real = is_real(a.type);
    switch (now.operation) {
    case ADD: return (uint64_t)a.whole + b.whole;
    case SUB: return (uint64_t)a.whole - b.whole;
    case EQUAL: return real ? a.real == b.real : a.whole == b.whole;
    case LESS: return real ? a.real < b.real : a.whole < b.whole;
    case AT_MOST: return real ? a.real <= b.real : a.whole <= b.whole;
    case AND: return a.whole && b.whole;
    case OR: return a.whole || b.whole;
    case NOT: return !a.whole;
    default: return a.whole;
    }
}

static Number executed(Instruction now, const Number *numbers) {
    Number a = numbers[now.a], b = numbers[now.b];
    if (now.operation == WHERE) return a.whole ? b : numbers[now.c];
    if (!is_real(now.type)) return (Number){now.type, whole_result(now, a, b)};
    double real = real_result(now, a, b);
    return (Number){now.type, 0, now.type == ELEMENT_FLOAT ? (float)real : real};
}

static Status *load(Context *context, size_t index, Number *number) {
    Tensor x;
    TRY(read_input(context, index, &x));
    if (x.size != 1) return invalid("ortclip: a hyperparameter or counter is no scalar");
    *number = (Number){x.type};
    if (x.type == ELEMENT_FLOAT) number->real = *(const float *)x.data;
    else if (x.type == ELEMENT_DOUBLE) number->real = *(const double *)x.data;
    else if (x.type == ELEMENT_INT64) number->whole = *(const int64_t *)x.data;
    else if (x.type == ELEMENT_BOOL) number->whole = *(const uint8_t *)x.data != 0;
    else return invalid("ortclip: a scalar has a type that the kernel lacks");
    return NULL;
}

static Status *store(Context *context, size_t index, Number number) {
    Tensor y;
    y.rank = 0;
    TRY(make_output(context, index, &y));
    if (number.type == ELEMENT_FLOAT) *(float *)y.data = number.real;
    else if (number.type == ELEMENT_DOUBLE) *(double *)y.data = number.real;
    else if (number.type == ELEMENT_INT64) *(int64_t *)y.data = number.whole;
    else *(uint8_t *)y.data = number.whole;
    return NULL;
}

static Status *compute(Context *context, const Instruction *program, size_t length, size_t operands, size_t outputs,
                       Number *numbers) {
    const int64_t *wanted = (const int64_t *)(program + length);
    for (size_t i = 0; i < operands; i++) TRY(load(context, 1 + i, numbers + i));
    for (size_t known = operands; known < operands + length; known++) {
        Instruction now = *program++;
        if ((size_t)now.operation >= OPERATIONS || (size_t)now.a >= known || (size_t)now.b >= known ||
            (size_t)now.c >= known)
            return invalid("ortclip: a scalar program is invalid");
        numbers[known] = executed(now, numbers);
    }
    for (size_t i = 0; i < outputs; i++) {
        if ((size_t)wanted[i] >= operands + length) return invalid("ortclip: a scalar program is invalid");
        TRY(store(context, i, numbers[wanted[i]]));
    }
    return NULL;
}

static Status *scalars(Context *context) {
    size_t inputs, outputs;
    Tensor table;
    TRY(api.KernelContext_GetInputCount(context, &inputs));
    TRY(api.KernelContext_GetOutputCount(context, &outputs));
    TRY(read_input(context, 0, &table));
    if (table.size < outputs) return invalid("ortclip: a scalar program is invalid");
    size_t length = (table.size - outputs) * sizeof(int64_t) / sizeof(Instruction);
    Number *numbers = malloc((inputs + length) * sizeof *numbers);
    Status *status = numbers ? compute(context, table.data, length, inputs - 1, outputs, numbers) : out_of_memory();
    free(numbers);
    return status;
}

const Kernel SCALARS = {"Scalars", scalars, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_ANY}};
