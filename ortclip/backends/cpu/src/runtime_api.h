// The few entries of ONNX Runtime's C API that the kernels use.
//
// No wheel ships the runtime's header, and none is needed: OrtApi is an append-only table of function
// pointers, so an entry's position never changes. A slow test checks these against the real header.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17, LATER_VERSION = 24 };
enum { ELEMENT_UNDEFINED = 0, ELEMENT_FLOAT = 1, ELEMENT_INT64 = 7, ELEMENT_BOOL = 9, ELEMENT_DOUBLE = 11 };
enum { ELEMENT_FLOAT16 = 10, ELEMENT_BFLOAT16 = 16 };
enum { STATUS_FAIL = 1, STATUS_INVALID_ARGUMENT = 2 };
enum { OPERAND_REQUIRED = 0, OPERAND_VARIADIC = 2 };

typedef struct Status Status;  // NULL is success
typedef struct Context Context;
typedef struct Value Value;
typedef struct ShapeInfo ShapeInfo;
typedef struct Domain Domain;
typedef struct SessionOptions SessionOptions;
typedef struct CustomOp CustomOp;
typedef void (*Entry)(void);

typedef struct {
    const Entry *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} ApiBase;

// X(position, result, name, parameters)
#define API_ENTRIES(X)                                                                                  \
    X(0, Status *, CreateStatus, (int, const char *))                                                   \
    X(26, Status *, CreateCustomOpDomain, (const char *, Domain **))                                    \
    X(27, Status *, CustomOpDomain_Add, (Domain *, const CustomOp *))                                   \
    X(28, Status *, AddCustomOpDomain, (SessionOptions *, Domain *))                                    \
    X(51, Status *, GetTensorMutableData, (const Value *, void **))                                     \
    X(60, Status *, GetTensorElementType, (const ShapeInfo *, int *))                                   \
    X(61, Status *, GetDimensionsCount, (const ShapeInfo *, size_t *))                                  \
    X(62, Status *, GetDimensions, (const ShapeInfo *, int64_t *, size_t))                              \
    X(65, Status *, GetTensorTypeAndShape, (const Value *, ShapeInfo **))                               \
    X(88, Status *, KernelContext_GetInputCount, (const Context *, size_t *))                           \
    X(89, Status *, KernelContext_GetOutputCount, (const Context *, size_t *))                          \
    X(90, Status *, KernelContext_GetInput, (const Context *, size_t, const Value **))                  \
    X(91, Status *, KernelContext_GetOutput, (Context *, size_t, const int64_t *, size_t, Value **))    \
    X(99, void, ReleaseTensorTypeAndShapeInfo, (ShapeInfo *))                                           \
    X(193, Status *, KernelContext_GetGPUComputeStream, (const Context *, void **))                     \
    X(274, Status *, KernelContext_ParallelFor, (const Context *, void (*)(void *, size_t), size_t, size_t, void *))
// NULL in a runtime before 1.24.
#define LATER_ENTRIES(X) \
    X(414, Status *, GetTensorElementTypeAndShapeDataReference, (const Value *, int *, const int64_t **, size_t *))

typedef struct {
#define DECLARE(position, result, name, parameters) result(*name) parameters;
    API_ENTRIES(DECLARE)
    LATER_ENTRIES(DECLARE)
#undef DECLARE
} Api;

// OrtCustomOp, as of API_VERSION.
struct CustomOp {
    uint32_t version;
    Entry CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    Entry KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    int (*GetVariadicInputMinArity)(const CustomOp *);
    int (*GetVariadicInputHomogeneity)(const CustomOp *);
    int (*GetVariadicOutputMinArity)(const CustomOp *);
    int (*GetVariadicOutputHomogeneity)(const CustomOp *);
    Status *(*CreateKernelV2)(const CustomOp *, const void *api, const void *info, void **kernel);
    Status *(*KernelComputeV2)(void *kernel, Context *);
    Entry InferOutputShapeFn;
    int (*GetStartVersion)(const CustomOp *);
    int (*GetEndVersion)(const CustomOp *);
};
