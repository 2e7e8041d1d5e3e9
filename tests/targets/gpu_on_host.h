// Just enough of CUDA to run optimizer.cu on the host: each block in turn, on a few real threads.
#include <stdlib.h>

#include <barrier>
#include <thread>
#include <vector>

#define THREADS 4
#define GPU(name) host##name
#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __syncthreads() block_barrier.arrive_and_wait()
#define LAUNCH(kernel, blocks, stream, ...) launch_on_host([&] { kernel(__VA_ARGS__); }, blocks)

static thread_local struct { unsigned x; } threadIdx, blockIdx;
static std::barrier block_barrier(THREADS);

template <class Body>
static void launch_on_host(Body body, unsigned blocks) {
    if (!blocks) abort();  // a GPU refuses this
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < THREADS; thread++)
        threads.emplace_back([=] {
            threadIdx.x = thread;
            for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
                body();
                __syncthreads();
            }
        });
}

typedef int hostError_t;
typedef void *hostStream_t;
enum { hostSuccess };
static const char *hostGetErrorString(int) { return "out of memory"; }
static int hostGetLastError() { return hostSuccess; }
static int hostMallocAsync(void **memory, size_t size, void *) { return !(*memory = malloc(size)); }
static int hostFreeAsync(void *memory, void *) { return free(memory), hostSuccess; }
