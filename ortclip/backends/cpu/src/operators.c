// The operators of the CPU's library.
#include "kernel.h"

#define EACH_KERNEL(X)                                                                                    \
    X(ATTENTION) X(CLASSIFIER) X(CONVOLUTION) X(ELEMENTWISE) X(LOG_LIKELIHOOD) X(LOG_LIKELIHOOD_GRADIENT) \
    X(MANY_TENSORS) X(MASK) X(PRODUCT) X(RECURRENCE) X(REDUCTION) X(SCALARS) X(SCATTER_ADD) X(WINDOW_MAXIMA)
#define DECLARE(name) extern const Kernel name;
#define ADDRESS(name) &name,

EACH_KERNEL(DECLARE)
const Kernel *const KERNELS[] = {EACH_KERNEL(ADDRESS) NULL};
char PROVIDER[] = "CPUExecutionProvider";
