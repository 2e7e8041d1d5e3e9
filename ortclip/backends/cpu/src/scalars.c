// Arithmetic on single numbers of any type, such as the loss scale, the clip coefficient and the bias correction.
//
// Inputs: a table, then the operands. The table holds the instructions, and then the number of each output. Numbers
// count the operands and then the instructions' results. All is read before anything is written.
#include <math.h>

#include "scalars.h"

// In the order of OPERATIONS in scalars.py.
enum { CAST, ADD, SUB, MUL, DIV, NEG, ABS, SQRT, POW, MIN, MAX, EQUAL, LESS, AT_MOST, AND, OR, NOT, WHERE, OPERATIONS };

static double real_result(Formula now, Number a, Number b) {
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

static int64_t whole_result(Formula now, Number a, Number b) {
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

static Number executed(Formula now, const Number *numbers) {
    Number a = numbers[now.a], b = numbers[now.b];
    if (now.operation == WHERE) return a.whole ? b : numbers[now.c];
    if (!is_real(now.type)) return (Number){now.type, whole_result(now, a, b)};
    double real = real_result(now, a, b);
    return (Number){now.type, 0, now.type == ELEMENT_FLOAT ? (float)real : real};
}

Status *read_number(Context *context, size_t index, Number *number) {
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

Status *write_number(Context *context, size_t index, Number number) {
    Tensor y;
    y.rank = 0;
    TRY(make_output(context, index, &y));
    if (number.type == ELEMENT_FLOAT) *(float *)y.data = number.real;
    else if (number.type == ELEMENT_DOUBLE) *(double *)y.data = number.real;
    else if (number.type == ELEMENT_INT64) *(int64_t *)y.data = number.whole;
    else *(uint8_t *)y.data = number.whole;
    return NULL;
}

Status *evaluate(const Formula *formulas, size_t count, Number *numbers, size_t known) {
    for (const Formula *now = formulas; now < formulas + count; now++, known++) {
        if ((size_t)now->operation >= OPERATIONS || (size_t)now->a >= known || (size_t)now->b >= known ||
            (size_t)now->c >= known)
            return invalid("ortclip: a scalar program is invalid");
        numbers[known] = executed(*now, numbers);
    }
    return NULL;
}

static Status *compute(Context *context, const Formula *program, size_t length, size_t operands, size_t outputs,
                       Number *numbers) {
    const int64_t *wanted = (const int64_t *)(program + length);
    for (size_t i = 0; i < operands; i++) TRY(read_number(context, 1 + i, numbers + i));
    TRY(evaluate(program, length, numbers, operands));
    for (size_t i = 0; i < outputs; i++) {
        if ((size_t)wanted[i] >= operands + length) return invalid("ortclip: a scalar program is invalid");
        TRY(write_number(context, i, numbers[wanted[i]]));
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
    size_t length = (table.size - outputs) * sizeof(int64_t) / sizeof(Formula);
    Number *numbers = malloc((inputs + length) * sizeof *numbers);
    Status *status = numbers ? compute(context, table.data, length, inputs - 1, outputs, numbers) : out_of_memory();
    free(numbers);
    return status;
}

const Kernel SCALARS = {"Scalars", scalars, {ELEMENT_INT64, ELEMENT_ANY}, {ELEMENT_ANY}};
