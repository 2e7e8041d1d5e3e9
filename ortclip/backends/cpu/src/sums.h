// Sums of floats in double, where they neither overflow nor lose the small terms.
#pragma once

#include <stddef.h>

double sum_of(const float *x, size_t size);
double sum_of_squares(const float *x, size_t size);
