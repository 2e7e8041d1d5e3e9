// A matmul on the session's threads, for other kernels.
#pragma once

#include "block_matmul.h"
#include "kernel.h"

// It may have any number of columns.
Status *matmul_whole(Context *context, Block whole, size_t threads);
