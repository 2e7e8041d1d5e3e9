// A product of two matrices on the session's threads, for other kernels.
#ifndef ORTCLIP_MATMUL_H
#define ORTCLIP_MATMUL_H

#include "block_matmul.h"
#include "kernel.h"

// It may have any number of columns.
Status *multiply_whole(Context *context, Block whole, size_t threads);

#endif
