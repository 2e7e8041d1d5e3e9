// The operators of the CPU's library.
#include "kernel.h"

#define EACH_KERNEL(X)                                                                                          \
    X(CONVOLUTION) X(CROSS_ENTROPY) X(CROSS_ENTROPY_GRAD) X(DROPOUT_MASK) X(ELEMENTWISE) X(FLASH_ATTENTION)     \
    X(FUSED_MATMUL) X(LINEAR_CROSS_ENTROPY) X(MAX_POOL_WITH_INDICES) X(MULTI_TENSOR) X(RECURRENT_CELL)          \
    X(REDUCTION) X(SCALARS) X(SCATTER_ADD)
#define DECLARE(name) extern const Kernel name;
#define ADDRESS(name) &name,

EACH_KERNEL(DECLARE)
const Kernel *const KERNELS[] = {EACH_KERNEL(ADDRESS) NULL};
char PROVIDER[] = "CPUExecutionProvider";
