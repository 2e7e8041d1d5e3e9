// Softmax and sums along the rows of a sheet. Both overwrite what lies between a row's end and the next multiple of 32.
#pragma once

#include "sheet.h"

// `sums` is narrow.
void sum_rows(Sheet x, size_t rows, size_t columns, Sheet sums);
// Returns whether all weights are numbers, and a score of `hidden` would have had none in any row.
int softmax_rows(Sheet x, size_t rows, size_t columns, float hidden, Sheet y);
